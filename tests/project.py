"""A user's folder with a config for the tiny model, and its runs as real processes.

Workers fork from a server that has imported torch, so they start in a fraction of a second and can still be killed.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from rollbook import RollbookError
from rollbook.cli.main import main
from rollbook.launcher import run_dir
from rollbook.launcher.local import free_port, torchrun_variables

PLUGINS = Path(__file__).with_name("plugins.py")

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.preloaded"])


def _command(arguments, output, variables=()):
    import torch

    os.environ.update(variables, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = ["rollbook", *arguments]
    main()


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class Project:
    def __init__(self, folder, model):
        folder.mkdir(exist_ok=True)
        self.folder, self.run_dir, self.config = folder, folder / "run", folder / "config.yaml"
        self.model, self._processes = model, []
        self.write_tasks([{} for _ in range(40)])
        self.write_tasks([{} for _ in range(4)], "eval.jsonl", first=100)
        settings = {
            "run_dir": str(self.run_dir),
            "model": {"path": str(model), "max_model_len": 256, "max_response_tokens": 12},
            "tasks": {"path": "train.jsonl", "eval_path": "eval.jsonl"},
            "explorer": {"reward": f"{PLUGINS}:ones", "group_size": 6, "truncated_reward": -1},
            "trainer": {"steps": 4, "groups_per_step": 2, "learning_rate": 1e-3, "save_every": 3},
        }
        self.config.write_text(yaml.safe_dump(settings))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()

    def write_tasks(self, rows, name="train.jsonl", first=0):
        lines = (json.dumps({"question": f"{n}+1", "answer": n + 1} | row) for n, row in enumerate(rows, first))
        (self.folder / name).write_text("\n".join(lines))

    def start(self, command, *overrides, variables=()):
        arguments = [command, str(self.config), *overrides]
        output = self.folder / f"{command}.out"
        process = forks.Process(target=_command, args=(arguments, output, variables), daemon=True)
        process.start()
        self._processes.append(process)
        return process

    def start_ranks(self, size, *overrides):
        """Start a trainer with several ranks, as torchrun would."""
        master = "127.0.0.1", free_port("127.0.0.1")
        return [
            self.start("train", *overrides, variables=torchrun_variables(rank, size, rank, master))
            for rank in range(size)
        ]

    def finish(self, *processes, expect=0, timeout=90):
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if {process.exitcode for process in processes} not in ({None}, {None, expect}):
                break
            time.sleep(0.02)
        assert {process.exitcode for process in processes} == {expect}, self.output()

    def run(self, *overrides, expect=0):
        """Run a trainer and an explorer to the end, as a user would from two terminals."""
        self.finish(self.start("train", *overrides), self.start("explore", *overrides), expect=expect)

    def launch(self, *overrides):
        """Start `rollbook run` in a fresh interpreter."""
        with (self.folder / "run.out").open("a") as output:
            command = [sys.executable, "-m", "rollbook.cli", "run", self.config, *overrides]
            self._processes.append(subprocess.Popen(command, stdout=output, stderr=output, cwd=self.folder))
        return self._processes[-1]

    def output(self):
        return "\n".join(path.read_text() for path in sorted(self.folder.glob("*.out")))

    def query(self, sql):
        with run_dir.open_readonly(str(self.run_dir)) as storage, storage.query(sql) as (columns, rows):
            return [dict(zip(columns, row, strict=True)) for row in rows]

    def step(self):
        try:
            return self.query("SELECT coalesce(max(step), 0) AS step FROM metrics WHERE name = 'time/step'")[0]["step"]
        except RollbookError:  # the run has not made its buffer yet
            return 0

    def metric(self, name):
        return {
            row["step"]: row["value"]
            for row in self.query(f"SELECT * FROM metrics WHERE name = '{name}' ORDER BY step")
        }

    def batches(self):
        """Return the ids of each step's groups."""
        steps = {}
        for row in self.query("SELECT step, group_id FROM training_log ORDER BY step, experience_id"):
            steps.setdefault(row["step"], {})[row["group_id"]] = None
        return [list(groups) for groups in steps.values()]

    def history(self):
        """Return which records trained which step, with every value that should be the same when a run is repeated."""
        return self.query(
            "SELECT t.step, e.episode_id, e.policy_version, e.response, e.reward, t.advantage "
            "FROM training_log t JOIN experiences e ON e.id = t.experience_id ORDER BY t.step, e.id"
        )

    def weights(self):
        from safetensors.torch import load_file

        return {name: tensor.clone() for name, tensor in load_file(self.run_dir / "model/model.safetensors").items()}

    def check_accounts(self, max_staleness, max_uses=1):
        """Check that every task that was handed out is stored once, and no group trains too often, too late or in part.

        Each check reads with a single query, so this also works while a worker is running.
        """
        rows = self.query(
            "SELECT e.*, t.uses, t.steps, t.first FROM experiences e LEFT JOIN ("
            "SELECT experience_id, count(*) AS uses, count(DISTINCT step) AS steps, min(step) AS first "
            "FROM training_log GROUP BY experience_id) t ON t.experience_id = e.id WHERE split = 'train'"
        )
        assert len({(row["episode_id"], row["turn"]) for row in rows}) == len(rows)
        group_uses = {}
        for row in rows:
            assert (row["status"] == "dropped") == bool(row["dropped_by"])
            assert (row["uses"] or 0) == (row["steps"] or 0) == row["use_count"] <= max_uses
            assert row["status"] == "leased" or bool(row["uses"]) == (row["status"] == "trained")
            if row["uses"] and max_staleness is not None and not row["added_by"]:
                assert 0 <= row["first"] - 1 - row["policy_version"] <= max_staleness
            if not row["dropped_by"]:
                assert group_uses.setdefault(row["group_id"], (row["first"], row["uses"])) == (
                    row["first"],
                    row["uses"],
                )
        steps = list(self.metric("train/loss"))
        assert sorted(steps) == list(range(1, len(steps) + 1))

        # produced = trained + waiting + dropped. Tasks in flight are in the private tables only.
        numbers = self.query(
            "SELECT task_number FROM groups WHERE attempt >= 0 AND coalesce(dropped_by, '') != 'stale' "
            "UNION ALL SELECT task_number FROM claims "
            "UNION ALL SELECT CAST(value AS INTEGER) FROM run_state WHERE key = 'next_task' ORDER BY 1"
        )
        assert [row["task_number"] for row in numbers] == list(range(len(numbers)))
