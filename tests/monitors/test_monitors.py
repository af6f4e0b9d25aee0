import json
import os
import subprocess
import sys

import pytest

from tests.isolation import WITHOUT_A_NETWORK

USER_MONITORS = """
import json, os

class Lines:
    def start(self, run_dir, settings):
        self.path = run_dir / "lines.jsonl"

    def log(self, step, metrics):
        with self.path.open("a") as file:
            print(json.dumps([step, metrics]), file=file)

    def close(self):
        pass

class Crashing(Lines):
    def log(self, step, metrics):
        os._exit(3)
"""


@pytest.mark.slow
def test_a_monitor_gets_each_metric_once_across_a_resume_and_a_failing_one_stops_nothing(project):
    (project.folder / "mine.py").write_text(USER_MONITORS)
    lines, crashing = (f"{project.folder}/mine.py:{name}" for name in ("Lines", "Crashing"))
    project.run(f"monitors=[{crashing}, {lines}]", "trainer.steps=2")
    project.run(f"monitors=[{lines}]")
    logged = map(json.loads, (project.run_dir / "lines.jsonl").read_text().splitlines())
    stored = [tuple(row.values()) for row in project.query("SELECT * FROM metrics")]
    assert sorted((step, *pair) for step, metrics in logged for pair in metrics.items()) == sorted(stored)
    assert "The monitor Crashing failed: its process ended with exit code 3" in project.output()


@pytest.mark.slow
def test_the_real_clients_write_their_offline_files(project):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    monitors = "monitors=[tensorboard, {name: wandb, mode: offline}, {name: swanlab, mode: offline}]"
    command = [*WITHOUT_A_NETWORK, sys.executable, "-m", "rollbook.cli", "run", project.config, monitors]
    env = os.environ | {"HOME": str(project.folder), "WANDB_ERROR_REPORTING": "false"}
    result = subprocess.run(command, env=env, cwd=project.folder, capture_output=True, text=True)
    assert result.returncode == 0 and "The monitor" not in result.stderr, result.stderr
    events = EventAccumulator(str(project.run_dir / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("eval/reward")] == [0, 4]
    assert [event.step for event in events.Tensors("train/loss")] == [1, 2, 3, 4]
    for pattern in ("wandb/offline-run-*/*.wandb", "swanlab/**/*.swanlab"):
        [file] = {path.resolve() for path in project.run_dir.glob(pattern)}
        assert file.read_bytes().count(b"train/grad_norm") >= 4 and file.read_bytes().count(b"eval/judged") >= 2
