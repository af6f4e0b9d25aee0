"""The trainer's transactions: lease a batch, and commit its step. `flow_control` decides what is in the batch."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace

import sqlalchemy as sa

from rollbook.buffer import effects, leases, sampling, schema, write
from rollbook.buffer.metrics import rollout_metrics
from rollbook.buffer.schema import DROPPED, EXCLUDED_BY_WHERE, PRUNED, READY, UNFILTERED, acks, groups, in_list, uses
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import code_edits, flow_control, run_state, workers
from rollbook.coordinator.flow_control import UNUSED, BatchResult, RunLimits
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS

_UNTIL_RELEASED = math.inf  # The trainer's leases never time out. They end when it leaves the run or dies.


def start_training(db: Database, trainer_id: str, limits: RunLimits, pipeline_signature: str) -> int:
    """Apply a starting trainer's settings to the groups in the buffer, and return the last committed step."""
    db.lock_exclusively()
    last_step = run_state.last_step(db)
    run_state.put(db, run_state.PLAN, {"trainer": trainer_id, "plan": asdict(limits)})
    run_state.put(db, run_state.FINISHED, None)
    if run_state.get(db, schema.OLDEST_CHECKPOINT) is None:
        run_state.put(db, schema.OLDEST_CHECKPOINT, 0)
    leases.reopen_excluded_and_corrupt(db)
    leases.reopen_consumed(db, limits.max_uses)
    flow_control.readmit_stale(db, limits.oldest_version(last_step + 1))
    has_other_operators = sa.and_(UNUSED, groups.c.screened_by != pipeline_signature, groups.c.parent_id.is_(None))
    effects.undo(db, sa.select(groups.c.id).where(has_other_operators))
    db.execute(groups.update().where(has_other_operators).values(state=UNFILTERED))
    exclude_by_where(db, limits.where, None)
    return last_step


def lease_batch(
    db: Database, trainer_id: str, limits: RunLimits, selection: sampling.Selection, step: int
) -> BatchResult:
    """Lease the groups for `step` to the trainer, or say what has to happen first."""
    db.lock_exclusively()
    if reason := run_state.get(db, run_state.HALTED):
        raise RollbookError(reason)
    if db.retrying:  # An earlier try may have leased a batch, and then lost its connection.
        workers.release_all(db, trainer_id)
    result = flow_control.choose_batch(db, limits, selection, step)
    if not result.unfiltered and not result.waiting_for:
        matches_where = schema.matches(limits.where) if limits.where else sa.true()
        result = replace(result, batch=result.batch + effects.added_groups_for(db, result.batch, matches_where))
    if result.batch:
        leases.hold(db, result.batch, trainer_id, _UNTIL_RELEASED)
    return result


def commit_step(
    db: Database,
    limits: RunLimits,
    ack: leases.Ack,
    metrics: dict[str, float],
    expert_groups: Sequence[write.GroupInsert],
    next_example: int,
) -> dict[str, float]:
    """Write a step's ack, log rows, priorities and metrics, and return all its metrics.

    The step's expert examples are stored only now, so that no other step can take them.
    """
    assert ack.step is not None
    step, trainer_id = ack.step, ack.token
    db.lock_exclusively()
    if not db.execute(sa.select(schema.workers.c.id).where(schema.workers.c.id == trainer_id)).first():
        raise RuntimeError("This trainer sent no heartbeat for so long that it was removed from the run.")
    metrics = code_edits.taking_effect(db, ack.group_pks) | metrics
    if expert_groups:
        run_state.put(db, run_state.NEXT_EXAMPLE, next_example)
        stored_pks = write.put(db, expert_groups) or []  # This is empty if an earlier try has stored them.
        kept = {pk: entry.group for pk, entry in zip(stored_pks, expert_groups, strict=False) if not entry.dropped_by}
        group_pks = list(kept)
        leases.hold(db, group_pks, trainer_id, _UNTIL_RELEASED)
        record_ids = [pk * MAX_GROUP_RECORDS + position for pk in kept for position in range(len(kept[pk].experiences))]
        ack = replace(ack, group_pks=ack.group_pks + group_pks, record_ids=ack.record_ids + record_ids)
    metrics = _rollout_metrics(db, ack.group_pks) | metrics
    effects.mark_ready(db, ack.group_pks)
    if leases.ack(db, ack) is not None:
        run_state.put_metrics(db, step, metrics)
        exclude_by_where(db, limits.where, ack.group_pks)
    return metrics


def store_filtered(db: Database, entries: Sequence[effects.Entry], where: str | None) -> list[bool]:
    """Store groups with what the operators made of them. Return for each whether `where` excludes it."""
    return [bool(exclude_by_where(db, where, group_pks)) for group_pks in effects.store(db, entries)]


def store_example_entries(
    db: Database, entries: Sequence[effects.Entry], next_example: int, where: str | None
) -> list[bool]:
    """Store SFT or DPO examples with the dataset's new position. Return for each whether `where` excludes it."""
    db.lock_exclusively()
    run_state.put(db, run_state.NEXT_EXAMPLE, next_example)
    return store_filtered(db, entries, where)


def exclude_by_where(db: Database, where: str | None, group_pks: list[int] | None) -> int:
    """Exclude the groups that do not match `buffer.where`, and return how many. With None, every group is tested."""
    if not where:
        return 0
    exclude = groups.update().where(groups.c.state == READY, ~schema.matches(where)).values(state=EXCLUDED_BY_WHERE)
    if group_pks is None:
        return db.execute(exclude).rowcount
    return db.execute(exclude.where(in_list(groups.c.seq, "pks")), {"pks": group_pks}).rowcount


def newest_group_pk(db: Database) -> int | None:
    """Return the key of the newest group. Polling it is a cheap way to notice that groups have arrived."""
    return db.execute(schema.LAST_GROUP_PK).scalar()


def groups_of_step(db: Database, step: int) -> list[int]:
    """Return the keys of the groups that a step trained on, in training order."""
    query = sa.select(uses.c.record_id).join(acks, acks.c.id == uses.c.ack).where(acks.c.step == step)
    record_ids = db.execute(query.order_by(uses.c.ack, uses.c.position)).scalars()
    return list(dict.fromkeys(record_id // MAX_GROUP_RECORDS for record_id in record_ids))


def groups_left(db: Database, limits: RunLimits) -> int:
    """Count the groups that are still to be trained on: waiting, in flight, or yet to come from `tasks.epochs`."""
    handed_out, task_count = run_state.get_many(db, run_state.NEXT_TASK, run_state.TASK_COUNT)
    tasks_left = limits.tasks_left(handed_out or 0, task_count) or 0
    examples_left = max(0, limits.examples - (run_state.get(db, run_state.NEXT_EXAMPLE) or 0))
    in_flight = db.execute(sa.select(sa.func.count()).select_from(schema.claims)).scalar_one()
    return int(tasks_left + examples_left + in_flight + write.count_waiting(db, 2**31 - 1))


def drop_counts(db: Database) -> dict[str, int]:
    """Count the groups that were dropped or excluded from training, by reason."""
    reason = sa.func.coalesce(groups.c.dropped_by, sa.literal_column("'buffer.where'"))
    kept_out = sa.or_(groups.c.state == EXCLUDED_BY_WHERE, groups.c.dropped_by.is_not(None))
    query = sa.select(reason, sa.func.count()).where(groups.c.state.in_((EXCLUDED_BY_WHERE, DROPPED, PRUNED)), kept_out)
    return dict(db.execute(query.group_by(reason)).all())


def _rollout_metrics(db: Database, group_pks: list[int]) -> dict[str, float]:
    """Return the metrics of the groups that a step uses for the first time, and of those dropped since the last."""
    unused = sa.select(groups.c.tally, groups.c.dropped_by, groups.c.source, groups.c.written).where(
        groups.c.use_count == 0
    )
    trained = db.execute(unused.where(in_list(groups.c.seq, "pks")), {"pks": group_pks}).all()
    dropped = db.execute(unused.where(groups.c.state == DROPPED, groups.c.last_used > schema.LAST_ACK_ID)).all()
    settings = run_state.get_many(db, "explorer_settings", "trainer_settings")
    has_sources = any(of_role and of_role.get("tasks.sources") for of_role in settings)
    totals: Counter[str] = Counter()
    sums_of_rollouts = []
    for row in (*trained, *dropped):
        sums = json.loads(row.tally or "{}")
        totals.update(sums)
        if row.dropped_by:
            totals[f"dropped/{row.dropped_by}"] += 1
        if not row.written:
            is_from_tasks_path = row.source == "train" and not has_sources  # Its metrics would repeat the totals.
            sums_of_rollouts.append((None if is_from_tasks_path else row.source, sums))
    # A metric that an operator reports is a mean over the groups that it was reported for. The others are counts.
    names = [name for name in totals if name.startswith(("operator/", "dropped/"))]
    counts = {name: totals[name] / totals.get(f"reports:{name}", 1) for name in names}
    return counts | rollout_metrics(sums_of_rollouts) | {"buffer/waiting": write.count_waiting(db, 10_000)}
