"""The transactions of evaluation: the trainer schedules a version, and explorers share out its held-out tasks.

Versions are evaluated in order. A row of `evaluation_claims` is done when it has a result and no worker. Until then,
it belongs to its worker, and is free for any explorer to claim if that worker has left the run.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from rollbook.buffer import liveness, media_store, schema, write
from rollbook.buffer.schema import evaluation_claims, groups, in_list
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import rollout_scheduler, run_state, task_history, workers
from rollbook.coordinator.rollout_scheduler import EpisodeFailure

_claims = evaluation_claims.c
_IS_DONE = sa.and_(_claims.result.is_not(None), _claims.worker.is_(None))
_IS_FREE = sa.and_(~_IS_DONE, ~sa.exists().where(schema.workers.c.id == _claims.worker))


@dataclass(frozen=True)
class Schedule:
    evaluated: int | None  # the newest version whose evaluation has ended
    checksums: Mapping[int, str]  # of the saved weights of the later versions that wait to be evaluated
    last_due: int | None  # the newest version that has been evaluated, scheduled or skipped


@dataclass(frozen=True)
class Progress:
    """How far an evaluation has got, in claims. A claim is one task, or the first few tasks of a set."""

    version: int
    total: int
    with_result: int
    done: int


def schedule(db: Database) -> Schedule:
    evaluated, stored = run_state.get_many(db, run_state.EVALUATED, run_state.SCHEDULED)
    oldest = 0 if evaluated is None else evaluated + 1
    due = {int(version): checksum for version, checksum in (stored or {}).items() if int(version) >= oldest}
    checksums = {version: checksum for version, checksum in due.items() if checksum}
    return Schedule(evaluated, checksums, max(due, default=evaluated))


def add_to_schedule(db: Database, version: int, checksum: str | None) -> None:
    """Record that the weights of `version` are saved for its evaluation. Without a checksum, the version is skipped."""
    db.lock_exclusively()
    run_state.put(db, run_state.SCHEDULED, {**schedule(db).checksums, version: checksum})


def progress(db: Database, version: int | None = None) -> Progress | None:
    """Return the progress of a version's evaluation, by default the oldest, or None if it is not under way."""
    counts = sa.func.count(), sa.func.count(_claims.result), sa.func.count().filter(_IS_DONE)
    query = sa.select(_claims.policy_version, *counts).group_by(_claims.policy_version).order_by(_claims.policy_version)
    row = db.execute(query if version is None else query.where(_claims.policy_version == version)).first()
    return Progress(*row) if row else None


def begin(db: Database, version: int, task_ids: Sequence[str], tasks: Sequence[task_history.TaskRow]) -> None:
    """Make a claim for each of `task_ids`, unless another explorer has done so, and store the held-out `tasks`."""
    db.lock_exclusively()
    if _has_ended(db, version):
        return
    of_version = _claims.policy_version == version
    if set(db.execute(sa.select(_claims.task_id).where(of_version)).scalars()) != set(task_ids):
        db.execute(evaluation_claims.delete().where(of_version))
        _discard_groups(db, version)
        db.insert_rows(evaluation_claims, [(version, task_id, None, None) for task_id in task_ids])
        task_history.put_tasks(db, tasks)


def claim(db: Database, explorer_id: str, version: int, total: int, running: int, max_running: int) -> list[str]:
    """Claim more tasks for an explorer that is `running` some, and return all of its claims that have no result.

    It gets to run at most `max_running` at a time, and at most an equal share of the `total`.
    """
    if liveness.finds_dead_worker(db):
        db.lock_exclusively()
        workers.remove_dead(db)
    explorers = list(db.execute(sa.select(schema.workers.c.id).where(schema.workers.c.role == "explorer")).scalars())
    of_version = sa.select(_claims.task_id).where(_claims.policy_version == version).order_by(_claims.task_id)
    held = list(db.execute(of_version.where(_claims.worker == explorer_id, _claims.result.is_(None))).scalars())
    count = min(max_running, math.ceil(total / len(explorers))) - running if explorer_id in explorers else 0
    free = of_version.where(_IS_FREE).limit(count)
    if count <= 0 or not db.execute(free).first():  # Every explorer asks once a second, mostly in vain.
        return held
    db.lock_exclusively()
    claimed = list(db.execute(free).scalars())
    listed = evaluation_claims.update().where(_claims.policy_version == version, in_list(_claims.task_id, "ids"))
    db.execute(listed.values(worker=explorer_id, result=None), {"ids": claimed})
    return held + claimed


def report_failure(db: Database, explorer_id: str, version: int, task_id: str, result: str) -> None:
    """Show the other explorers the result of a claim that failed, while its records are held back."""
    db.lock_exclusively()
    db.execute(_update_unless_done(version, task_id).values(worker=explorer_id, result=result))


def store_result(
    db: Database,
    version: int,
    task_id: str,
    result: str,
    inserts: Sequence[write.GroupInsert],
    failures: Sequence[EpisodeFailure],
) -> None:
    """Store a claim's result with its groups and failures, unless another explorer has done so first."""
    db.lock_exclusively()
    if db.execute(_update_unless_done(version, task_id).values(worker=None, result=result)).rowcount:
        write.put(db, inserts)
        rollout_scheduler.put_failures(db, failures)


def results(db: Database, version: int, task_id: str | None = None) -> dict[str, str]:
    """Return the results so far of all claims, or of one."""
    query = sa.select(_claims.task_id, _claims.result).where(
        _claims.policy_version == version, _claims.result.is_not(None)
    )
    return dict(db.execute(query if task_id is None else query.where(_claims.task_id == task_id)).all())


def end(db: Database, version: int, metrics: Mapping[str, float]) -> bool:
    """Store an evaluation's metrics, and mark its version as evaluated. Return False if it had ended already."""
    db.lock_exclusively()
    if _has_ended(db, version):
        return False
    run_state.put_metrics(db, version, metrics)
    run_state.put(db, run_state.EVALUATED, version)
    db.execute(evaluation_claims.delete().where(_claims.policy_version <= version))
    return True


def withdraw(db: Database, explorer_id: str, version: int) -> Literal["ended", "left to others", "given up"]:
    """Free the claims of an explorer that cannot load a version, and return what has become of its evaluation.

    Once every live explorer has withdrawn, the evaluation ends without metrics or records.
    """
    db.lock_exclusively()
    if _has_ended(db, version):
        return "ended"
    held = evaluation_claims.update().where(_claims.policy_version == version, _claims.worker == explorer_id)
    db.execute(held.values(worker=None, result=None))
    withdrawn = {explorer_id, *(run_state.get(db, run_state.WITHDRAWN) or {}).get(str(version), ())}
    run_state.put(db, run_state.WITHDRAWN, {version: sorted(withdrawn)})
    if any(row.role == "explorer" and row.id not in withdrawn for row in workers.remove_dead(db)):
        return "left to others"
    end(db, version, {})
    _discard_groups(db, version)
    return "given up"


def _discard_groups(db: Database, version: int) -> None:
    """Prune what an unfinished evaluation has stored, and free the ids of its groups."""
    of_version = sa.and_(groups.c.state == schema.EVAL, groups.c.policy_version == version)
    new_id = groups.c.id + "~" + sa.cast(groups.c.seq, sa.Text)
    discard = groups.update().where(of_version).values(state=schema.PRUNED, id=new_id)
    if group_pks := list(db.execute(discard.returning(groups.c.seq)).scalars()):
        for table in (schema.records, schema.payloads):
            db.execute(table.delete().where(in_list(table.c.group_seq)), {"seqs": group_pks})
        media_store.prune(db, group_pks)


def _has_ended(db: Database, version: int) -> bool:
    evaluated = run_state.get(db, run_state.EVALUATED)
    return evaluated is not None and evaluated >= version


def _update_unless_done(version: int, task_id: str) -> sa.Update:
    return evaluation_claims.update().where(_claims.policy_version == version, _claims.task_id == task_id, ~_IS_DONE)
