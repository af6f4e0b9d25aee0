"""Delete the records of groups that are no longer needed, so that a long run's storage stays bounded."""

import json

import sqlalchemy as sa

from rollbook.buffer import media_store, schema
from rollbook.buffer.leases import CORRUPT
from rollbook.buffer.schema import acks, groups, in_list, late_rewards, payloads, records, run_state, uses
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database


def enforce(storage: Storage, keep_steps: int | None) -> None:
    """Prune old groups if `keep_steps` is set, and then delete their files.

    The files are deleted after the pruning has committed, so that a crash never leaves a group without its file.
    """
    if keep_steps is not None:
        storage.write(prune, keep_steps)
        storage.write(_reclaim)


def prune(db: Database, keep_steps: int) -> None:
    """Delete the groups that were consumed or dropped more than `keep_steps` acks ago, unless a resume needs them."""
    db.lock_exclusively()
    cutoff_ack = db.execute(sa.select(schema.LAST_ACK_ID)).scalar_one() - keep_steps
    stored = db.execute(sa.select(run_state.c.value).where(run_state.c.key == schema.OLDEST_CHECKPOINT)).scalar()
    if (oldest_checkpoint := json.loads(stored or "null")) is not None:
        first_needed = db.execute(sa.select(sa.func.min(acks.c.id)).where(acks.c.step > oldest_checkpoint)).scalar()
        if first_needed is not None:
            cutoff_ack = min(cutoff_ack, first_needed - 1)
    expired = sa.select(groups.c.seq).where(
        groups.c.state.in_((schema.CONSUMED, schema.DROPPED, schema.EVAL)),
        groups.c.last_used.between(1, cutoff_ack),  # Starting at 1 keeps the evaluation from before training.
        groups.c.dropped_by.is_distinct_from(CORRUPT),
    )
    if group_pks := list(db.execute(expired).scalars()):
        mark = groups.update().where(in_list(groups.c.seq)).values(state=schema.PRUNED, tally=None, screened_by=None)
        db.execute(mark, {"seqs": group_pks})
        for table in (records, payloads, late_rewards):
            db.execute(table.delete().where(in_list(table.c.group_seq)), {"seqs": group_pks})
        media_store.prune(db, group_pks)
        db.execute(uses.delete().where(uses.c.ack <= cutoff_ack))


def _reclaim(db: Database) -> None:
    db.reclaim()
