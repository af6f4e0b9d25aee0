"""Transactions that remember which version of the user's code ran, and mark the step at which an edit took effect."""

import sqlalchemy as sa

from rollbook.buffer.schema import NOW, UNFILTERED, groups, in_list
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state

METRIC = "code_edit/"


def record(db: Database, digests: dict[str, str]) -> list[str]:
    """Store the digests of a starting worker's components, by `kind/name`, and return the names that have changed."""
    db.serialize()
    known, pending = (value or {} for value in run_state.get_many(db, run_state.CODE, run_state.CODE_EDITS))
    has_work = db.execute(sa.select(groups.c.seq).limit(1)).first()
    edited = [name for name, digest in digests.items() if has_work and known.get(name, digest) != digest]
    for name in edited:
        pending.setdefault(name, _affected_from(db, name.partition("/")[0]))
    run_state.put(db, run_state.CODE, known | digests)
    run_state.put(db, run_state.CODE_EDITS, pending)
    return edited


def taking_effect(db: Database, seqs: list[int]) -> dict[str, float]:
    """The metrics for a step that trains these groups. Groups from before an edit may fill the steps that follow it."""
    if not (pending := run_state.get(db, run_state.CODE_EDITS)):
        return {}
    newest = db.execute(
        sa.select(sa.func.max(groups.c.created_at)).where(in_list(groups.c.seq)), {"seqs": seqs}
    ).scalar()
    effective = [name for name, since in pending.items() if since <= (newest or 0)]
    run_state.put(db, run_state.CODE_EDITS, {name: since for name, since in pending.items() if name not in effective})
    return {METRIC + name: 1.0 for name in effective}


def _affected_from(db: Database, kind: str) -> float:
    """The time from which stored groups pass through the new code."""
    if kind in ("algorithm", "strategy"):
        return 0.0
    unscreened = sa.select(sa.func.min(groups.c.created_at)).where(groups.c.state == UNFILTERED)
    return float((kind == "operator" and db.execute(unscreened).scalar()) or db.execute(sa.select(NOW)).scalar_one())
