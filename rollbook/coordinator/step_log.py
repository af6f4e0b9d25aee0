"""Transactions on the training log, which records the groups, advantages and metrics of every step.

The first part is what the trainer needs to check and to redo steps. The second is used only by `rollbook replay`.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from rollbook.buffer import schema, write
from rollbook.buffer.schema import EVAL, Row, acks, claims, groups, in_list, measurements, records, task_failures, uses
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.experience import MAX_GROUP_RECORDS

CHANGED = "replay/changed"  # This metric marks each replayed step whose weights differ from the original run's.
SKIPPED = "replay/skipped"  # This one marks each replayed step that was left with nothing to train on.
DTYPE_BITS = "train/dtype_bits"  # A step without this metric is from a release that defined its losses differently.


# For the trainer


def metrics_of(db: Database, step: int) -> dict[str, float]:
    query = sa.select(measurements.c.name, measurements.c.value).where(measurements.c.step == step)
    return dict(db.execute(query).all())


def metric_values(db: Database, name: str) -> list[float]:
    """Return every logged value of a metric, in step order."""
    query = sa.select(measurements.c.value).where(measurements.c.name == name, measurements.c.value.is_not(None))
    return list(db.execute(query.order_by(measurements.c.step)).scalars())


def sampled_on_policy(db: Database, group_pks: list[int], version: int) -> set[int]:
    """Return those of the groups that one of the run's explorers sampled with exactly the weights of `version`.

    An imported group's version proves nothing. Nor does a version that a replay changed or another release trained.
    """
    is_original = _has_metric(version, DTYPE_BITS) & ~_has_metric(version, CHANGED) if version else sa.true()
    query = sa.select(groups.c.seq).where(in_list(groups.c.seq, "pks"), groups.c.attempt >= 0)
    return set(db.execute(query.where(groups.c.policy_version == version, is_original), {"pks": group_pks}).scalars())


def has_group_of_several_episodes(db: Database) -> bool:
    """Return whether any training group had more than one episode before operators ran."""
    episode = sa.func.coalesce(records.c.episode_id, sa.cast(records.c.id, sa.Text))
    query = sa.select(records.c.group_seq).join(groups, groups.c.seq == records.c.group_seq)
    query = query.where(groups.c.state != EVAL).group_by(records.c.group_seq)
    return bool(db.execute(query.having(sa.func.count(episode.distinct()) > 1).limit(1)).first())


def is_skipped(db: Database, step: int) -> bool:
    """Return whether a replay left a step with nothing to train on."""
    return bool(db.execute(sa.select(_has_metric(step, SKIPPED))).scalar())


def is_pending(db: Database, step: int) -> bool:
    """Return whether a replay changed a step, and the trainer has yet to train it."""
    return bool(db.execute(sa.select(_has_metric(step, CHANGED) & ~_has_metric(step, "train/loss"))).scalar())


def last_pruned_step(db: Database, through_step: int) -> int:
    """Return the last step up to `through_step` whose batch retention has removed, or 0."""
    is_pruned = ~sa.exists().where(uses.c.ack == acks.c.id) & ~_has_metric(acks.c.step, SKIPPED)
    return db.execute(sa.select(sa.func.max(acks.c.step)).where(acks.c.step <= through_step, is_pruned)).scalar() or 0


def complete_replayed_step(db: Database, step: int, advantages: Sequence[float], metrics: dict[str, float]) -> None:
    """Log the advantages and metrics of a step that a replay changed, now that it has been trained."""
    ack_id = db.execute(sa.select(acks.c.id).where(acks.c.step == step)).scalar_one()
    update = uses.update().where(uses.c.ack == ack_id, uses.c.position == sa.bindparam("index"))
    db.execute(update, [{"index": index, "advantage": advantage} for index, advantage in enumerate(advantages)])
    run_state.put_metrics(db, step, metrics)


def _has_metric(step: int | sa.ColumnElement[int], name: str) -> sa.Exists:
    return sa.exists().where(measurements.c.step == step, measurements.c.name == name)


# For `rollbook replay`, which reads one buffer's log and writes another's


class GroupUsage(NamedTuple):
    """How the log shows one group to have been used."""

    first_step: int | None
    total_uses: int  # the number of uses in the whole log
    kept_uses: int  # the number of uses up to the summary's step
    last_ack: int  # the ack of the last of those, or 0


@dataclass(frozen=True)
class LogSummary:
    """The log up to one step."""

    step: int
    last_ack: int  # the id of that step's ack
    last_pruned_step: int  # the last step whose rows retention has removed
    usage: dict[int, GroupUsage]  # by group key


@dataclass(frozen=True)
class LoggedSteps:
    """The log's rows for a range of steps."""

    acks: list[Row]
    uses: list[tuple[int, int, float | None]]  # the ack id, record id and advantage of each use, in logged order
    metrics: list[Row]


def summarize_log(db: Database, through_step: int) -> LogSummary:
    step = min(through_step, run_state.last_step(db))
    last_ack = db.execute(sa.select(sa.func.max(acks.c.id)).where(acks.c.step <= step)).scalar() or 0
    group_pk = sa.literal_column(f"record_id / {MAX_GROUP_RECORDS}", sa.BigInteger)
    kept_ack = sa.case((acks.c.id <= last_ack, acks.c.id))
    query = sa.select(
        group_pk,
        sa.func.min(acks.c.step),
        sa.func.count(acks.c.id.distinct()),
        sa.func.count(kept_ack.distinct()),
        sa.func.coalesce(sa.func.max(kept_ack), 0),
    )
    rows = db.execute(query.join_from(uses, acks, acks.c.id == uses.c.ack).group_by(group_pk))
    return LogSummary(step, last_ack, last_pruned_step(db, step), {row[0]: GroupUsage(*row[1:]) for row in rows})


def put_groups(db: Database, copies: Sequence[tuple[Row, write.GroupInsert | None]]) -> dict[str, int]:
    """Store groups with the given rows of `groups`, and return their keys by id. A pruned group has only its row."""
    for is_pruned, consecutive in itertools.groupby(copies, key=lambda copy: copy[1] is None):
        if is_pruned:
            db.insert_groups([row for row, _ in consecutive])
        else:
            write.put(db, [entry for _, entry in consecutive if entry])
    for row, _ in copies:
        db.execute(groups.update().where(groups.c.id == row["id"]).values(row))
    query = sa.select(groups.c.id, groups.c.seq).where(groups.c.id.in_([row["id"] for row, _ in copies]))
    return dict(db.execute(query).all())


def read_steps(db: Database, first: int, last: int) -> LoggedSteps:
    in_range = acks.c.step.between(first, last)
    use_rows = sa.select(uses.c.ack, uses.c.record_id, uses.c.advantage).join(acks, acks.c.id == uses.c.ack)
    return LoggedSteps(
        _rows(db, sa.select(acks).where(in_range)),
        [tuple(row) for row in db.execute(use_rows.where(in_range).order_by(uses.c.ack, uses.c.position))],
        _rows(db, sa.select(measurements).where(measurements.c.step.between(first, last))),
    )


def put_steps(db: Database, steps: LoggedSteps) -> None:
    db.upsert(acks, steps.acks)
    if db.dialect == "postgresql":  # Inserting explicit ids does not advance the sequence.
        db.execute(sa.text("SELECT setval(pg_get_serial_sequence('acks', 'id'), max(id)) FROM acks"))
    rows = []
    for ack_id, ack_uses in itertools.groupby(steps.uses, key=lambda use: use[0]):
        for position, (_, record_id, advantage) in enumerate(ack_uses):
            rows.append((ack_id, position, record_id, advantage))
    db.insert_rows(uses, rows)
    db.upsert(measurements, steps.metrics)


def read_failures(db: Database, after_episode_id: str) -> list[Row]:
    """Return the next page of failed episodes, ordered by id."""
    episode_id = task_failures.c.episode_id
    return _rows(db, sa.select(task_failures).where(episode_id > after_episode_id).order_by(episode_id).limit(1000))


def put_failures(db: Database, rows: Sequence[Row]) -> None:
    db.upsert(task_failures, rows)


def read_state(db: Database) -> dict[str, Any]:
    return {key: json.loads(value) for key, value in db.execute(sa.select(schema.run_state))}


def put_state(db: Database, values: Mapping[str, object], reruns: Mapping[int, int]) -> None:
    """Store the run's state, and queue tasks to be run again. `reruns` maps each task number to its attempt."""
    for key, value in values.items():
        run_state.put(db, key, value)
    db.upsert(claims, [{"task_number": number, "attempt": attempt} for number, attempt in reruns.items()])


def _rows(db: Database, query: sa.Executable) -> list[Row]:
    return [dict(row) for row in db.execute(query).mappings()]
