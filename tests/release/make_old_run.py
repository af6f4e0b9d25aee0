"""Make runs with release 0.1.0. This script runs with that release and its own `tests` package on PYTHONPATH.

Each line of standard input asks for one run, as JSON. The answer is a line with what that release reads from the run.
The workers are forked, so torch is imported once for all runs.
"""

import json
import sys
from pathlib import Path

from rollbook.cli import runs
from rollbook.config import load_config
from tests.project import Project, forks, until

HELD_TASK = "train:7"  # Steps 1 to 3 train on the tasks 0 to 5. The group of task 6 then waits for this one.
VIEWS = ("experiences", "training_log", "metrics")
PRELOADED = [
    "rollbook.cli.sides",
    "rollbook.explorer.loop",
    "rollbook.explorer.engines.torch_engine",
    "rollbook.trainer.loop",
    "rollbook.buffer.storages.file",
    "rollbook.buffer.storages.postgres",
    "tests.project",
    "alembic.command",
    "peft",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
]


def make_run(folder, model, overrides, ending):
    with Project(Path(folder), model) as project:
        config = load_config(project.config, overrides)
        runs.make_folder(config)
        with runs.hold_queue(config):  # `rollbook run` would do this for its workers.
            if ending == "finished":
                project.run(*overrides)
            else:
                interrupt(project, overrides, ending)
        return {view: project.query(f"SELECT * FROM {view}") for view in VIEWS}


def interrupt(project, overrides, ending):
    workers = [project.start(role, *overrides, variables={"HELD_TASK": HELD_TASK}) for role in ("train", "explore")]
    until(lambda: project.step() == 3 and project.query("SELECT 1 FROM experiences WHERE task_id = 'train:6'"))
    for worker in workers:
        if ending == "killed":
            worker.kill()
        else:
            worker.terminate()
    project.finish(*workers, expect=-9 if ending == "killed" else 143)


if __name__ == "__main__":
    forks.set_forkserver_preload(PRELOADED)
    for line in sys.stdin:
        print(json.dumps(make_run(**json.loads(line)), default=str), flush=True)
