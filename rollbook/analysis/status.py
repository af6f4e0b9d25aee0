"""`rollbook status`: reports a run's progress. It reads only the newest records, so it stays fast on a large run."""

from collections import Counter
from typing import Any

import sqlalchemy as sa

from rollbook.buffer import schema, served
from rollbook.buffer.schema import claims, groups, in_list, measurements, records
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state, setting_changes, workers
from rollbook.coordinator.flow_control import NO_LIMIT, RunLimits
from rollbook.errors import hide_passwords_in

RECENT_GROUPS = 200
RECENT_STEPS = 10
STATES = ("ready", "leased", "trained", "dropped", "outside_where", "eval", "pruned")

_FINAL_STATES = {schema.DROPPED: "dropped", schema.EVAL: "eval", schema.PRUNED: "pruned"}


def status(db: Database) -> dict[str, Any]:
    """Return the object that `rollbook status --json` prints."""
    keys = (run_state.PLAN, run_state.PUBLISHED, run_state.EVALUATED, run_state.FINISHED, run_state.HALTED)
    limits, published, evaluated, finished, halted = run_state.get_many(db, *keys)
    step = run_state.last_step(db)
    worker_states = _describe_workers(db)
    is_running = any(worker["alive"] for worker in worker_states)
    newest_version = sa.select(groups.c.policy_version).order_by(groups.c.seq.desc()).limit(1)
    return {
        "state": "halted" if halted else "running" if is_running else "finished" if finished else "stopped",
        "halted": halted,
        "step": step,
        "steps": limits and _total_steps(db, RunLimits(**limits["plan"]), finished),
        "versions": {
            "published": published and published["version"],
            "sampled": db.execute(newest_version).scalar(),
            "evaluated": evaluated,
        },
        "workers": worker_states,
        "episodes_waiting_for": served.count_waiting(db),
        "groups": _count_by_state(db),
        "drops": _count_drops(db),
        "tokens_per_second": {"generated": _generation_rate(db), "trained": _training_rate(db, step)},
        "setting_changes": [hide_passwords_in(change._asdict()) for change in setting_changes.history(db).changes],
    }


def state_name(state: int, use_count: int) -> str:
    """Return the name in `STATES` for a group's stored state. It is never `leased`, which depends on other columns."""
    if state in _FINAL_STATES:
        return _FINAL_STATES[state]
    return "trained" if use_count else "outside_where" if state == schema.EXCLUDED_BY_WHERE else "ready"


def _total_steps(db: Database, limits: RunLimits, finished: dict[str, int] | None) -> int | None:
    if finished and limits.steps == NO_LIMIT:
        return finished["step"]
    return limits.expected_steps(run_state.get(db, run_state.TASK_COUNT))


def _describe_workers(db: Database) -> list[dict[str, object]]:
    claimed_tasks = Counter(db.execute(sa.select(claims.c.worker)).scalars())
    return [
        {
            "role": worker.role,
            "host": worker.host.split()[0],
            "pid": worker.pid,
            "alive": workers.is_alive(worker),
            "doing": worker.doing,
            "tasks": claimed_tasks[worker.id],
            "silent_seconds": round(max(0.0, worker.silence), 1),
        }
        for worker in workers.list_workers(db)
    ]


def _count_by_state(db: Database) -> dict[str, int]:
    counts = dict.fromkeys(STATES, 0)
    query = sa.select(groups.c.state, groups.c.use_count, sa.func.count()).group_by(groups.c.state, groups.c.use_count)
    for state, use_count, count in db.execute(query):
        counts[state_name(state, use_count)] += count
    leased = query.where(groups.c.state.in_((schema.UNFILTERED, schema.READY)), groups.c.lease_until > schema.NOW)
    for state, use_count, count in db.execute(leased):
        counts[state_name(state, use_count)] -= count
        counts["leased"] += count
    return counts


def _count_drops(db: Database) -> dict[str, int]:
    """Count whole dropped groups by reason, most frequent first, including those that retention has since pruned."""
    query = sa.select(groups.c.dropped_by, sa.func.count()).group_by(groups.c.dropped_by)
    query = query.where(groups.c.state.in_((schema.DROPPED, schema.PRUNED)), groups.c.dropped_by.is_not(None))
    return dict(sorted(db.execute(query), key=lambda row: -row[1]))


def _generation_rate(db: Database) -> float | None:
    """Return the newest groups' response tokens per second, timed from when the group before them was stored."""
    query = sa.select(groups.c.seq, groups.c.created_at).where(groups.c.state + 0 < schema.EVAL)
    recent = db.execute(query.order_by(groups.c.seq.desc()).limit(RECENT_GROUPS + 1)).all()
    if not recent or (seconds := recent[0].created_at - recent[-1].created_at) <= 0:
        return None
    group_pks = [row.seq for row in recent if row.created_at > recent[-1].created_at]
    tokens = sa.select(sa.func.sum(records.c.response_tokens)).where(in_list(records.c.group_seq, "group_pks"))
    return round(float(db.execute(tokens, {"group_pks": group_pks}).scalar() or 0) / seconds, 1)


def _training_rate(db: Database, step: int) -> float | None:
    query = sa.select(measurements.c.name, sa.func.sum(measurements.c.value)).group_by(measurements.c.name)
    sums = dict(db.execute(query.where(measurements.c.step > step - RECENT_STEPS)).all())
    return round(sums.get("train/tokens", 0) / sums["time/step"], 1) if sums.get("time/step") else None
