"""Operators outside the explorer must get the task that the explorer would have given them."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from rollbook.buffer.storages import SqliteStorage
from rollbook.config.loader import make_config
from rollbook.coordinator import task_history
from rollbook.data.stored_tasks import StoredTasks
from rollbook.data.task_sampler import RunDatasets
from rollbook.testing import make_group


@pytest.mark.parametrize(
    "row",
    [
        {"question": "1+1?", "answer": 2, "choices": ["1", "2"]},
        {"question": "1+1?", "answer": "2", "level": 2},
        {"question": "7", "answer": "1,5"},
        {"question": "1+1?", "answer": 2, "system": "Be brief."},
    ],
)
@pytest.mark.parametrize("is_stored", [True, False])
def test_a_task_keeps_the_types_of_its_prompt_and_answer(tmp_path, row, is_stored):
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    settings = {"run_dir": str(tmp_path), "model": {"path": "unused"}, "tasks": {"path": str(tmp_path / "tasks.jsonl")}}
    datasets = RunDatasets.read(make_config(settings, []))
    task = datasets.train.datasets[0][0]
    group = make_group("1+1?", ["2"])
    group = replace(group, experiences=[group.experiences[0].replace(task_id=task.id)])
    with closing(SqliteStorage(tmp_path / "buffer.db")) as storage:
        storage.write(task_history.put_tasks, [task_history.TaskRow.of(task, "train")] * is_stored)
        assert StoredTasks(storage, lambda: datasets).task_of(group) == task
