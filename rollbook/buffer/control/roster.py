"""Transactions on the list of workers: joining, heartbeats, and voiding what the dead held."""

import json
import os
import socket
from dataclasses import asdict, dataclass
from typing import Any

import psutil
import sqlalchemy as sa

from rollbook.buffer.control import state
from rollbook.buffer.expressions import NO_LEASE, NOW
from rollbook.buffer.schema import NEW, OPEN, claims, groups, workers
from rollbook.buffer.storages.database import Database
from rollbook.errors import ConfigError, RollbookError
from rollbook.passwords import hide_passwords_in

SILENCE = 60.0  # seconds without a heartbeat after which a worker counts as dead
MODEL_WEIGHTS, TEACHER_WEIGHTS = "model.weights", "teacher.weights"  # among the pinned settings: their fingerprints


@dataclass(frozen=True)
class Identity:
    id: str
    role: str
    host: str
    pid: int
    process_start: float


def this_host() -> str:
    """A name shared by exactly those processes that can see each other's ids."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}".strip()


def process_start(pid: int) -> float | None:
    """Seconds from boot to a process's start, which tell it from a later one with its id. None if it has ended."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.NoSuchProcess:
        return None


def is_running(worker: sa.Row[Any]) -> bool:
    """For a worker of this host."""
    start = process_start(worker.pid)
    return start is not None and abs(start - worker.process_start) <= 1.5


def join(db: Database, worker: Identity, settings: dict[str, dict[str, Any]]) -> None:
    """`settings` has the pinned ones by role: the worker's own, and the other side's if its config speaks for both."""
    db.serialize()
    others = [row for row in reap(db) if row.id != worker.id]
    for other in others:
        if worker.role == other.role == "trainer":
            raise RollbookError(
                f"This run already has a trainer: process {other.pid} on {other.host.split()[0]}. Stop it first. "
                f"If its machine is gone, try again in {SILENCE:.0f} s."
            )
    has_work = {"explorer": db.execute(sa.select(groups.c.seq).limit(1)).first(), "trainer": state.last_step(db)}
    now = {key: value for own in settings.values() for key, value in own.items()}
    for role, work in has_work.items():
        if work or any(other.role == role for other in others):
            _compare(state.get(db, f"{role}_settings") or {}, now)
    before = state.get(db, f"{worker.role}_settings") or {}
    # Weights that cannot be read just now have no fingerprint, and must still be recognised later.
    kept = {key: before[key] for key in (MODEL_WEIGHTS, TEACHER_WEIGHTS) if key in before and has_work[worker.role]}
    state.put(db, f"{worker.role}_settings", kept | settings.get(worker.role, {}))
    state.put(db, state.HALTED, None)
    _enter(db, worker, "starting")


def amend_settings(db: Database, role: str, settings: dict[str, Any]) -> None:
    db.serialize()
    state.put(db, f"{role}_settings", (state.get(db, f"{role}_settings") or {}) | settings)


def change_folder(db: Database, old: str, new: str, is_copy: bool) -> bool:
    """Give the buffer to a moved or copied folder. False means that another process has just done so."""
    db.serialize()
    if state.get(db, state.RUN_DIR) != old:
        return False
    state.put(db, state.RUN_DIR, new)
    if is_copy:  # the workers that it lists are the original's, and may well be running
        for worker_id in db.execute(sa.select(workers.c.id)).scalars().all():
            leave(db, worker_id)
    return True


def beat(db: Database, worker: Identity, doing: str) -> None:
    beating = workers.update().where(workers.c.id == worker.id).values(heartbeat=NOW, doing=doing)
    if not db.execute(beating).rowcount and worker.role == "explorer":  # given up for dead, but it may carry on
        _enter(db, worker, doing)


def leave(db: Database, worker_id: str) -> None:
    """Remove a worker, and free its tasks and its lease for others."""
    db.serialize()
    db.execute(workers.delete().where(workers.c.id == worker_id))
    db.execute(claims.update().where(claims.c.worker == worker_id).values(worker=None, policy_version=None))
    release_all(db, worker_id)


def release_all(db: Database, worker_id: str) -> None:
    db.execute(groups.update().where(groups.c.state.in_((NEW, OPEN)), groups.c.lease == worker_id).values(NO_LEASE))


def reap(db: Database) -> list[sa.Row[Any]]:
    """Remove the dead, and return the living. On this machine a death is seen at once."""
    living, host = [], this_host()
    for row in db.execute(sa.select(workers, (NOW - workers.c.heartbeat).label("silence"))).all():
        dead = row.silence > SILENCE
        if row.host == host:
            dead = not is_running(row) or (dead and row.role != "trainer")  # a paused one may yet write checkpoints
        if dead:
            leave(db, row.id)
        else:
            living.append(row)
    return living


def describe(db: Database, role: str) -> str:
    """What the workers of one role are doing, for the other side's notices."""
    db.serialize()
    reports = [
        f"{role} {row.pid} is {row.doing}" + (f" but silent for {row.silence:.0f} s" if row.silence > 10 else "")
        for row in reap(db)
        if row.role == role
    ]
    command = "explore" if role == "explorer" else "train"
    return "; ".join(reports) or f"no {role} is running: start one with `rollbook {command}`"


def pin_published(db: Database, worker_id: str) -> dict[str, Any] | None:
    """The newest weights, which the trainer will not delete until this worker unpins them."""
    db.serialize()
    published: dict[str, Any] | None = state.get(db, state.PUBLISHED)
    db.execute(workers.update().where(workers.c.id == worker_id).values(loading=published and published["version"]))
    return published


def unpin(db: Database, worker_id: str, seconds: float) -> None:
    db.serialize()
    state.put(db, state.LOAD_SECONDS, seconds)
    db.execute(workers.update().where(workers.c.id == worker_id).values(loading=None))


def announce(db: Database, published: dict[str, Any]) -> dict[str, int | None]:
    """Make weights the newest. Return each living worker's id, with the version that must stay for it."""
    db.serialize()
    state.put(db, state.PUBLISHED, published)
    return {row.id: row.loading for row in reap(db)}


def _enter(db: Database, worker: Identity, doing: str) -> None:
    db.upsert(workers, [{**asdict(worker), "heartbeat": db.execute(sa.select(NOW)).scalar(), "doing": doing}])


def _shown(value: Any) -> str:
    return json.dumps(hide_passwords_in(value))[:80]


def compare_weights(before: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuse weights that have been replaced under the same name."""
    for key, setting, name in (
        (MODEL_WEIGHTS, "model.path", f"model.path, {now.get('model.path')},"),
        (TEACHER_WEIGHTS, "trainer.algorithm", "the teacher"),
    ):
        if key in before and key in now and before[key] != now[key] and before.get(setting) == now.get(setting):
            raise ConfigError(
                f"The weights of {name} are not those that this run has used: they were {before[key]}, and this "
                f"process finds {now[key]}. Its files have been replaced, its hub name points to another revision, or "
                "another machine holds other files there. Restore the weights, or start a new run in another run_dir."
            )


def _compare(before: dict[str, Any], now: dict[str, Any]) -> None:
    compare_weights(before, now)
    changes = [
        f"{key} was {_shown(before[key])} and is now {_shown(value)}"
        for key, value in now.items()
        if key in before and before[key] != value
    ]
    if changes:
        raise ConfigError(
            f"This run began with other settings: {'; '.join(changes)}. Change them back, or start a new run, "
            "with another run_dir and, if you set one, another buffer.url."
        )
