"""The explorers' transactions: claim tasks, and store their groups. `flow_control` decides how many may be claimed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from rollbook.buffer import effects, write
from rollbook.buffer.schema import CONSUMED, NOW, READY, UNFILTERED, claims, groups, task_failures
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import batches, flow_control, run_state, task_history, workers
from rollbook.coordinator.flow_control import RunLimits
from rollbook.utils.text import sanitize_text

_CLAIMS = sa.select(claims).order_by(claims.c.task_number)


@dataclass(frozen=True)
class TaskClaim:
    """A task that one explorer is to run. `attempt` counts the times that its group has gone stale."""

    task_number: int
    attempt: int


@dataclass(frozen=True)
class Reservation:
    held: list[TaskClaim]  # all of the explorer's claims, old and new, in task order
    exhausted: bool  # whether every task is stored, and no trainer is running that could need more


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


@dataclass(frozen=True)
class FinishedTask:
    """Everything that a task's rollout leaves in the buffer."""

    claim: TaskClaim
    entry: effects.Entry | None  # It is None if no episode got as far as calling the model.
    failures: Sequence[EpisodeFailure] = ()
    visit: task_history.Visit | None = None


def start_exploring(db: Database, limits: RunLimits, task_count: int) -> object:
    """Record the number of tasks. Return the run's `FINISHED` value if it is out of date, and otherwise None.

    It is out of date if `limits` extend a finished run. The explorer must then wait for the trainer instead of exiting.
    """
    db.lock_exclusively()
    run_state.put(db, run_state.TASK_COUNT, task_count)
    finished = run_state.get(db, run_state.FINISHED)
    if not finished or finished["step"] >= limits.steps:
        return None
    is_usable = sa.and_(groups.c.state.in_((UNFILTERED, READY, CONSUMED)), groups.c.use_count < limits.max_uses)
    return finished if write.count_groups(db, 1, is_usable) or flow_control.more_can_come(db, limits) else None


def reserve_tasks(db: Database, explorer_id: str, limits: RunLimits, version: int, free_slots: int) -> Reservation:
    """Claim up to `free_slots` more tasks for an explorer that has loaded `version`. Tasks to rerun come first."""
    db.lock_exclusively()
    roles = {row.id: row.role for row in workers.remove_dead(db)}
    plan, handed_out, task_count = run_state.get_many(db, run_state.PLAN, run_state.NEXT_TASK, run_state.TASK_COUNT)
    handed_out = handed_out or 0
    if plan and plan["trainer"] in roles:  # A running trainer's limits override the explorer's.
        limits = RunLimits(**plan["plan"])
    tasks_left = limits.tasks_left(handed_out, task_count)
    held = db.execute(_CLAIMS.where(claims.c.worker == explorer_id)).all()

    allowed = 0
    if explorer_id in roles:
        held_versions = [row.policy_version for row in held]
        explorer_count = list(roles.values()).count("explorer")
        allowed = flow_control.tasks_allowed(db, limits, version, free_slots, held_versions, explorer_count)
    reruns = db.execute(_CLAIMS.where(claims.c.worker.is_(None)).limit(allowed)).all() if allowed else []
    new_count = allowed - len(reruns)
    if tasks_left is not None:
        new_count = min(new_count, tasks_left)

    claimed = [TaskClaim(row.task_number, row.attempt) for row in reruns]
    claimed += [TaskClaim(number, 0) for number in range(handed_out, handed_out + new_count)]
    db.upsert(claims, [{**asdict(claim), "worker": explorer_id, "policy_version": version} for claim in claimed])
    if new_count:
        run_state.put(db, run_state.NEXT_TASK, handed_out + new_count)

    claimed += [TaskClaim(row.task_number, row.attempt) for row in held]
    runs_alone = "trainer" not in roles.values() and limits.max_staleness is None
    is_done = tasks_left == 0 and runs_alone and not db.execute(_CLAIMS.limit(1)).first()
    return Reservation(sorted(claimed, key=lambda claim: claim.task_number), is_done)


def store_rollouts(db: Database, finished: Sequence[FinishedTask], limits: RunLimits) -> list[bool]:
    """Store tasks' groups and end their claims, atomically. Return for each whether `buffer.where` excludes it."""
    excluded = iter(batches.store_filtered(db, [task.entry for task in finished if task.entry], limits.where))
    db.lock_exclusively()
    for task in finished:
        claim = task.claim
        db.execute(claims.delete().where(claims.c.task_number == claim.task_number, claims.c.attempt == claim.attempt))
        put_failures(db, task.failures)
        if task.visit:
            task_history.put_visit(db, task.visit)
    return [next(excluded) if task.entry else False for task in finished]


def store_evaluation(
    db: Database,
    version: int,
    entries: Sequence[write.GroupInsert],
    failures: Sequence[EpisodeFailure],
    metrics: dict[str, float],
) -> None:
    """Store the results of evaluating `version`, unless another explorer has stored them first."""
    db.lock_exclusively()
    evaluated = run_state.get(db, run_state.EVALUATED)
    if write.put(db, entries) or evaluated is None or version > evaluated:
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
