"""Checks that need all of a run's datasets."""

import pytest

from rollbook.config import Config
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import ConfigError


def test_a_workflow_key_must_be_a_column_of_some_dataset(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"question": "1+1", "answer": "2", "agent": "single_turn"}')
    (tmp_path / "eval.jsonl").write_text('{"question": "1+2", "answer": "3"}')

    def read(key):
        tasks = {"path": tmp_path / "train.jsonl", "eval_path": tmp_path / "eval.jsonl", "workflow_key": key}
        return RunDatasets.read(Config(run_dir=tmp_path, model={"path": "unused"}, tasks=tasks))

    assert len(read("agent").eval) == 1
    with pytest.raises(ConfigError, match=r"No task has the column 'agnet'.*agent"):
        read("agnet")
