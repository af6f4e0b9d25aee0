"""Kill the explorer, the trainer or both at random moments, and check the run's promises every time.

python -m tests.chaos --kills 200
"""

import argparse
import collections
import itertools
import random
import tempfile
import time
from pathlib import Path

import torch

from tests import postgres, tiny
from tests.project import PLUGINS, Project

SETTINGS = [
    *("trainer.steps=24", "trainer.keep_checkpoints=1", "trainer.warmup_steps=5", "evaluation.every=8"),
    *("trainer.algorithm={name: grpo, kl_coef: 0.02}", f"operators=[{PLUGINS}:drop_every_third_task]"),
]
MODES = {"lockstep": (1, 0), "lockstep in pairs": (2, 1), "asynchronous": (1, 2)}  # interval, max_staleness
MOMENTS = {"save": "checkpoints/.*.partial", "sync": "weights/.*.partial", "any time": None}


def wait_for_moment(project, moment, rng, trainer):
    """Wait for a moment at which to kill, and return the kind of moment that was really reached."""
    step = project.step() + rng.choice([0, 1, 1, 2])  # with 0, the kill may hit start-up or a redo
    while project.step() < step and trainer.is_alive():
        time.sleep(0.01)
    deadline = time.monotonic() + (2 if MOMENTS[moment] else rng.uniform(0, 0.4))
    while time.monotonic() < deadline and trainer.is_alive():
        if MOMENTS[moment] and any(project.run_dir.glob(MOMENTS[moment])):
            return moment
        time.sleep(0.0002)
    return "any time"


def survive(folder, model, url, mode, rng, max_kills):
    """Complete one run with up to `max_kills` kills. Return their counts by victim and moment."""
    interval, bound = MODES[mode]
    settings = [*SETTINGS, f"sync.interval={interval}", f"sync.max_staleness={bound}", f"seed={rng.randrange(100)}"]
    kills = collections.Counter()
    with Project(folder / "killed", model) as project, Project(folder / "unbroken", model) as unbroken:
        workers = {command: project.start(command, *settings, f"buffer.url={url}") for command in ("train", "explore")}
        while kills.total() < max_kills:
            moment = wait_for_moment(project, rng.choice(list(MOMENTS)), rng, workers["train"])
            victims = rng.choice([["train"], ["explore"], ["train", "explore"]])
            if not workers["train"].is_alive():
                break
            for command in victims:
                workers[command].kill()
            for command in victims:
                workers[command].join()
                assert workers[command].exitcode in (0, -9), project.output()
            kills["+".join(victims), moment] += 1
            if project.step():
                project.check_accounts(bound)
            workers |= {command: project.start(command, *settings, f"buffer.url={url}") for command in victims}
        project.finish(*workers.values())
        project.check_accounts(bound)
        assert project.step() == 24
        if bound == interval - 1:
            unbroken.run(*settings)
            assert project.history() == unbroken.history()
            assert project.metric("eval/reward") == unbroken.metric("eval/reward")
            torch.testing.assert_close(project.weights(), unbroken.weights(), atol=1e-5, rtol=0)
    return kills


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, kills = random.Random(options.seed), collections.Counter()
    cases = itertools.cycle(itertools.product(MODES, ("sqlite", "postgresql", "file")))
    with tempfile.TemporaryDirectory() as scratch, postgres.server() as server:
        model = tiny.save(Path(scratch, "model"))
        while kills.total() < options.kills:
            (mode, storage), folder = next(cases), Path(tempfile.mkdtemp(dir=scratch))
            urls = {"sqlite": f"sqlite:///{folder}/book.db", "file": f"file://{folder}/book"}
            url = urls.get(storage) or server.new_database()
            kills += survive(folder, model, url, mode, rng, options.kills - kills.total())
            print(f"{storage}, {mode}: passed; {kills.total()} kills so far", flush=True)
    for (victims, moment), count in sorted(kills.items()):
        print(f"{count:4} kills of {victims} at {moment}")


if __name__ == "__main__":
    main()
