"""Find the task of a stored group, for operators that run outside the explorer that generated it."""

import functools
import json
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from rollbook.buffer.schema import Row, task_rows
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.data.chat_formats import to_tool_schemas
from rollbook.data.columns import normalize_keys
from rollbook.data.task_sampler import RunDatasets
from rollbook.experience import DatasetTask, Group, Task


class StoredTasks:
    """Reads tasks from the buffer. The datasets are read only for a task that it lacks or leaves in doubt.

    A run of format 1 stored no tasks. The stored answer `2` may be a number or text if its row has both.
    """

    def __init__(self, storage: Storage, read_datasets: Callable[[], RunDatasets | None]) -> None:
        self._storage, self._datasets = storage, functools.cache(read_datasets)

    def task_of(self, group: Group) -> Task | None:
        """Return the group's task, or None if it has none, as may be so for a group that was put from outside."""
        task_id = group.experiences[0].task_id or ""
        if not (stored := self._storage.read(_read_row, task_id)):
            return self._from_datasets(task_id)
        return (self._from_datasets(task_id) if _is_ambiguous(stored) else None) or _as_task(stored)

    def _from_datasets(self, task_id: str) -> Task | None:
        source, _, index = task_id.rpartition(":")
        if not index.isdecimal() or not (datasets := self._datasets()):
            return None
        matching = (dataset for dataset in datasets.train.datasets if dataset.settings.name == source)
        return next((dataset[int(index)] for dataset in matching if int(index) < len(dataset)), None)


def _read_row(db: Database, task_id: str) -> Row | None:
    query = sa.select(task_rows).where(task_rows.c.id == task_id, task_rows.c.split == "train")
    row = db.execute(query).mappings().first()
    return dict(row) if row else None


def _as_task(stored: Row) -> Task:
    row = json.loads(stored["data"])
    prompt, answer = (_possible_values(stored[name], row)[0] for name in ("prompt", "answer"))
    columns = normalize_keys(row)
    tools = to_tool_schemas(columns.get("tools") or columns.get("functions"))
    return DatasetTask(id=stored["id"], source=stored["source"], prompt=prompt, answer=answer, row=row, tools=tools)


def _is_ambiguous(stored: Row) -> bool:
    row = json.loads(stored["data"])
    return any(len(_possible_values(stored[name], row)) > 1 for name in ("prompt", "answer"))


def _possible_values(text: str | None, row: Row) -> list[Any]:
    """Recover a prompt or an answer. Text is stored as it is and other values as JSON, so the row tells 4 from "4"."""
    try:
        parsed = json.loads(text or "")
    except ValueError:
        return [text]
    if isinstance(parsed, str):
        return [text]
    # What is in no cell was put together: a list of messages, or text from a template or with a decimal comma.
    return [value for value in (parsed, text) if _holds(row, value)] or [
        parsed if isinstance(parsed, list | dict) else text
    ]


def _holds(container: object, value: object) -> bool:
    if type(container) is type(value) and container == value:
        return True
    items = container.values() if isinstance(container, dict) else container if isinstance(container, list) else ()
    return any(_holds(item, value) for item in items)
