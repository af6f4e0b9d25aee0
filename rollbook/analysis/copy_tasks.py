"""Copy a run's stored tasks, and the history of their visits, into the new buffer of `apply` or `replay`."""

import json
from collections.abc import Mapping
from dataclasses import asdict

import sqlalchemy as sa

from rollbook.buffer.schema import Row, task_draws, task_rows
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.coordinator.task_history import Rewards, TaskRow
from rollbook.data.curriculum import mean_reward
from rollbook.experience import Task

PAGE_SIZE = 1000


def copy_tasks(source: Storage, target: Storage, current: Mapping[str, Task]) -> None:
    """Copy the stored tasks. Those in `current` were read from the datasets again, which may have been corrected."""
    last_key = ("", "")
    while rows := source.read(_read_tasks, last_key):
        copies = [asdict(TaskRow.of(current[row["id"]], row["split"])) if row["id"] in current else row for row in rows]
        target.write(_put_tasks, copies, durable=False)
        last_key = rows[-1]["id"], rows[-1]["split"]


def copy_task_history(
    source: Storage, target: Storage, task_count: int, last_version: int, new_rewards: Mapping[int, Rewards]
) -> None:
    """Copy the visits of the first `task_count` task numbers, except those by weights newer than `last_version`.

    `new_rewards` has the rewards of each group that was scored again, by its task number.
    """
    for first in range(0, task_count, PAGE_SIZE):
        rows = source.read(_read_draws, first, min(first + PAGE_SIZE, task_count) - 1, last_version)
        for row in rows:
            if row["rewards"] and (rewards := new_rewards.get(row["number"])):
                rewards = rewards + json.loads(row["rewards"])[len(rewards) :]  # Episodes without a record come last.
                row.update(rewards=json.dumps(rewards), mean_reward=mean_reward(rewards))
        target.write(_put_draws, rows)


def _read_tasks(db: Database, last_key: tuple[str, str]) -> list[Row]:
    key = task_rows.c.id, task_rows.c.split
    query = sa.select(task_rows).where(sa.tuple_(*key) > last_key).order_by(*key).limit(PAGE_SIZE)
    return [dict(row) for row in db.execute(query).mappings()]


def _read_draws(db: Database, first: int, last: int, last_version: int) -> list[Row]:
    wanted = task_draws.c.number.between(first, last), task_draws.c.policy_version <= last_version
    return [dict(row) for row in db.execute(sa.select(task_draws).where(*wanted)).mappings()]


def _put_tasks(db: Database, rows: list[Row]) -> None:
    db.upsert(task_rows, rows)


def _put_draws(db: Database, rows: list[Row]) -> None:
    db.upsert(task_draws, rows)
