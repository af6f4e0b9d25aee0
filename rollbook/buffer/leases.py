"""Transactions that lease groups to a reader, end the lease, and drop or reopen groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from rollbook.buffer import sampling, schema
from rollbook.buffer.schema import LAST_ACK_ID, NO_LEASE, NOW, acks, groups, in_list, uses
from rollbook.buffer.storages.database import Database
from rollbook.errors import LeaseLost

CORRUPT = "corrupt"  # The `dropped_by` value of a group whose payload cannot be read.

_TOKEN: sa.BindParameter[str] = sa.bindparam("token", "")
_UPDATE_LISTED = groups.update().where(in_list(groups.c.seq))
_HOLD = _UPDATE_LISTED.values(lease=_TOKEN, lease_until=NOW + sa.bindparam("ttl", 0.0))
_IS_HELD = sa.and_(groups.c.lease == _TOKEN, groups.c.lease_until > NOW)
_RELEASE = _UPDATE_LISTED.where(_IS_HELD).values(NO_LEASE).returning(groups.c.seq)
_RELEASE_AS_USED = _RELEASE.values(
    use_count=groups.c.use_count + 1,
    last_used=sa.bindparam("ack_id", 0, sa.BigInteger),
    state=sa.case((groups.c.use_count + 1 >= sa.bindparam("max_uses", 1), schema.CONSUMED), else_=groups.c.state),
)
_NEW_ACK = (
    acks.insert()
    .returning(acks.c.id)
    .values(
        step=sa.bindparam("ack_step", None), outside_step=sa.bindparam("named_step", None), lease=_TOKEN, created_at=NOW
    )
)
_UPDATE_ONE = groups.update().where(groups.c.seq == sa.bindparam("group_pk"))
_REOPEN = groups.update().values(
    state=sa.case(
        (groups.c.parent_id.is_not(None), schema.ADDED),
        (groups.c.screened_by.is_(None), schema.UNFILTERED),
        else_=schema.READY,
    ),
    last_used=sa.case((groups.c.use_count == 0, 0), else_=groups.c.last_used),
    dropped_by=None,
)


@dataclass(frozen=True)
class Ack:
    """A reader's report that it has used the groups of a lease."""

    token: str  # The string that identifies the holder of the lease.
    group_pks: list[int]
    record_ids: list[int]
    max_uses: int
    step: int | None  # The trainer's step, or None if another reader used the groups.
    advantages: Sequence[float] | None = None  # One for each entry of `record_ids`.
    priorities: Mapping[int, float] = field(default_factory=dict)  # New priorities, by the group's primary key.
    outside_step: int | None = None  # The step that another reader named. It appears only in `training_log`.


def lease(
    db: Database, selection: sampling.Selection, count: int, min_count: int, draw: int, token: str, ttl: float
) -> list[int]:
    """Lease up to `count` groups and return their primary keys. Lease none if there are fewer than `min_count`."""
    if selection.max_uses > 1:
        reopen_consumed(db, selection.max_uses)
    draw_key = (db.execute(sa.select(LAST_ACK_ID)).scalar(), draw) if selection.order.seed is not None else None
    group_pks = sampling.pick(db, selection, count, draw_key, [])
    if len(group_pks) < min_count:
        return []
    hold(db, group_pks, token, ttl)
    return group_pks


def hold(db: Database, group_pks: list[int], token: str, ttl: float) -> None:
    """Mark groups as leased to `token` for the next `ttl` seconds."""
    db.fetch(_HOLD, seqs=group_pks, token=token, ttl=ttl)


def release(db: Database, group_pks: list[int], token: str) -> None:
    if len(db.fetch(_RELEASE, seqs=group_pks, token=token)) != len(group_pks) and not db.retrying:
        raise LeaseLost("The lease expired before it was released. Its groups are available again.")


def ack(db: Database, use: Ack) -> int | None:
    """End a lease, count one use of its groups and log their records.

    Return the ack's id, or None if an earlier attempt at this transaction turns out to have committed.
    """
    if db.retrying and db.execute(sa.select(acks.c.id).where(acks.c.step == use.step, acks.c.lease == use.token)).all():
        return None
    [(ack_id,)] = db.fetch(_NEW_ACK, ack_step=use.step, named_step=use.outside_step, token=use.token)
    still_held = db.fetch(_RELEASE_AS_USED, seqs=use.group_pks, token=use.token, ack_id=ack_id, max_uses=use.max_uses)
    if len(still_held) != len(use.group_pks):
        raise LeaseLost("The lease expired before its ack, so the ack was refused. Lease with a longer ttl.")
    advantages: Sequence[float | None] = use.advantages or [None] * len(use.record_ids)
    rows = enumerate(zip(use.record_ids, advantages, strict=True))
    db.insert_rows(uses, [(ack_id, position, record_id, advantage) for position, (record_id, advantage) in rows])
    if use.priorities:
        db.execute(_UPDATE_ONE, [{"group_pk": pk, "priority": priority} for pk, priority in use.priorities.items()])
    return ack_id


def drop(db: Database, group_pks: list[int], reason: str) -> None:
    """Mark groups as dropped, so that no reader leases them. Their records stay in the buffer."""
    readable = _UPDATE_LISTED.where(groups.c.state.in_((schema.UNFILTERED, schema.READY, schema.ADDED)))
    last_used = sa.case((groups.c.use_count == 0, LAST_ACK_ID + 1), else_=groups.c.last_used)
    statement = readable.values(state=schema.DROPPED, dropped_by=reason, last_used=last_used, **NO_LEASE)
    db.execute(statement, {"seqs": group_pks})


def reopen(db: Database, *conditions: sa.ColumnElement[bool]) -> None:
    """Make the groups that meet the conditions available to readers again."""
    db.execute(_REOPEN.where(*conditions))


def reopen_consumed(db: Database, max_uses: int) -> None:
    """Make groups available again that a reader with a lower `max_uses` marked as consumed."""
    reopen(db, groups.c.state == schema.CONSUMED, groups.c.use_count < max_uses)


def reopen_excluded_and_corrupt(db: Database) -> None:
    """Make excluded and corrupt groups available again, since a new reader may have a new `where` or repaired files."""
    reopen(db, groups.c.state == schema.EXCLUDED_BY_WHERE)
    reopen(db, groups.c.state == schema.DROPPED, groups.c.dropped_by == CORRUPT)
