"""Detect edits to the user's code between restarts, and mark the first step that each edit affects."""

import sqlalchemy as sa

from rollbook.buffer.schema import NOW, UNFILTERED, groups, in_list
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state

METRIC = "code_edit/"


def record_digests(db: Database, digests: dict[str, str]) -> list[str]:
    """Store the digests of a starting worker's components, by `kind/name`, and return the names that have changed."""
    db.lock_exclusively()
    stored = run_state.get(db, run_state.CODE) or {}
    pending = run_state.get(db, run_state.CODE_EDITS) or {}
    has_groups = run_state.has_groups(db)
    edited = [name for name, digest in digests.items() if has_groups and stored.get(name, digest) != digest]
    for name in edited:
        pending.setdefault(name, _affected_from(db, name.partition("/")[0]))
    run_state.put(db, run_state.CODE, stored | digests)
    run_state.put(db, run_state.CODE_EDITS, pending)
    return edited


def taking_effect(db: Database, group_pks: list[int]) -> dict[str, float]:
    """Return a metric for each edit that first affects a step on these groups, and stop tracking those edits.

    That may be several steps after the edit, because groups from before it are still waiting in the buffer.
    """
    if not (pending := run_state.get(db, run_state.CODE_EDITS)):
        return {}
    query = sa.select(sa.func.max(groups.c.created_at)).where(in_list(groups.c.seq, "pks"))
    newest = db.execute(query, {"pks": group_pks}).scalar() or 0
    run_state.put(db, run_state.CODE_EDITS, {name: since for name, since in pending.items() if since > newest})
    return {METRIC + name: 1.0 for name, since in pending.items() if since <= newest}


def _affected_from(db: Database, kind: str) -> float:
    """Return the creation time of the first group that an edited component of this kind will see."""
    if kind in ("algorithm", "strategy"):
        return 0.0
    oldest_unfiltered = sa.select(sa.func.min(groups.c.created_at)).where(groups.c.state == UNFILTERED)
    if kind == "operator" and (created_at := db.execute(oldest_unfiltered).scalar()):
        return float(created_at)
    return float(db.execute(sa.select(NOW)).scalar_one())
