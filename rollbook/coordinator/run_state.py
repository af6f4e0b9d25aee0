"""A run's shared state: small JSON values, stored in the buffer by key, that the trainer and the explorers read."""

import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from rollbook.buffer.schema import acks, groups, in_list, measurements, run_state
from rollbook.buffer.storages.database import Database
from rollbook.utils.text import sanitize_text

CODE = "code"  # the digest of each user component, by `kind/name`, as a worker last loaded it
CODE_EDITS = "code_edits"  # edits that have affected no step yet, each with the time from which groups are affected
EVALUATED = "evaluated"  # the newest policy version that has been evaluated
FINISHED = "finished"  # {step, trainer}, once a trainer has ended the run
HALTED = "halted"  # why the run cannot go on, until the next worker joins
LOAD_SECONDS = "load_seconds"  # the duration of an explorer's latest weight load
NOT_IN_FLIGHT = "not_in_flight"  # at least this many of the task numbers handed out are claimed by no explorer
NEXT_EXAMPLE = "next_example"  # how many offline examples (SFT, DPO or expert data) the trainer has taken
NEXT_TASK = "next_task"  # how many task numbers have been handed out
PLAN = "plan"  # {trainer, plan}: the id and the `RunLimits` of the last trainer to join
PUBLISHED = "published"  # the `Announcement` of the newest weights
RUN_DIR = "run_dir"  # the folder that the run was last started in
SCHEDULED = "scheduled_evaluations"  # the checksum of each version that is saved for evaluation, or null if skipped
TASK_COUNT = "task_count"  # the number of training tasks
WITHDRAWN = "withdrawn_from_evaluation"  # {version: the ids of the explorers that cannot load its saved weights}

_SELECT_KEYS = sa.select(run_state).where(in_list(run_state.c.key, "keys"))
_PUT = sa.text("INSERT INTO run_state VALUES (:key, :value) ON CONFLICT (key) DO UPDATE SET value = excluded.value")
_LAST_STEP = sa.select(sa.func.max(acks.c.step))


def get(db: Database, key: str) -> Any:
    """Return the value of a key, or None if it is not set."""
    return get_many(db, key)[0]


def get_many(db: Database, *keys: str) -> list[Any]:
    values = {key: json.loads(value) for key, value in db.fetch(_SELECT_KEYS, keys=list(keys))}
    return [values.get(key) for key in keys]


def put(db: Database, key: str, value: object) -> None:
    db.execute_many(_PUT, [{"key": key, "value": json.dumps(value)}])


def last_step(db: Database) -> int:
    """Return the last committed training step, or 0 if there is none."""
    return db.fetch(_LAST_STEP)[0][0] or 0


def has_groups(db: Database) -> bool:
    return db.execute(sa.select(groups.c.seq).limit(1)).first() is not None


def put_metrics(db: Database, step: int, metrics: Mapping[str, float]) -> None:
    rows = [{"step": step, "name": sanitize_text(name), "value": value} for name, value in metrics.items()]
    db.upsert(measurements, rows)
