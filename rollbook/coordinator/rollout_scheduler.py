"""The explorers' transactions: claim tasks, and store their groups. `flow_control` decides how many may be claimed."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from rollbook.buffer import effects, liveness, schema, write
from rollbook.buffer.schema import CONSUMED, NOW, READY, UNFILTERED, claims, groups, task_failures
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import batches, flow_control, run_state, task_history, workers
from rollbook.coordinator.flow_control import RunLimits
from rollbook.utils.text import sanitize_text

_EXPLORER_ID: sa.BindParameter[str] = sa.bindparam("explorer_id", "")
_TASKS = sa.select(claims.c.task_number, claims.c.attempt)
_CLAIM_AS_JSON = sa.literal_column("'[' || task_number || ',' || attempt || ',' || policy_version || ']'", sa.Text)
# SQLAlchemy would fill in a plain separator only at execution, which `fetch` bypasses.
_HELD = sa.select(sa.func.aggregate_strings(_CLAIM_AS_JSON, sa.literal_column("','")))  # type: ignore[arg-type]
_RERUNS = _TASKS.where(claims.c.worker.is_(None)).order_by(claims.c.worker, claims.c.task_number)
_PUT_CLAIM = sa.text("""
    INSERT INTO claims (task_number, attempt, worker, policy_version) VALUES (:number, :attempt, :worker, :version)
    ON CONFLICT (task_number) DO UPDATE SET worker = excluded.worker, policy_version = excluded.policy_version
""")
_END_CLAIM = sa.text("DELETE FROM claims WHERE task_number = :task_number AND attempt = :attempt")

_STATE_KEYS = run_state.PLAN, run_state.NEXT_TASK, run_state.TASK_COUNT, run_state.NOT_IN_FLIGHT
_state, _workers = schema.run_state.c, schema.workers.c
# Every explorer waits for the lock while a reservation runs, so this one statement usually reads all that it needs.
_OVERVIEW = sa.select(
    sa.func.count().filter(liveness.MAY_BE_DEAD),
    sa.func.count().filter(_workers.role == sa.literal_column("'explorer'")),
    sa.func.max(_workers.id).filter(_workers.role == sa.literal_column("'trainer'")),
    sa.exists().where(_workers.id == _EXPLORER_ID).correlate(None),
    _RERUNS.with_only_columns(claims.c.task_number).limit(sa.literal_column("1")).scalar_subquery().is_not(None),
    sa.select(sa.func.max(schema.acks.c.step)).scalar_subquery(),
    flow_control.WAITING_COUNT,
    _HELD.where(claims.c.worker == _EXPLORER_ID).scalar_subquery(),
    *(
        sa.select(_state.value).where(_state.key == sa.literal_column(f"'{key}'")).scalar_subquery()
        for key in _STATE_KEYS
    ),
).select_from(schema.workers)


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


@dataclass(frozen=True)
class _Overview:
    standing: flow_control.Standing
    held: list[tuple[int, int, int]]  # the task number, attempt and policy version of the explorer's claims
    task_count: int | None
    trainer_limits: RunLimits | None
    has_trainer: bool
    has_this_explorer: bool  # It is false if the explorer was silent for so long that it was removed.
    has_reruns: bool


def start_exploring(db: Database, limits: RunLimits, task_count: int) -> object:
    """Record the number of tasks. Return the run's `FINISHED` value if it is out of date, and otherwise None.

    It is out of date if `limits` extend a finished run. The explorer must then wait for the trainer instead of exiting.
    """
    db.lock_exclusively()
    run_state.put(db, run_state.TASK_COUNT, task_count)
    run_state.put(db, run_state.NOT_IN_FLIGHT, 0)  # A replay may have copied it from a run with more tasks.
    finished = run_state.get(db, run_state.FINISHED)
    if not finished or finished["step"] >= limits.steps:
        return None
    is_usable = sa.and_(groups.c.state.in_((UNFILTERED, READY, CONSUMED)), groups.c.use_count < limits.max_uses)
    return finished if write.count_groups(db, 1, is_usable) or flow_control.more_can_come(db, limits) else None


def reserve_tasks(db: Database, explorer_id: str, limits: RunLimits, version: int, free_slots: int) -> Reservation:
    """Claim up to `free_slots` more tasks for an explorer that has loaded `version`. Tasks to rerun come first."""
    db.lock_exclusively()
    run = _read_overview(db, explorer_id)
    if run.trainer_limits:  # A running trainer's limits override the explorer's.
        limits = run.trainer_limits
    handed_out = run.standing.handed_out
    tasks_left = limits.tasks_left(handed_out, run.task_count)

    allowed = 0
    if run.has_this_explorer:
        held_versions = [held_version for _, _, held_version in run.held]
        allowed = flow_control.tasks_allowed(db, limits, version, free_slots, held_versions, run.standing)
    claimed = []
    if allowed and run.has_reruns:
        claimed = [(number, attempt) for number, attempt in db.execute(_RERUNS.limit(allowed))]
        not_in_flight = run_state.get(db, run_state.NOT_IN_FLIGHT) or 0
        run_state.put(db, run_state.NOT_IN_FLIGHT, not_in_flight - len(claimed))
    new_count = allowed - len(claimed)
    if tasks_left is not None:
        new_count = min(new_count, tasks_left)
    if new_count:
        claimed += [(number, 0) for number in range(handed_out, handed_out + new_count)]
        run_state.put(db, run_state.NEXT_TASK, handed_out + new_count)
    holder = {"worker": explorer_id, "version": version}
    db.execute_many(_PUT_CLAIM, [{"number": number, "attempt": attempt, **holder} for number, attempt in claimed])

    claimed += [(number, attempt) for number, attempt, _ in run.held]
    runs_alone = not run.has_trainer and limits.max_staleness is None
    is_done = tasks_left == 0 and runs_alone and not db.execute(_TASKS.limit(1)).first()
    return Reservation([TaskClaim(number, attempt) for number, attempt in sorted(claimed)], is_done)


def _read_overview(db: Database, explorer_id: str) -> _Overview:
    """Remove the workers that have died, and return the state of the run without them."""
    parameters = {"explorer_id": explorer_id, "this_host": liveness.this_host()}
    [(suspect_count, *values)] = db.fetch(_OVERVIEW, **parameters)
    if suspect_count and liveness.finds_dead_worker(db):
        workers.remove_dead(db)
        [(_, *values)] = db.fetch(_OVERVIEW, **parameters)
    explorer_count, trainer_id, has_this_explorer, has_reruns, last_step, waiting, held, *state = values
    plan, handed_out, task_count, not_in_flight = (value and json.loads(value) for value in state)
    return _Overview(
        flow_control.Standing(last_step or 0, handed_out or 0, not_in_flight or 0, explorer_count, waiting),
        held=json.loads(f"[{held or ''}]"),
        task_count=task_count,
        trainer_limits=RunLimits(**plan["plan"]) if plan and plan["trainer"] == trainer_id else None,
        has_trainer=trainer_id is not None,
        has_this_explorer=bool(has_this_explorer),
        has_reruns=bool(has_reruns),
    )


def store_rollouts(db: Database, finished: Sequence[FinishedTask], limits: RunLimits) -> list[bool]:
    """Store tasks' groups and end their claims, atomically. Return for each whether `buffer.where` excludes it."""
    excluded = iter(batches.store_filtered(db, [task.entry for task in finished if task.entry], limits.where))
    db.lock_for_later_statements()
    db.execute_many(_END_CLAIM, [vars(task.claim) for task in finished])
    for task in finished:
        put_failures(db, task.failures)
        if task.visit:
            task_history.put_visit(db, task.visit, is_rerun=task.claim.attempt > 0)
    return [next(excluded) if task.entry else False for task in finished]


def store_evaluation(
    db: Database,
    version: int,
    entries: Sequence[write.GroupInsert],
    failures: Sequence[EpisodeFailure],
    metrics: dict[str, float],
) -> None:
    """Store the held-out loss that the trainer has computed for `version`, unless it is stored already."""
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
