"""`open_run` and `Run`, on runs that the command line has started."""

import pyarrow as pa
import pytest

import rollbook
from rollbook.api.process import launcher_failure
from rollbook.api.training import _warn_if_nothing_is_trained
from tests.project import until


def test_metrics_and_queries_are_arrow_tables(finished):
    run = rollbook.open_run(finished.run_dir).wait()
    rewards = run.metrics("rollout/reward")
    assert rewards.schema == pa.schema({"step": pa.int64(), "value": pa.float64()})
    assert dict(zip(*rewards.to_pydict().values(), strict=True)) == finished.metric("rollout/reward")
    assert run.metrics().column_names == ["step", "name", "value"]
    assert run.sql("SELECT 1 AS a UNION ALL SELECT 'x' UNION ALL SELECT NULL")["a"].to_pylist() == ["1", "x", None]
    assert run.sql("SELECT prompt, reward FROM experiences WHERE 1 = 0").shape == (0, 2)
    assert (run.status()["state"], run.model_dir) == ("finished", finished.run_dir / "model")
    with pytest.raises(rollbook.RollbookError, match="Did you mean 'rollout/reward'"):
        run.metrics("rollout/reward's")
    with pytest.raises(rollbook.RollbookError, match="read-only"):
        run.sql("DELETE FROM groups")


def test_a_call_that_trains_nothing_warns(finished):
    run, steps = rollbook.open_run(finished.run_dir), finished.step()
    for has_ended in (True, False):
        _warn_if_nothing_is_trained(run, steps - 1, has_ended)
        with pytest.warns(UserWarning, match="This call trains nothing"):
            _warn_if_nothing_is_trained(run, steps, has_ended)


def test_only_the_latest_launch_counts_as_a_failure(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    start = "2026-01-01 09:00:00,000 7 INFO The run directory is run\n"
    message = "The explorer ended with exit code 2, so the run stops. Its log is explorer.log"
    failure = f"2026-01-01 09:00:05,000 7 ERROR {message}\n"
    (logs / "launcher.log").write_text(start + failure)
    (logs / "output.log").write_text(f"error: An older cause.\n08:00:05 launcher {message}\n")
    assert launcher_failure(tmp_path) == message
    (logs / "output.log").write_text(f"error: The cause.\n09:00:05 launcher {message}\n")
    assert launcher_failure(tmp_path) == "The cause."
    (logs / "launcher.log").write_text(start + failure + start)
    assert launcher_failure(tmp_path) is None


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(rollbook.RollbookError, match="holds no run"):
        rollbook.open_run(tmp_path)


@pytest.mark.slow
def test_explorers_are_announced_and_a_live_run_is_protected_until_it_is_stopped(project):
    settings = ("trainer.steps=100000", "tasks.eval_path=null")
    trainer, first = project.start("train", *settings), project.start("explore", *settings)
    until(lambda: f"An explorer has joined: process {first.pid}" in project.output() and project.step())
    first.kill()
    until(lambda: f"An explorer has died: process {first.pid}" in project.output())
    second = project.start("explore", *settings)
    until(lambda: f"An explorer has joined: process {second.pid}" in project.output())
    second.terminate()
    until(lambda: f"An explorer has left: process {second.pid}" in project.output())

    with pytest.raises(rollbook.RollbookError, match="is in progress"):
        rollbook.train(config=project.config, reward=lambda response, task: 1)
    assert not (project.run_dir / "inputs").exists()
    (run := rollbook.open_run(project.run_dir)).stop()
    project.finish(trainer, expect=143)
    assert run.status()["state"] == "stopped"
    assert (run.dir / "checkpoints" / f"step-{project.step():06d}").exists()
