"""Flow control: how far explorers may run ahead of the trainer, and which groups make each batch.

Policy version v is the weights after step v. Step s trains version s - 1, so a group that version v generated has a
staleness of s - 1 - v at step s. At a group's first use, that may not exceed `max_staleness`. Two decisions follow:

- `tasks_allowed`: an explorer starts a task only if some step can still train on the resulting group.
- `choose_batch`: the trainer takes the groups that are about to expire first, and waits for a full batch unless no
  more groups can come. A group that has expired is dropped, and its task is run again.

For example, with `groups_per_step=4` and `max_staleness=1`:

    event                       the explorer's version serves   groups needed   waiting or in flight   tasks to start
    the run starts              steps 1 and 2                   8               0                      8
    an operator drops a group   steps 1 and 2                   8               7                      1
    step 1 is committed         step 2                          4               4                      0
    version 1 is loaded         steps 2 and 3                   8               4                      4

With `max_staleness=0`, the same rules give synchronous on-policy training. With None, only `capacity` holds explorers
back. The functions that take `db` run inside the transactions of `rollout_scheduler` and `batches`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from rollbook.buffer import leases, sampling, write
from rollbook.buffer.schema import DROPPED, READY, UNFILTERED, UNLEASED, claims, groups, in_list
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state

NO_LIMIT = 2**31  # the value of `steps` for a run that ends when its tasks and its buffer are used up
STALE = "stale"  # the `dropped_by` of an expired group
FILTER_PAGE = 64  # how many unfiltered groups the trainer gets at a time
SMALL_BACKLOG = 256  # A reservation counts up to this many waiting groups before it knows how many are needed.

UNUSED = sa.and_(groups.c.state == READY, groups.c.use_count == 0)

_IN_FLIGHT = sa.select(
    sa.func.count(claims.c.policy_version), sa.func.count().filter(claims.c.policy_version >= sa.bindparam("oldest", 0))
)
# These count only up to a limit, so that a large backlog does not slow them.
_COUNT = "SELECT count(*) FROM (SELECT 1 FROM groups WHERE {} LIMIT {}) counted"
_IS_WAITING = f"state IN ({UNFILTERED}, {READY}) AND use_count = 0"
_COUNT_REUSABLE = sa.text(_COUNT.format(f"state = {READY} AND use_count BETWEEN 1 AND :uses", ":limit"))
_COUNT_WAITING = sa.text(_COUNT.format(_IS_WAITING, ":limit"))
WAITING_COUNT = sa.literal_column(f"({_COUNT.format(_IS_WAITING, SMALL_BACKLOG)})", sa.Integer)


@dataclass(frozen=True)
class RunLimits:
    """The settings that flow control depends on. The trainer stores its own as JSON, so the field names are fixed."""

    steps: int
    groups_per_step: int
    max_staleness: int | None = None
    max_uses: int = 1
    capacity: int | None = None  # the most groups that may wait for their first use
    where: str | None = None
    epochs: int | None = None  # 0 if there are no tasks, and None if they repeat without end
    lockstep: bool = False
    first_version: int = 0  # the first version that generates, after the warm-up steps on expert data
    examples: int = 0  # for SFT and DPO, the number of examples in `tasks.epochs` passes over the dataset

    @property
    def min_unused_per_batch(self) -> int:
        """The minimum number of unused groups per batch. With max_uses > 1, at least one slot is left for reuse."""
        if self.max_uses == 1:
            return self.groups_per_step
        return min(self.groups_per_step - 1, max(1, self.groups_per_step // self.max_uses))

    def oldest_version(self, step: int) -> int:
        """Return the oldest policy version whose groups may have their first use at `step`: the staleness rule."""
        return 0 if self.max_staleness is None else step - 1 - self.max_staleness

    def tasks_left(self, handed_out: int, task_count: int | None) -> int | None:
        """Return how many tasks have yet to be handed out, or None if no limit is known."""
        if self.epochs is None or (self.epochs and task_count is None):
            return None
        return max(0, self.epochs * (task_count or 0) - handed_out)

    def steps_for_epochs(self, task_count: int | None) -> int | None:
        """Return how many steps `tasks.epochs` can fill if no group is dropped, or None if that is unknown."""
        group_count = self.examples or (self.epochs or 0) * (task_count or 0)
        if not group_count:
            return None
        # Batches are full until the last group has come, and that one may then be used in max_uses - 1 more steps.
        return self.first_version + math.ceil(group_count * self.max_uses / self.groups_per_step) + self.max_uses - 1

    def expected_steps(self, task_count: int | None) -> int | None:
        """Return the total number of steps to show in progress reports."""
        return self.steps_for_epochs(task_count) if self.steps == NO_LIMIT else self.steps


# How much explorers may generate


def groups_needed(db: Database, limits: RunLimits, version: int, last_step: int) -> int | None:
    """Return how many unused groups are needed by the steps that `version` can still serve. None means no limit."""
    if version < limits.first_version:
        return 0
    if limits.max_staleness is None:
        return limits.capacity
    step_count = min(version + 1 + limits.max_staleness, limits.steps) - last_step
    if step_count <= 0:
        return 0
    reusable = 0
    if limits.max_uses > 1:
        [(reusable,)] = db.fetch(_COUNT_REUSABLE, uses=limits.max_uses - 1, limit=limits.groups_per_step)
    for_next_step = max(limits.min_unused_per_batch, limits.groups_per_step - reusable)
    needed = for_next_step + limits.min_unused_per_batch * (step_count - 1)
    return min(needed, limits.capacity or needed)


@dataclass(frozen=True)
class Standing:
    """What a reservation knows of the run once it has the lock."""

    last_step: int
    handed_out: int  # task numbers
    not_in_flight: int  # a lower bound on how many of those no explorer holds
    explorer_count: int
    waiting: int  # groups, counted up to `SMALL_BACKLOG`


def tasks_allowed(
    db: Database, limits: RunLimits, version: int, free_slots: int, held_versions: Sequence[int], run: Standing
) -> int:
    """Return how many more tasks an explorer may start with `version`, up to its `free_slots`.

    `held_versions` has the policy version of each task that it is running. Each explorer gets at most an equal share
    of the groups needed. A rollout that is already too stale to train counts toward neither the total nor the share.
    """
    needed = groups_needed(db, limits, version, run.last_step)
    if needed is None:
        return max(0, free_slots)
    oldest = limits.oldest_version(run.last_step + 1)
    share = math.ceil(needed / run.explorer_count)
    share_used = sum(held_version >= oldest for held_version in held_versions)
    wanted = min(free_slots, share - share_used)
    if wanted <= 0:
        return 0
    waiting = run.waiting
    if SMALL_BACKLOG == waiting < needed:
        [(waiting,)] = db.fetch(_COUNT_WAITING, limit=needed)
    # Counting the claims takes as long as all the rest, so it is skipped if even an upper bound leaves enough.
    if needed - waiting - (run.handed_out - run.not_in_flight) >= wanted:
        return wanted
    [(held, in_flight)] = db.fetch(_IN_FLIGHT, oldest=oldest)
    if run.handed_out - held != run.not_in_flight:
        run_state.put(db, run_state.NOT_IN_FLIGHT, run.handed_out - held)
    return max(0, min(wanted, int(needed - waiting - in_flight)))


def more_can_come(db: Database, limits: RunLimits) -> bool:
    """Return whether explorers can still add groups, because some tasks are in flight or not yet handed out."""
    if limits.epochs == 0:
        return False
    handed_out, task_count = run_state.get_many(db, run_state.NEXT_TASK, run_state.TASK_COUNT)
    if limits.tasks_left(handed_out or 0, task_count) != 0:
        return True
    return db.execute(sa.select(claims).limit(1)).first() is not None


# Which groups make the next batch


@dataclass(frozen=True)
class BatchResult:
    """What the buffer has for a step. At most one field is set. If none is, the run's data is used up."""

    batch: list[int] = field(default_factory=list)  # the keys of the groups to train on
    unfiltered: list[int] = field(default_factory=list)  # the keys of groups that operators must filter first
    waiting_for: str = ""  # why the trainer must wait


def choose_batch(db: Database, limits: RunLimits, selection: sampling.Selection, step: int) -> BatchResult:
    """Choose the groups for `step`, or say what has to happen first. Expired groups are dropped on the way."""
    # This read comes first. A claim becomes a group in one commit, so no group can then slip between the reads.
    more_to_come = more_can_come(db, limits)
    if unfiltered := _unfiltered_groups(db):
        return BatchResult(unfiltered=unfiltered)
    expiring = []
    if limits.max_staleness is not None:
        oldest = limits.oldest_version(step)
        if _drop_stale(db, oldest):
            more_to_come = more_can_come(db, limits)
        if reason := _reason_to_wait(db, limits, oldest, more_to_come):
            return BatchResult(waiting_for=reason)
        expiring = _expiring_groups(db, selection, oldest, limits.groups_per_step)
    return _fill_batch(db, limits, selection, step, expiring, more_to_come)


def _unfiltered_groups(db: Database) -> list[int]:
    query = sa.select(groups.c.seq).where(groups.c.state == UNFILTERED).order_by(groups.c.use_count, groups.c.last_used)
    return sorted(db.execute(query.limit(FILTER_PAGE)).scalars())


def _reason_to_wait(db: Database, limits: RunLimits, oldest: int, more_to_come: bool) -> str | None:
    """Return why the trainer must wait for rollouts in flight even if it could fill a batch, or None."""
    # In lockstep, all the groups of a sync interval must be there, or the strategy's choice would depend on timing.
    if more_to_come and limits.lockstep and limits.max_staleness:
        published = run_state.get(db, run_state.PUBLISHED)
        needed = groups_needed(db, limits, published["version"] if published else 0, run_state.last_step(db)) or 0
        if missing := needed - write.count_waiting(db, needed):
            return f"{missing} more group(s)"
    # A slow task would go stale on every attempt. So the last step that can use its rerun waits for it.
    if db.execute(sa.select(claims).where(claims.c.attempt > 0, claims.c.policy_version == oldest)).first():
        return "a slow task that went stale before"
    return None


def _expiring_groups(db: Database, selection: sampling.Selection, oldest: int, limit: int) -> list[int]:
    """Return the explorers' unused groups that would be stale after this step, with reruns first."""
    query = sa.select(groups.c.seq).where(UNUSED, UNLEASED, groups.c.policy_version == oldest, groups.c.attempt >= 0)
    query = query.order_by(groups.c.attempt.desc(), sa.literal_column(selection.order.sql))
    return list(db.execute(query.limit(limit).with_for_update(skip_locked=True)).scalars())


def _fill_batch(
    db: Database, limits: RunLimits, selection: sampling.Selection, step: int, expiring: list[int], more_to_come: bool
) -> BatchResult:
    """Fill a batch in the strategy's order: with unused groups up to their minimum, and then with any groups."""
    batch = expiring.copy()
    if more_to_come:
        never_used = replace(selection, max_uses=1)
        batch += sampling.pick(db, never_used, limits.min_unused_per_batch - len(batch), step, batch)
        if len(batch) < limits.min_unused_per_batch:
            return BatchResult(waiting_for=f"{limits.min_unused_per_batch - len(batch)} more group(s)")
    batch += sampling.pick(db, selection, limits.groups_per_step - len(batch), (step, "rest"), batch)
    if more_to_come and len(batch) < limits.groups_per_step:
        return BatchResult(waiting_for=f"{limits.groups_per_step - len(batch)} more group(s)")
    return BatchResult(batch=batch)


# Stale groups


def _drop_stale(db: Database, oldest: int) -> bool:
    """Drop the unused groups of versions before `oldest`, and queue their tasks again. Return whether any were."""
    query = sa.select(groups.c.seq, groups.c.task_number, groups.c.attempt)
    stale = db.execute(query.where(UNUSED, UNLEASED, groups.c.policy_version < oldest)).all()
    if stale:
        leases.drop(db, [row.seq for row in stale], STALE)
        next_attempts = {row.task_number: row.attempt + 1 for row in stale if row.task_number is not None}
        db.upsert(claims, [{"task_number": number, "attempt": attempt} for number, attempt in next_attempts.items()])
    return bool(stale)


def readmit_stale(db: Database, oldest: int) -> None:
    """Restore the stale groups that a raised `max_staleness` now allows, unless their tasks have been run again."""
    rerun_is_queued = sa.exists().where(
        claims.c.task_number == groups.c.task_number,
        claims.c.attempt == groups.c.attempt + 1,
        claims.c.worker.is_(None),
    )
    now_allowed = sa.and_(groups.c.state == DROPPED, groups.c.dropped_by == STALE, groups.c.policy_version >= oldest)
    task_numbers = list(db.execute(sa.select(groups.c.task_number).where(now_allowed, rerun_is_queued)).scalars())
    leases.reopen(db, now_allowed, sa.or_(rerun_is_queued, groups.c.task_number.is_(None)))
    db.execute(claims.delete().where(in_list(claims.c.task_number, "numbers")), {"numbers": task_numbers})
