"""The trainer's transactions: take a batch, commit its step, and read the log back."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from rollbook.buffer import leases, sampling, write
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.metrics import metric_means
from rollbook.buffer.schema import (
    DROPPED,
    EXCLUDED_BY_WHERE,
    LAST_ACK_ID,
    LAST_GROUP_PK,
    OLDEST_CHECKPOINT,
    PRUNED,
    READY,
    UNFILTERED,
    UNLEASED,
    acks,
    claims,
    groups,
    in_list,
    matches,
    uses,
    workers,
)
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import code_edits, run_state
from rollbook.coordinator import workers as roster
from rollbook.coordinator.flow_control import RunLimits
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS, Group

STALE = "stale"
SCREENING_PAGE = 64

_UNUSED = (groups.c.state == READY, groups.c.use_count == 0)


@dataclass(frozen=True)
class BatchResult:
    """What the buffer has for a step. With nothing set, no more can come."""

    batch: list[int] = field(default_factory=list)  # leased to the trainer
    unscreened: list[int] = field(default_factory=list)  # to be given verdicts first
    waiting_for: str = ""


def start_training(db: Database, trainer_id: str, plan: RunLimits, signature: str) -> int:
    """Bring the waiting groups in line with this trainer's settings, and return the last committed step."""
    db.serialize()
    done = run_state.last_step(db)
    run_state.put(db, run_state.PLAN, {"trainer": trainer_id, "plan": asdict(plan)})
    run_state.put(db, run_state.FINISHED, None)
    if run_state.get(db, OLDEST_CHECKPOINT) is None:
        run_state.put(db, OLDEST_CHECKPOINT, 0)
    leases.reopen_set_aside(db)
    leases.reopen_spent(db, plan.max_uses)
    _readmit_stale(db, plan.oldest_version(done + 1))
    db.execute(groups.update().where(*_UNUSED, groups.c.screened_by != signature).values(state=UNFILTERED))
    exclude_by_where(db, plan.where, None)
    return done


def newest_group_pk(db: Database) -> int | None:
    """A cheap sign that groups have arrived."""
    return db.execute(LAST_GROUP_PK).scalar()


def lease_batch(
    db: Database, trainer_id: str, plan: RunLimits, selection: sampling.Selection, step: int
) -> BatchResult:
    db.serialize()
    if halted := run_state.get(db, run_state.HALTED):
        raise RollbookError(halted)
    if db.retrying:
        roster.release_all(db, trainer_id)
    more = more_can_come(db, plan)  # first: a claim becomes a group in one commit, so none slips between the reads
    unscreened = (
        sa.select(groups.c.seq).where(groups.c.state == UNFILTERED).order_by(groups.c.use_count, groups.c.last_used)
    )
    if seqs := list(db.execute(unscreened.limit(SCREENING_PAGE)).scalars()):
        return BatchResult(unscreened=sorted(seqs))

    batch: list[int] = []
    size = plan.groups_per_step
    if plan.max_staleness is not None:
        oldest = plan.oldest_version(step)
        if _drop_stale(db, oldest):
            more = more_can_come(db, plan)
        if more and plan.lockstep and plan.max_staleness:  # else what a strategy picks would depend on timing
            needed = groups_needed(db, plan, (run_state.get(db, run_state.PUBLISHED) or {}).get("version", 0)) or 0
            if missing := needed - write.count_waiting(db, needed):
                return BatchResult(waiting_for=f"{missing} more group(s)")
        # A task that went stale once would do so for ever if it is merely slow. Its last chance is waited for.
        if db.execute(sa.select(claims).where(claims.c.attempt > 0, claims.c.policy_version == oldest)).first():
            return BatchResult(waiting_for="a slow task that went stale before")
        due = sa.select(groups.c.seq).where(
            *_UNUSED, UNLEASED, groups.c.policy_version == oldest, groups.c.attempt >= 0
        )
        order: tuple[Any, ...] = (groups.c.attempt.desc(), sa.literal_column(selection.order.sql))
        batch += db.execute(due.order_by(*order).limit(size).with_for_update(skip_locked=True)).scalars()
    if more:
        batch += sampling.pick(db, selection.first_use(), plan.new_per_step - len(batch), step, batch)
        if len(batch) < plan.new_per_step:
            return BatchResult(waiting_for=f"{plan.new_per_step - len(batch)} more group(s)")
    batch += sampling.pick(db, selection, size - len(batch), (step, "rest"), batch)
    if more and len(batch) < size:
        return BatchResult(waiting_for=f"{size - len(batch)} more group(s)")
    leases.hold(db, batch, trainer_id, math.inf)  # it ends with its holder, not with time
    return BatchResult(batch=batch)


def store_filter_result(db: Database, seq: int, generated: Group, verdict: FilterResult, where: str | None) -> None:
    write.put_filter_result(db, seq, generated.experiences, verdict)
    exclude_by_where(db, where, [seq])


def store_examples(db: Database, entries: Sequence[write.GroupInsert], cursor: int, where: str | None) -> int:
    """Return how many are outside `where`."""
    db.serialize()
    run_state.put(db, run_state.NEXT_EXAMPLE, cursor)
    return exclude_by_where(db, where, write.put(db, entries))


def commit_step(
    db: Database,
    plan: RunLimits,
    use: leases.Ack,
    metrics: dict[str, float],
    expert: Sequence[write.GroupInsert],
    cursor: int,
) -> dict[str, float]:
    """Write a step's ack, log rows, priorities and metrics, and return all its metrics.

    The step's `expert` examples are stored only now, so that no other step can take them.
    """
    assert use.step is not None
    step = use.step
    db.serialize()
    if not db.execute(sa.select(workers.c.id).where(workers.c.id == use.token)).first():
        raise RuntimeError("This trainer was silent for so long that the run gave it up for dead.")
    metrics = code_edits.taking_effect(db, use.seqs) | metrics
    if expert:
        run_state.put(db, run_state.NEXT_EXAMPLE, cursor)
        stored = zip(write.put(db, expert) or (), expert, strict=False)  # none, if an earlier try has got through
        seqs = [seq for seq, entry in stored if not entry.dropped_by]
        leases.hold(db, seqs, use.token, math.inf)
        use = replace(use, seqs=use.seqs + seqs, record_ids=use.record_ids + [seq * MAX_GROUP_RECORDS for seq in seqs])
    metrics = _rollout_metrics(db, use.seqs) | metrics
    if leases.ack(db, use) is not None:
        run_state.put_metrics(db, step, metrics)
        exclude_by_where(db, plan.where, use.seqs)
    return metrics


def groups_of_step(db: Database, step: int) -> list[int]:
    """The groups that a step trained on, in its order."""
    query = sa.select(uses.c.record_id).join(acks, acks.c.id == uses.c.ack).where(acks.c.step == step)
    record_ids = db.execute(query.order_by(uses.c.ack, uses.c.position)).scalars()
    return list(dict.fromkeys(record_id // MAX_GROUP_RECORDS for record_id in record_ids))


def exclude_by_where(db: Database, where: str | None, seqs: list[int] | None) -> int:
    """Set aside those of `seqs` (None: of all groups) that are outside `where`, and count them."""
    if not where:
        return 0
    outside = groups.update().where(groups.c.state == READY, sa.not_(matches(where))).values(state=EXCLUDED_BY_WHERE)
    if seqs is None:
        return db.execute(outside).rowcount
    return db.execute(outside.where(in_list(groups.c.seq)), {"seqs": seqs}).rowcount


def groups_needed(db: Database, plan: RunLimits, version: int) -> int | None:
    """How many groups should wait for their first use while explorers have this version. None: any number."""
    replays = (groups.c.state == READY, groups.c.use_count.between(1, plan.max_uses - 1))
    return plan.demand(version, run_state.last_step(db), write.count_groups(db, plan.groups_per_step, *replays))


def more_can_come(db: Database, plan: RunLimits) -> bool:
    if plan.epochs == 0:
        return False
    handed_out, task_count = run_state.get_many(db, run_state.NEXT_TASK, run_state.TASK_COUNT)
    return plan.tasks_left(handed_out or 0, task_count) != 0 or bool(db.execute(sa.select(claims).limit(1)).first())


def groups_left(db: Database, plan: RunLimits) -> int:
    """How many groups are still to train: those that wait, and those that `tasks.epochs` has yet to give."""
    handed_out, task_count, taken = run_state.get_many(
        db, run_state.NEXT_TASK, run_state.TASK_COUNT, run_state.NEXT_EXAMPLE
    )
    to_come = (plan.tasks_left(handed_out or 0, task_count) or 0) + max(0, plan.examples - (taken or 0))
    in_flight = db.execute(sa.select(sa.func.count()).select_from(claims)).scalar_one()
    return int(to_come + in_flight + write.count_waiting(db, 2**31 - 1))


def drop_counts(db: Database) -> dict[str, int]:
    """How many groups were kept from training, by reason."""
    reason = sa.func.coalesce(groups.c.dropped_by, sa.literal_column("'buffer.where'"))
    kept_out = sa.or_(groups.c.state == EXCLUDED_BY_WHERE, groups.c.dropped_by.is_not(None))
    query = sa.select(reason, sa.func.count()).where(groups.c.state.in_((EXCLUDED_BY_WHERE, DROPPED, PRUNED)), kept_out)
    return dict(db.execute(query.group_by(reason)).all())


def _drop_stale(db: Database, oldest: int) -> bool:
    """Drop groups that are too old for their first use, and queue their tasks to be run again."""
    query = sa.select(groups.c.seq, groups.c.task_number, groups.c.attempt)
    stale = db.execute(query.where(*_UNUSED, UNLEASED, groups.c.policy_version < oldest)).all()
    if stale:
        leases.drop(db, [row.seq for row in stale], STALE)
        again = {row.task_number: row.attempt + 1 for row in stale if row.task_number is not None}
        db.upsert(claims, [{"task_number": number, "attempt": attempt} for number, attempt in again.items()])
    return bool(stale)


def _readmit_stale(db: Database, oldest: int) -> None:
    """Undo drops that a looser bound would not have made, unless their tasks have been taken up again."""
    same_task = (claims.c.task_number == groups.c.task_number, claims.c.attempt == groups.c.attempt + 1)
    not_taken = sa.exists().where(*same_task, claims.c.worker.is_(None))
    in_time = (groups.c.state == DROPPED, groups.c.dropped_by == STALE, groups.c.policy_version >= oldest)
    numbers = list(db.execute(sa.select(groups.c.task_number).where(*in_time, not_taken)).scalars())
    leases.reopen(db, *in_time, sa.or_(not_taken, groups.c.task_number.is_(None)))
    db.execute(claims.delete().where(in_list(claims.c.task_number)), {"seqs": numbers})


def _rollout_metrics(db: Database, seqs: list[int]) -> dict[str, float]:
    """Over the groups that this step uses for the first time, and those dropped since the step before."""
    columns = sa.select(groups.c.tally, groups.c.dropped_by).where(groups.c.use_count == 0)
    rows = [
        *db.execute(columns.where(in_list(groups.c.seq)), {"seqs": seqs}),
        *db.execute(columns.where(groups.c.state == DROPPED, groups.c.last_used > LAST_ACK_ID)),
    ]
    total: Counter[str] = Counter()
    for tally, dropped_by in rows:
        total.update(json.loads(tally or "{}"))
        if dropped_by:
            total[f"dropped/{dropped_by}"] += 1
    counts = {name: float(value) for name, value in total.items() if name.startswith(("operator/", "dropped/"))}
    return counts | metric_means(total, "rollout") | {"buffer/waiting": write.count_waiting(db, 10_000)}
