"""Store a group together with what its operators did besides filtering it: their state, and the groups they added.

Flow control counts on one trainable group for each task. So an added group waits in the state `ADDED`, which flow
control ignores, and joins the batch that first trains on its parent. If the parent was dropped, the first added group
takes its place, and the others join that one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from rollbook.buffer import leases, operator_state, write
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.operator_state import StateUpdate
from rollbook.buffer.schema import ADDED, EXCLUDED_BY_WHERE, READY, UNFILTERED, groups, in_list
from rollbook.buffer.storages.database import Database
from rollbook.experience import Experience, WrittenGroup

SUPERSEDED = "superseded"  # The `dropped_by` of an unused added group whose parent has been filtered again.

_UPDATE_LISTED = groups.update().where(in_list(groups.c.seq))


@dataclass(frozen=True)
class AddedExample:
    """One conversation that an operator wrote. It gets its id when it is stored as a group."""

    operator: str
    records: Sequence[Experience]
    dropped_by: str | None  # The reason why it cannot be trained on, such as its length.


@dataclass(frozen=True)
class Effects:
    state: StateUpdate | None = None  # It is None if no operator declares `state`.
    added: Sequence[AddedExample] = ()


@dataclass(frozen=True)
class Entry:
    """A group to store with its filter result and effects. With a `group_pk`, the group itself is stored already."""

    insert: write.GroupInsert
    effects: Effects = Effects()
    group_pk: int | None = None

    @property
    def dropped_by(self) -> str | None:
        """Why the group was dropped, or None if it or a group that was added in its place can be trained on."""
        return self.insert.dropped_by if all(example.dropped_by for example in self.effects.added) else None


def store(db: Database, entries: Sequence[Entry]) -> list[list[int]]:
    """Store entries in order, or raise StateConflict. Return the keys of each one's group and of those that it added.

    An entry is skipped if another process, or an earlier try at this transaction, has stored it.
    """
    if any(entry.effects.state for entry in entries):
        db.lock_exclusively()
    stored: list[list[int]] = []
    for entry in entries:
        if group_pks := _put(db, entry):
            if update := entry.effects.state:
                # It may have read the writes of a skipped entry. Those will never be stored, so no rerun could agree.
                operator_state.commit(db, update if all(stored) else replace(update, reads={}))
            group_pks += _put_added(db, entry.insert, entry.effects)
        stored.append(group_pks)
    return stored


def _put(db: Database, entry: Entry) -> list[int]:
    insert = entry.insert
    if entry.group_pk is None:
        return write.put(db, [insert]) or []
    assert insert.filter_result
    is_stored = write.put_filter_result(db, entry.group_pk, insert.group.experiences, insert.filter_result)
    return [entry.group_pk] if is_stored else []


def _put_added(db: Database, parent: write.GroupInsert, effects: Effects) -> list[int]:
    if not effects.added:
        return []
    origin = db.execute(sa.select(groups.c.source, groups.c.explorer).where(groups.c.id == parent.group.id)).one()
    parent = replace(parent, source=origin.source, explorer=origin.explorer)
    earlier_count = db.execute(sa.select(sa.func.count()).where(groups.c.parent_id == parent.group.id)).scalar_one()
    inserts = [_as_insert(example, parent, number) for number, example in enumerate(effects.added, earlier_count + 1)]
    group_pks = write.put(db, inserts) or []
    trainable = [pk for pk, insert in zip(group_pks, inserts, strict=False) if not insert.dropped_by]
    if parent.dropped_by:
        mark_ready(db, trainable[:1])
    return group_pks


def undo(db: Database, group_ids: sa.Select[str]) -> None:
    """Undo the effects of unused groups that are about to be filtered again."""
    operator_state.forget(db, group_ids)
    unused_children = sa.select(groups.c.seq).where(groups.c.state == ADDED, groups.c.parent_id.in_(group_ids))
    leases.drop(db, list(db.execute(unused_children).scalars()), SUPERSEDED)


def added_groups_for(db: Database, batch: list[int], where: sa.ColumnElement[bool]) -> list[int]:
    """Return the added groups that join a batch: those whose parent or its substitute does not wait for a later one."""
    relative = groups.alias("relative")
    waits = sa.and_(
        (relative.c.state + 0).in_((UNFILTERED, READY, EXCLUDED_BY_WHERE)),  # `+ 0` keeps the planner off that index.
        relative.c.use_count == 0,
        ~in_list(relative.c.seq),
    )
    parent_waits = sa.exists().where(relative.c.id == groups.c.parent_id, waits)
    substitute_waits = sa.exists().where(relative.c.parent_id == groups.c.parent_id, waits)
    query = sa.select(groups.c.seq).where(groups.c.state == ADDED, ~parent_waits, ~substitute_waits, where)
    return sorted(db.execute(query, {"seqs": batch}).scalars())


def mark_ready(db: Database, group_pks: list[int]) -> None:
    """Turn any added groups among these into ordinary ones, which flow control counts and `max_uses` applies to."""
    db.execute(_UPDATE_LISTED.where(groups.c.state + 0 == ADDED).values(state=READY), {"seqs": group_pks})


def _as_insert(example: AddedExample, parent: write.GroupInsert, number: int) -> write.GroupInsert:
    group_id = f"{parent.group.id}+{number}"
    records = [record.replace(episode_id=f"{group_id}/0") for record in example.records]
    priority = parent.filter_result.priority if parent.filter_result else 0.0
    reasons = [example.dropped_by] * len(records)
    return write.GroupInsert(
        WrittenGroup(id=group_id, experiences=records, priority=priority),
        FilterResult(records, reasons, example.dropped_by, priority, metric_sums={}, signature="added"),
        source=parent.source,
        explorer=parent.explorer,
        parent_id=parent.group.id,
        added_by=example.operator,
    )
