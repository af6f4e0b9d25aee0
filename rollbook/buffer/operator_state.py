"""Transactions on the state that operators keep across groups.

Each write is a row that belongs to the group that was being filtered, so a group's writes can be hidden from that same
group, and replaced when it is filtered again. Operators run outside any transaction. When a group is stored, its reads
are therefore checked again, and the transaction fails if another process has changed what they returned.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from rollbook.buffer.schema import in_list, operator_state
from rollbook.buffer.storages.database import Database
from rollbook.errors import StorageError

ALL = 2**31 - 1  # The value of `Lookup.last` that asks for every write.

_LOOKUP = (
    sa.select(operator_state.c.value)
    .where(operator_state.c.operator == sa.bindparam("operator", ""), operator_state.c.key == sa.bindparam("key", ""))
    .where(~in_list(operator_state.c.group_id, "hidden"))
    .order_by(operator_state.c.id.desc())
    .limit(sa.bindparam("last", ALL))
)
_OF_GROUPS = in_list(operator_state.c.group_id, "ids")


class StateConflict(StorageError):
    """Another process has changed the state that a group's operators read, so they must run again."""


class Lookup(NamedTuple):
    """A request for the `last` values that an operator wrote to a key."""

    operator: str
    key: str
    last: int


class Write(NamedTuple):
    operator: str
    key: str
    value: str  # JSON


@dataclass(frozen=True)
class StateUpdate:
    """What the operators read and wrote while they filtered one group."""

    group_id: str
    replaces: Sequence[str]  # The groups whose writes it did not see, and deletes: itself and its earlier version.
    reads: Mapping[Lookup, list[str]] = field(default_factory=dict)
    writes: Sequence[Write] = ()


def look_up(db: Database, lookups: Sequence[Lookup], hidden: Collection[str]) -> list[list[str]]:
    """Return each lookup's values, oldest first, without those that the `hidden` groups wrote."""
    hidden = list(hidden)
    rows = (db.fetch(_LOOKUP, **lookup._asdict(), hidden=hidden) for lookup in lookups)
    return [[value for (value,) in reversed(newest_first)] for newest_first in rows]


def commit(db: Database, update: StateUpdate) -> None:
    """Store a group's writes, or raise StateConflict. The caller must hold the exclusive lock."""
    if look_up(db, list(update.reads), update.replaces) != list(update.reads.values()):
        raise StateConflict(f"The operators' state changed while they filtered the group {update.group_id}.")
    db.execute(operator_state.delete().where(_OF_GROUPS), {"ids": list(update.replaces)})
    if update.writes:
        rows = [{**write._asdict(), "group_id": update.group_id} for write in update.writes]
        db.execute(operator_state.insert(), rows)


def forget(db: Database, group_ids: sa.Select[str]) -> None:
    """Delete the writes of the groups that a query selects."""
    db.execute(operator_state.delete().where(operator_state.c.group_id.in_(group_ids)))


def writes_of(db: Database, group_ids: list[str]) -> list[StateUpdate]:
    """Return the stored writes of these groups, in a form that can be committed to another buffer."""
    query = sa.select(operator_state).where(_OF_GROUPS).order_by(operator_state.c.id)
    writes: dict[str, list[Write]] = {}
    for row in db.execute(query, {"ids": group_ids}):
        writes.setdefault(row.group_id, []).append(Write(row.operator, row.key, row.value))
    return [StateUpdate(group_id, [group_id], writes=of_group) for group_id, of_group in writes.items()]


def commit_all(db: Database, updates: Sequence[StateUpdate]) -> None:
    db.lock_exclusively()
    for update in updates:
        commit(db, update)
