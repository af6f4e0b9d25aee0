"""Small named values that both sides read."""

import json
from typing import Any

import sqlalchemy as sa

from rollbook.buffer.schema import acks, measurements, run_state
from rollbook.buffer.storages.database import Database
from rollbook.utils.text import sanitize_text

CODE = "code"  # the digest of each component of the user's, by `kind/name`, as a worker last loaded it
CODE_EDITS = "code_edits"  # edits that have affected no step yet, each with the time from which groups are affected
EVALUATED = "evaluated"  # the newest version that has been evaluated
FINISHED = "finished"  # {step, trainer}, once a trainer has ended the run
HALTED = "halted"  # why the run cannot go on; the next worker to join clears it
LOAD_SECONDS = "load_seconds"  # that an explorer last took to load weights
NEXT_EXAMPLE = "next_example"  # how many written examples the trainer has taken
NEXT_TASK = "next_task"  # how many task numbers have been handed out
PLAN = "plan"  # {trainer, plan}: what the last trainer to join asked for
PUBLISHED = "published"  # {version, checksum} of the newest weights, with an address if they are broadcast
RUN_DIR = "run_dir"  # the folder that the run was last started in
TASK_COUNT = "task_count"  # rows in the task file

_SOME = sa.select(run_state).where(run_state.c.key.in_(sa.bindparam("keys", expanding=True)))
_LAST_STEP = sa.select(sa.func.max(acks.c.step))


def get(db: Database, key: str) -> Any:
    return get_many(db, key)[0]


def get_many(db: Database, *keys: str) -> list[Any]:
    found = {key: json.loads(value) for key, value in db.execute(_SOME, {"keys": keys})}
    return [found.get(key) for key in keys]


def put(db: Database, key: str, value: Any) -> None:
    db.upsert(run_state, [{"key": key, "value": json.dumps(value)}])


def last_step(db: Database) -> int:
    return db.execute(_LAST_STEP).scalar() or 0


def put_metrics(db: Database, step: int, metrics: dict[str, float]) -> None:
    db.upsert(
        measurements, [{"step": step, "name": sanitize_text(name), "value": value} for name, value in metrics.items()]
    )
