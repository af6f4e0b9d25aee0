"""Transactions that lend groups to a reader and take them back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from rollbook.buffer import sampling
from rollbook.buffer.schema import (
    CONSUMED,
    DROPPED,
    EXCLUDED_BY_WHERE,
    LAST_ACK_ID,
    NO_LEASE,
    NOW,
    READY,
    UNFILTERED,
    acks,
    groups,
    in_list,
    uses,
)
from rollbook.buffer.storages.database import Database
from rollbook.errors import LeaseLost

CORRUPT = "corrupt"

_HELD = sa.and_(in_list(groups.c.seq), groups.c.lease == sa.bindparam("token", ""), groups.c.lease_until > NOW)
_HOLD = (
    groups.update()
    .where(in_list(groups.c.seq))
    .values(lease=sa.bindparam("token", ""), lease_until=NOW + sa.bindparam("ttl", 0.0))
)
_RELEASE = groups.update().where(_HELD).values(NO_LEASE).returning(groups.c.seq)
_NEW_ACK = (
    acks.insert()
    .values(step=sa.bindparam("at", None), lease=sa.bindparam("token", ""), created_at=NOW)
    .returning(acks.c.id)
)
_USE = _RELEASE.values(
    use_count=groups.c.use_count + 1,
    last_used=sa.bindparam("ack", 0, sa.BigInteger),
    state=sa.case((groups.c.use_count + 1 >= sa.bindparam("max_uses", 1), CONSUMED), else_=groups.c.state),
)
_SET_PRIORITY = groups.update().where(groups.c.seq == sa.bindparam("group"))
_REOPEN = groups.update().values(
    state=sa.case((groups.c.screened_by.is_(None), UNFILTERED), else_=READY),
    last_used=sa.case((groups.c.use_count == 0, 0), else_=groups.c.last_used),
    dropped_by=None,
)


@dataclass(frozen=True)
class Ack:
    """A use of leased groups."""

    token: str
    seqs: list[int]
    record_ids: list[int]
    max_uses: int
    step: int | None
    advantages: Sequence[float] | None = None  # for each record
    priorities: Mapping[int, float] = field(default_factory=dict)  # by seq


def lease(
    db: Database, selection: sampling.Selection, count: int, least: int, draw: int, token: str, ttl: float
) -> list[int]:
    """Lease up to `count` groups, or none if there are fewer than `least`."""
    if selection.max_uses > 1:
        reopen_spent(db, selection.max_uses)
    key = (db.execute(sa.select(LAST_ACK_ID)).scalar(), draw) if selection.order.seed is not None else None
    seqs = sampling.pick(db, selection, count, key, [])
    if len(seqs) < least:
        return []
    hold(db, seqs, token, ttl)
    return seqs


def hold(db: Database, seqs: list[int], token: str, ttl: float) -> None:
    db.fetch(_HOLD, seqs=seqs, token=token, ttl=ttl)


def release(db: Database, seqs: list[int], token: str) -> None:
    if len(db.fetch(_RELEASE, seqs=seqs, token=token)) != len(seqs) and not db.retrying:
        raise LeaseLost("The lease lapsed before it was released. Its groups are available again.")


def ack(db: Database, use: Ack) -> int | None:
    """Record a use, and return the ack's id. None means that an earlier try of this call had got through."""
    if db.retrying and db.execute(sa.select(acks.c.id).where(acks.c.step == use.step, acks.c.lease == use.token)).all():
        return None
    ack_id: int = db.fetch(_NEW_ACK, at=use.step, token=use.token)[0][0]
    if len(db.fetch(_USE, seqs=use.seqs, token=use.token, ack=ack_id, max_uses=use.max_uses)) != len(use.seqs):
        raise LeaseLost("The lease lapsed before its ack, so the ack was refused. Lease with a longer ttl.")
    advantages: Sequence[float | None] = use.advantages or [None] * len(use.record_ids)
    rows = enumerate(zip(use.record_ids, advantages, strict=True))
    db.insert_rows(uses, [(ack_id, position, record_id, advantage) for position, (record_id, advantage) in rows])
    if use.priorities:
        db.execute(_SET_PRIORITY, [{"group": seq, "priority": value} for seq, value in use.priorities.items()])
    return ack_id


def drop(db: Database, seqs: list[int], reason: str) -> None:
    """Take whole groups out of reading. Their records stay."""
    statement = groups.update().where(in_list(groups.c.seq), groups.c.state.in_((UNFILTERED, READY)))
    last_used = sa.case((groups.c.use_count == 0, LAST_ACK_ID + 1), else_=groups.c.last_used)
    db.execute(statement.values(state=DROPPED, dropped_by=reason, last_used=last_used, **NO_LEASE), {"seqs": seqs})


def reopen(db: Database, *conditions: sa.ColumnElement[bool]) -> None:
    db.execute(_REOPEN.where(*conditions))


def reopen_spent(db: Database, max_uses: int) -> None:
    """Make groups readable again that a reader with a lower `max_uses` had used up."""
    reopen(db, groups.c.state == CONSUMED, groups.c.use_count < max_uses)


def reopen_set_aside(db: Database) -> None:
    """Let a new reader look again at what was outside an earlier one's `where`, or was corrupt and may be mended."""
    reopen(db, groups.c.state == EXCLUDED_BY_WHERE)
    reopen(db, groups.c.state == DROPPED, groups.c.dropped_by == CORRUPT)
