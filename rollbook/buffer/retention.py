"""Remove the records of groups that are finished with, so that a long run's storage stays bounded."""

import json

import sqlalchemy as sa

from rollbook.buffer import media_store
from rollbook.buffer.leases import CORRUPT
from rollbook.buffer.schema import (
    CONSUMED,
    DROPPED,
    EVAL,
    LAST_ACK_ID,
    OLDEST_CHECKPOINT,
    PRUNED,
    acks,
    groups,
    in_list,
    payloads,
    records,
    run_state,
    uses,
)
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
    through = db.execute(sa.select(LAST_ACK_ID)).scalar_one() - keep_steps
    stored = db.execute(sa.select(run_state.c.value).where(run_state.c.key == OLDEST_CHECKPOINT)).scalar()
    if (oldest_checkpoint := json.loads(stored or "null")) is not None:
        needed = db.execute(sa.select(sa.func.min(acks.c.id)).where(acks.c.step > oldest_checkpoint)).scalar()
        through = through if needed is None else min(through, needed - 1)
    finished = sa.select(groups.c.seq).where(
        groups.c.state.in_((CONSUMED, DROPPED, EVAL)),
        groups.c.last_used.between(1, through),  # from 1, which spares the evaluation before training
        groups.c.dropped_by.is_distinct_from(CORRUPT),
    )
    if seqs := list(db.execute(finished).scalars()):
        emptied = groups.update().where(in_list(groups.c.seq)).values(state=PRUNED, tally=None, screened_by=None)
        db.execute(emptied, {"seqs": seqs})
        for table in (records, payloads):
            db.execute(table.delete().where(in_list(table.c.group_seq)), {"seqs": seqs})
        media_store.prune(db, seqs)
        db.execute(uses.delete().where(uses.c.ack <= through))


def _reclaim(db: Database) -> None:
    db.reclaim()
