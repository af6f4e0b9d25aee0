"""Keep a run from training on groups that were made under settings which have since changed. None is deleted."""

import sqlalchemy as sa

from rollbook.buffer import effects, leases, operator_state, schema
from rollbook.buffer.schema import DROPPED, EVAL, UNLEASED, claims, groups, records, task_failures, task_rows
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state

OUTDATED = "outdated"  # the `dropped_by` of such a group

_WAITING = sa.and_(
    groups.c.state.in_((schema.UNFILTERED, schema.READY, schema.EXCLUDED_BY_WHERE)), groups.c.use_count == 0
)
_GENERATED = groups.c.task_number.is_not(None)
_READABLE = groups.c.state.in_((schema.UNFILTERED, schema.READY))


def count_usable(db: Database) -> int:
    """Return how many of the explorers' groups could still be trained on, for the first time or again."""
    return db.execute(sa.select(sa.func.count()).where(_GENERATED, _READABLE)).scalar_one()


def end_reuse(db: Database) -> int:
    """Drop the explorers' groups that `buffer.max_uses` would let train again. Return their number."""
    query = sa.select(groups.c.seq).where(_GENERATED, _READABLE, groups.c.use_count > 0)
    group_pks = list(db.execute(query.where(UNLEASED)).scalars())
    leases.drop(db, group_pks, OUTDATED)
    return len(group_pks)


def rerun_waiting(db: Database) -> int:
    """Drop the explorers' groups that wait for their first use, and queue their tasks again. Return their number."""
    is_outdated = sa.and_(_WAITING, UNLEASED, _GENERATED)
    rows = db.execute(sa.select(groups.c.seq, groups.c.task_number, groups.c.attempt).where(is_outdated)).all()
    effects.undo(db, sa.select(groups.c.id).where(is_outdated))
    leases.reopen(db, is_outdated, groups.c.state == schema.EXCLUDED_BY_WHERE)
    leases.drop(db, [row.seq for row in rows], OUTDATED)
    db.upsert(claims, [{"task_number": row.task_number, "attempt": row.attempt + 1} for row in rows])
    return len(rows)


def forget_unfinished_evaluation(db: Database) -> None:
    db.execute(schema.evaluation_claims.delete())


def forget_scheduled_weights(db: Database) -> None:
    run_state.put(db, run_state.SCHEDULED, None)


def is_training(db: Database) -> bool:
    """Return whether a trainer holds a batch."""
    query = sa.select(groups.c.seq).where(_WAITING, groups.c.lease.in_(sa.select(schema.workers.c.id)))
    return db.execute(query.limit(1)).first() is not None


def retire_generated(db: Database) -> int:
    """Drop the groups of a run that has no step, and start its tasks again. Return how many groups were waiting.

    Imported groups stay, and so do those of served episodes.
    """
    is_from_task: sa.ColumnElement[bool] = _GENERATED
    if run_state.get(db, run_state.NEXT_EXAMPLE):
        examples = sa.select(records.c.group_seq).where(records.c.task_id.in_(sa.select(task_rows.c.id)))
        is_from_task |= groups.c.seq.in_(examples) & (groups.c.state != EVAL)
    parent_ids = sa.select(groups.c.id).where(is_from_task).correlate(None)
    operator_state.forget(db, parent_ids)
    is_retired = is_from_task | groups.c.parent_id.in_(parent_ids)
    waiting_count = db.execute(sa.select(sa.func.count()).where(is_retired, _WAITING)).scalar_one()
    # With `last_used` at 0, the first step's metrics leave these groups out, and retention keeps them.
    drop = groups.update().where(is_retired, groups.c.state != schema.PRUNED)
    db.execute(drop.values(state=DROPPED, dropped_by=OUTDATED, last_used=0))
    _free_ids(db, is_retired, task_number=None, attempt=None)
    db.execute(claims.delete())
    for key in (run_state.NEXT_TASK, run_state.NOT_IN_FLIGHT, run_state.NEXT_EXAMPLE, run_state.TASK_COUNT):
        run_state.put(db, key, None)
    return waiting_count


def retire_evaluation(db: Database) -> None:
    """Make a run that has no step evaluate its base model again. The earlier records lose their policy version."""
    forget_unfinished_evaluation(db)
    is_retired = sa.and_(groups.c.state == EVAL, groups.c.id.like("%@0"))
    of_retired = records.c.group_seq.in_(sa.select(groups.c.seq).where(is_retired))
    db.execute(records.update().where(of_retired).values(policy_version=None))
    _free_ids(db, is_retired, policy_version=None)
    db.execute(task_failures.delete().where(task_failures.c.group_id.like("%@0")))
    db.execute(schema.measurements.delete().where(schema.measurements.c.name.like("eval/%")))
    run_state.put(db, run_state.EVALUATED, None)
    forget_scheduled_weights(db)


def _free_ids(db: Database, condition: sa.ColumnElement[bool], **columns: None) -> None:
    """Append `#` and a number to the ids of these groups and of their episodes, so that new ones can take those ids."""
    suffix = f"#{db.execute(schema.LAST_GROUP_PK).scalar()}"
    selected = sa.select(groups.c.seq).where(condition)
    episode_ids = records.update().where(records.c.group_seq.in_(selected))
    db.execute(episode_ids.values(episode_id=records.c.episode_id + suffix))
    failures = task_failures.update().where(task_failures.c.group_id.in_(selected.with_only_columns(groups.c.id)))
    db.execute(failures.values({name: task_failures.c[name] + suffix for name in ("episode_id", "group_id")}))
    db.execute(
        groups.update()
        .where(condition)
        .values(id=groups.c.id + suffix, parent_id=groups.c.parent_id + suffix, **columns)
    )
