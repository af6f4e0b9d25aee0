"""The explorer's transactions: reserve room and tasks, then store what came of them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from rollbook.buffer import write
from rollbook.buffer.schema import CONSUMED, NOW, READY, UNFILTERED, claims, groups, task_failures
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import batches, run_state, workers
from rollbook.coordinator.flow_control import RunLimits
from rollbook.utils.text import sanitize_text


@dataclass(frozen=True)
class TaskClaim:
    """A task that one explorer is to run. `attempt` counts the times that its group has gone stale."""

    task_number: int
    attempt: int


@dataclass(frozen=True)
class Reservation:
    held: list[TaskClaim]  # all of this explorer's claims, old and new, in task order
    filled: bool  # every task is stored, and no trainer is there to want more


@dataclass(frozen=True)
class EpisodeFailure:
    """An episode whose workflow or reward failed on every try."""

    episode_id: str
    group_id: str
    task_id: str
    stage: str
    attempts: int
    error: str
    traceback: str


def start_exploring(db: Database, plan: RunLimits, task_count: int) -> object:
    """Record the number of tasks. Return the run's `finished` mark if this plan goes beyond it, else None."""
    db.serialize()
    run_state.put(db, run_state.TASK_COUNT, task_count)
    finished = run_state.get(db, run_state.FINISHED)
    if not finished or finished["step"] >= plan.steps:
        return None
    usable = write.count_groups(
        db, 1, groups.c.state.in_((UNFILTERED, READY, CONSUMED)), groups.c.use_count < plan.max_uses
    )
    return finished if usable or batches.more_can_come(db, plan) else None


def reserve_tasks(db: Database, worker_id: str, plan: RunLimits, version: int, slots: int) -> Reservation:
    """Hand an explorer up to `slots` more tasks, as far as there is room for what `version` would generate."""
    db.serialize()
    living = {row.id: row.role for row in workers.remove_dead(db)}
    asked, handed_out, task_count = run_state.get_many(db, run_state.PLAN, run_state.NEXT_TASK, run_state.TASK_COUNT)
    handed_out = handed_out or 0
    if asked and asked["trainer"] in living:  # a running trainer knows best what it needs
        plan = RunLimits(**asked["plan"])
    tasks_left = plan.tasks_left(handed_out, task_count)
    in_order = sa.select(claims).order_by(claims.c.task_number)
    mine = db.execute(in_order.where(claims.c.worker == worker_id)).all()

    done, demand = run_state.last_step(db), batches.groups_needed(db, plan, version)
    if demand is not None:
        # A rollout that is already too old to train holds no room.
        oldest = plan.oldest_version(done + 1)
        in_time = db.execute(sa.select(sa.func.count()).where(claims.c.policy_version >= oldest)).scalar_one()
        share = math.ceil(demand / max(1, list(living.values()).count("explorer")))
        own = sum(row.policy_version >= oldest for row in mine)
        slots = min(slots, demand - in_time - write.count_waiting(db, demand), share - own)
    if worker_id not in living or slots < 0:
        slots = 0

    free = db.execute(in_order.where(claims.c.worker.is_(None)).limit(slots)).all() if slots else []
    again, held = ([TaskClaim(row.task_number, row.attempt) for row in rows] for rows in (free, mine))
    count = slots - len(again) if tasks_left is None else min(slots - len(again), tasks_left)
    taken = again + [TaskClaim(number, 0) for number in range(handed_out, handed_out + count)]
    db.upsert(claims, [{**asdict(claim), "worker": worker_id, "policy_version": version} for claim in taken])
    if count:
        run_state.put(db, run_state.NEXT_TASK, handed_out + count)
    alone = "trainer" not in living.values() and plan.max_staleness is None
    filled = tasks_left == 0 and alone and not db.execute(in_order.limit(1)).first()
    return Reservation(sorted(held + taken, key=lambda claim: claim.task_number), filled)


def store_rollout(
    db: Database, claim: TaskClaim, entry: write.GroupInsert | None, failures: Sequence[EpisodeFailure], plan: RunLimits
) -> bool:
    """Store a task's group and end its claim, together. Return whether the group is outside `buffer.where`."""
    outside = batches.exclude_by_where(db, plan.where, write.put(db, [entry])) if entry else 0
    db.serialize()
    db.execute(claims.delete().where(claims.c.task_number == claim.task_number, claims.c.attempt == claim.attempt))
    put_failures(db, failures)
    return bool(outside)


def store_evaluation(
    db: Database,
    version: int,
    entries: Sequence[write.GroupInsert],
    failures: Sequence[EpisodeFailure],
    metrics: dict[str, float],
) -> None:
    db.serialize()
    evaluated = run_state.get(db, run_state.EVALUATED)
    if write.put(db, entries) or evaluated is None or version > evaluated:  # else another explorer was quicker
        put_failures(db, failures)
        run_state.put_metrics(db, version, metrics)
    run_state.put(db, run_state.EVALUATED, max(version, evaluated or 0))


def put_failures(db: Database, failures: Sequence[EpisodeFailure]) -> None:
    if failures:
        now = db.execute(sa.select(NOW)).scalar()
        rows = [asdict(failure) for failure in failures]
        for row in rows:
            row.update(error=sanitize_text(row["error"]), traceback=sanitize_text(row["traceback"]), created_at=now)
        db.upsert(task_failures, rows)
