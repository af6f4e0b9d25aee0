"""Rebuild a task from its row in the `tasks` view, for code that meets a group after its explorer has gone."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from rollbook.buffer.schema import task_rows
from rollbook.buffer.storages.database import Database
from rollbook.experience import DatasetTask


def read_task(db: Database, task_id: str, split: str = "train") -> DatasetTask | None:
    """Return a task without its media, or None if it is not stored."""
    stored = db.execute(sa.select(task_rows).where(task_rows.c.id == task_id, task_rows.c.split == split)).first()
    if stored is None:
        return None
    row = json.loads(stored.data)
    tools = row.get("tools")
    tools = _parse(tools, {}) if isinstance(tools, str) else tools
    return DatasetTask(
        id=task_id,
        source=stored.source,
        prompt=_parse(stored.prompt, row),
        answer=_parse(stored.answer, row),
        row=row,
        tools=tools if isinstance(tools, list) else (),
    )


def _parse(text: str | None, row: Mapping[str, Any]) -> Any:
    """Return the value of a column that holds text as it is, and anything else as JSON. The row tells `7` from "7"."""
    if text is None or text in row.values():
        return text
    with contextlib.suppress(ValueError):
        value = json.loads(text)
        if isinstance(value, list | dict) or (not isinstance(value, str) and value in row.values()):
            return value
    return text
