"""`open_run` and `Run`, on runs that the command line has started."""

import pyarrow as pa
import pytest

import rollbook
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
