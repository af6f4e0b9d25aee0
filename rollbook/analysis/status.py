"""Where a run stands. It reads the narrow tables and a few of the newest records, so its cost hardly grows."""

from collections import Counter
from typing import Any

import sqlalchemy as sa

from rollbook.buffer.schema import (
    DROPPED,
    EVAL,
    EXCLUDED_BY_WHERE,
    NOW,
    PRUNED,
    READY,
    UNFILTERED,
    claims,
    groups,
    in_list,
    measurements,
    records,
    workers,
)
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.coordinator import workers as roster
from rollbook.coordinator.flow_control import NO_LIMIT, RunLimits

RECENT_GROUPS = 200
RECENT_STEPS = 10
STATES = ("ready", "leased", "trained", "dropped", "outside_where", "eval", "pruned")

_NAMES = {DROPPED: "dropped", EVAL: "eval", PRUNED: "pruned"}


def status(db: Database) -> dict[str, Any]:
    keys = (run_state.PLAN, run_state.PUBLISHED, run_state.EVALUATED, run_state.FINISHED, run_state.HALTED)
    asked, published, evaluated, finished, halted = run_state.get_many(db, *keys)
    step, listed = run_state.last_step(db), _workers(db)
    running = any(worker["alive"] for worker in listed)
    newest = sa.select(groups.c.policy_version).order_by(groups.c.seq.desc()).limit(1)
    return {
        "state": "halted" if halted else "running" if running else "finished" if finished else "stopped",
        "halted": halted,
        "step": step,
        "steps": asked and _planned_steps(db, RunLimits(**asked["plan"]), finished),
        "versions": {
            "published": published and published["version"],
            "sampled": db.execute(newest).scalar(),
            "evaluated": evaluated,
        },
        "workers": listed,
        "groups": _by_state(db),
        "drops": _drops(db),
        "tokens_per_second": {"generated": _generation_rate(db), "trained": _training_rate(db, step)},
    }


def state_name(code: int, use_count: int) -> str:
    """A group's state in the words of `STATES`, but for a lease."""
    if code in _NAMES:
        return _NAMES[code]
    return "trained" if use_count else "outside_where" if code == EXCLUDED_BY_WHERE else "ready"


def _planned_steps(db: Database, plan: RunLimits, finished: dict[str, Any] | None) -> int | None:
    if finished and plan.steps == NO_LIMIT:
        return int(finished["step"])
    return plan.expected_steps(run_state.get(db, run_state.TASK_COUNT))


def _workers(db: Database) -> list[dict[str, Any]]:
    held = Counter(db.execute(sa.select(claims.c.worker)).scalars())
    query = sa.select(workers, (NOW - workers.c.heartbeat).label("silence")).order_by(workers.c.role, workers.c.pid)
    return [
        {
            "role": row.role,
            "host": row.host.split()[0],
            "pid": row.pid,
            "alive": _alive(row),
            "doing": row.doing,
            "tasks": held[row.id],
            "silent_seconds": round(max(0.0, row.silence), 1),
        }
        for row in db.execute(query)
    ]


def _alive(worker: sa.Row[Any]) -> bool:
    if worker.host != roster.this_host():
        return bool(worker.silence <= roster.HEARTBEAT_TIMEOUT)
    return roster.is_running(worker)


def _by_state(db: Database) -> dict[str, int]:
    counts = dict.fromkeys(STATES, 0)
    query = sa.select(groups.c.state, groups.c.use_count, sa.func.count()).group_by(groups.c.state, groups.c.use_count)
    for code, use_count, count in db.execute(query):
        counts[state_name(code, use_count)] += count
    for code, use_count, count in db.execute(
        query.where(groups.c.state.in_((UNFILTERED, READY)), groups.c.lease_until > NOW)
    ):
        counts[state_name(code, use_count)] -= count
        counts["leased"] += count
    return counts


def _drops(db: Database) -> dict[str, int]:
    """Whole groups, those that retention has since pruned included."""
    query = sa.select(groups.c.dropped_by, sa.func.count()).group_by(groups.c.dropped_by)
    rows = db.execute(query.where(groups.c.state.in_((DROPPED, PRUNED)), groups.c.dropped_by.is_not(None)))
    return dict(sorted(rows, key=lambda row: -row[1]))


def _generation_rate(db: Database) -> float | None:
    """The newest groups' tokens, over the time since the one before them was stored."""
    query = sa.select(groups.c.seq, groups.c.created_at).where(groups.c.state + 0 < EVAL)
    recent = db.execute(query.order_by(groups.c.seq.desc()).limit(RECENT_GROUPS + 1)).all()
    if not recent or (seconds := recent[0].created_at - recent[-1].created_at) <= 0:
        return None
    seqs = [row.seq for row in recent if row.created_at > recent[-1].created_at]
    total = sa.select(sa.func.sum(records.c.response_tokens)).where(in_list(records.c.group_seq))
    return round(float(db.execute(total, {"seqs": seqs}).scalar() or 0) / seconds, 1)


def _training_rate(db: Database, step: int) -> float | None:
    query = sa.select(measurements.c.name, sa.func.sum(measurements.c.value)).group_by(measurements.c.name)
    sums = dict(db.execute(query.where(measurements.c.step > step - RECENT_STEPS)).all())
    return round(sums.get("train/tokens", 0) / sums["time/step"], 1) if sums.get("time/step") else None
