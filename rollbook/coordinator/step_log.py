"""Transactions on a run's log: copy it to another buffer, fill in the steps that a replay trains, and read it back."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from rollbook.buffer import write
from rollbook.buffer.schema import (
    EVAL,
    acks,
    claims,
    groups,
    in_list,
    measurements,
    records,
    run_state,
    task_failures,
    uses,
)
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state as state
from rollbook.experience import MAX_GROUP_RECORDS

CHANGED = "replay/changed"  # a metric of each step whose weights are not the original run's
SKIPPED = "replay/skipped"  # and of each that was left with nothing to train on
DTYPE_BITS = "train/dtype_bits"  # a step without it was trained by a release whose losses were defined differently

Row = dict[str, Any]


class Usage(NamedTuple):
    """A group's rows in the log."""

    first_step: int | None
    logged: int  # uses
    kept: int  # of which these are within the outline
    last_ack: int


@dataclass(frozen=True)
class LogSummary:
    """The log as far as one step."""

    step: int
    clock: int  # that step's ack
    pruned: int  # the last step whose rows retention has removed
    usage: dict[int, Usage]  # by seq


@dataclass(frozen=True)
class Steps:
    acks: list[Row]
    uses: list[tuple[int, int, float | None]]  # ack, record and advantage, in logged order
    metrics: list[Row]


def summarize_log(db: Database, through: int) -> LogSummary:
    step = min(through, state.last_step(db))
    clock = db.execute(sa.select(sa.func.max(acks.c.id)).where(acks.c.step <= step)).scalar() or 0
    emptied = ~sa.exists().where(uses.c.ack == acks.c.id), ~_measured(acks.c.step, SKIPPED)
    pruned = db.execute(sa.select(sa.func.max(acks.c.step)).where(acks.c.id <= clock, *emptied)).scalar() or 0
    seq = sa.literal_column(f"record_id / {MAX_GROUP_RECORDS}", sa.BigInteger)
    inside = sa.case((acks.c.id <= clock, acks.c.id))
    counts = sa.func.count(acks.c.id.distinct()), sa.func.count(inside.distinct())
    query = sa.select(seq, sa.func.min(acks.c.step), *counts, sa.func.coalesce(sa.func.max(inside), 0))
    rows = db.execute(query.join_from(uses, acks, acks.c.id == uses.c.ack).group_by(seq))
    return LogSummary(step, clock, pruned, {row[0]: Usage(*row[1:]) for row in rows})


def put_groups(db: Database, copies: Sequence[tuple[Row, write.GroupInsert | None]]) -> dict[str, int]:
    """Store groups with the given rows, and return their seqs by id. One that was pruned has a row only."""
    for pruned, run in itertools.groupby(copies, key=lambda copy: copy[1] is None):
        if pruned:
            db.insert_groups([row for row, _ in run])
        else:
            write.put(db, [entry for _, entry in run if entry])
    for row, _ in copies:
        db.execute(groups.update().where(groups.c.id == row["id"]).values(row))
    named = sa.select(groups.c.id, groups.c.seq).where(groups.c.id.in_([row["id"] for row, _ in copies]))
    return dict(db.execute(named).all())


def read_steps(db: Database, first: int, last: int) -> Steps:
    own = acks.c.step.between(first, last)
    used = sa.select(uses.c.ack, uses.c.record_id, uses.c.advantage).join(acks, acks.c.id == uses.c.ack).where(own)
    return Steps(
        _rows(db, sa.select(acks).where(own)),
        [tuple(row) for row in db.execute(used.order_by(uses.c.ack, uses.c.position))],
        _rows(db, sa.select(measurements).where(measurements.c.step.between(first, last))),
    )


def put_steps(db: Database, steps: Steps) -> None:
    db.upsert(acks, steps.acks)
    if db.dialect == "postgresql":
        db.execute(sa.text("SELECT setval(pg_get_serial_sequence('acks', 'id'), max(id)) FROM acks"))
    by_ack = itertools.groupby(steps.uses, key=lambda use: use[0])
    db.insert_rows(uses, [(ack, at, *use[1:]) for ack, own in by_ack for at, use in enumerate(own)])
    db.upsert(measurements, steps.metrics)


def read_failures(db: Database, after: str) -> list[Row]:
    key = task_failures.c.episode_id
    return _rows(db, sa.select(task_failures).where(key > after).order_by(key).limit(1000))


def put_failures(db: Database, rows: Sequence[Row]) -> None:
    db.upsert(task_failures, rows)


def read_state(db: Database) -> dict[str, Any]:
    return {key: json.loads(value) for key, value in db.execute(sa.select(run_state))}


def put_state(db: Database, values: Mapping[str, Any], unfinished: Mapping[int, int]) -> None:
    """`unfinished` maps the numbers of the tasks that are to be run again to their attempts."""
    for key, value in values.items():
        state.put(db, key, value)
    db.upsert(claims, [{"task_number": number, "attempt": attempt} for number, attempt in unfinished.items()])


def is_skipped(db: Database, step: int) -> bool:
    return bool(db.execute(sa.select(_measured(step, SKIPPED))).scalar())


def is_pending(db: Database, step: int) -> bool:
    return bool(db.execute(sa.select(_measured(step, CHANGED) & ~_measured(step, "train/loss"))).scalar())


def complete(db: Database, step: int, advantages: Sequence[float], metrics: dict[str, float]) -> None:
    ack = db.execute(sa.select(acks.c.id).where(acks.c.step == step)).scalar_one()
    one = uses.update().where(uses.c.ack == ack, uses.c.position == sa.bindparam("at"))
    db.execute(one, [{"at": position, "advantage": advantage} for position, advantage in enumerate(advantages)])
    state.put_metrics(db, step, metrics)


def metrics_of(db: Database, step: int) -> dict[str, float]:
    return dict(
        db.execute(sa.select(measurements.c.name, measurements.c.value).where(measurements.c.step == step)).all()
    )


def metric_values(db: Database, name: str) -> list[float]:
    """In the order of the steps."""
    query = sa.select(measurements.c.value).where(measurements.c.name == name, measurements.c.value.is_not(None))
    return list(db.execute(query.order_by(measurements.c.step)).scalars())


def sampled_on_policy(db: Database, seqs: list[int], version: int) -> set[int]:
    """Those of the groups that one of the run's explorers sampled with exactly the weights of this version.

    An imported group's version proves nothing. Nor does one whose step a replay has changed or another release trained.
    """
    is_original = _measured(version, DTYPE_BITS) & ~_measured(version, CHANGED) if version else sa.true()
    sampled = in_list(groups.c.seq), groups.c.task_number.is_not(None), groups.c.policy_version == version
    return set(db.execute(sa.select(groups.c.seq).where(*sampled, is_original), {"seqs": seqs}).scalars())


def has_group_of_several_episodes(db: Database) -> bool:
    """Among the training groups as they were stored, before any operator."""
    episode = sa.func.coalesce(records.c.episode_id, sa.cast(records.c.id, sa.Text))
    query = sa.select(records.c.group_seq).join(groups, groups.c.seq == records.c.group_seq)
    query = query.where(groups.c.state != EVAL).group_by(records.c.group_seq)
    return bool(db.execute(query.having(sa.func.count(episode.distinct()) > 1).limit(1)).first())


def _measured(step: Any, name: str) -> sa.Exists:
    return sa.exists().where(measurements.c.step == step, measurements.c.name == name)


def _rows(db: Database, query: sa.Executable) -> list[Row]:
    return [dict(row) for row in db.execute(query).mappings()]
