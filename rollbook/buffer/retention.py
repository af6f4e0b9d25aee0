"""Remove the records of groups that are finished with, so that a long run's storage stays bounded."""

import sqlalchemy as sa

from rollbook.buffer import media_store
from rollbook.buffer.control import state
from rollbook.buffer.expressions import CLOCK, among
from rollbook.buffer.leasing import CORRUPT
from rollbook.buffer.schema import DROPPED, EVAL, PRUNED, SPENT, acks, groups, payloads, records, uses
from rollbook.buffer.storages.database import Database


def prune(db: Database, keep_steps: int) -> None:
    """Remove what was used up or dropped more than `keep_steps` acks ago, but nothing that a resume would redo."""
    db.serialize()
    through = db.execute(sa.select(CLOCK)).scalar_one() - keep_steps
    if (oldest_checkpoint := state.get(db, state.OLDEST_CHECKPOINT)) is not None:
        needed = db.execute(sa.select(sa.func.min(acks.c.id)).where(acks.c.step > oldest_checkpoint)).scalar()
        through = through if needed is None else min(through, needed - 1)
    finished = sa.select(groups.c.seq).where(
        groups.c.state.in_((SPENT, DROPPED, EVAL)),
        groups.c.last_used.between(1, through),  # from 1, which spares the evaluation before training
        groups.c.dropped_by.is_distinct_from(CORRUPT),
    )
    seqs = {"seqs": list(db.execute(finished).scalars())}
    if seqs["seqs"]:
        db.execute(groups.update().where(among(groups.c.seq)).values(state=PRUNED, tally=None, screened_by=None), seqs)
        db.execute(records.delete().where(among(records.c.group_seq)), seqs)
        db.execute(payloads.delete().where(among(payloads.c.group_seq)), seqs)
        media_store.prune(db, seqs["seqs"])
        db.execute(uses.delete().where(uses.c.ack <= through))


def reclaim(db: Database) -> None:
    """Free what pruned groups held outside the database. It runs after `prune` has committed."""
    db.reclaim()
