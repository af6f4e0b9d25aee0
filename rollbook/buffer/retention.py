"""Remove the records of groups that are finished with, so that a long run's storage stays bounded."""

import sqlalchemy as sa

from rollbook.buffer import media_store
from rollbook.buffer.control import state
from rollbook.buffer.expressions import CLOCK, among
from rollbook.buffer.leasing import CORRUPT
from rollbook.buffer.schema import DROPPED, EVAL, PRUNED, SPENT, acks, groups, payloads, records, uses
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database


def enforce(storage: Storage, keep_steps: int | None) -> None:
    """Files go only after the commit that forgets their groups, so a crash never leaves a group without its file."""
    if keep_steps is not None:
        storage.write(prune, keep_steps)
        storage.write(_reclaim)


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
    if seqs := list(db.execute(finished).scalars()):
        emptied = groups.update().where(among(groups.c.seq)).values(state=PRUNED, tally=None, screened_by=None)
        db.execute(emptied, {"seqs": seqs})
        for table in (records, payloads):
            db.execute(table.delete().where(among(table.c.group_seq)), {"seqs": seqs})
        media_store.prune(db, seqs)
        db.execute(uses.delete().where(uses.c.ack <= through))


def _reclaim(db: Database) -> None:
    db.reclaim()
