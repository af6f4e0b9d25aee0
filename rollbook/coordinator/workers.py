"""One process's membership of a run.

Transactions on the list of workers: joining, heartbeats, and voiding what the dead held.
"""

import asyncio
import json
import logging
import os
import socket
import threading
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self

import psutil
import sqlalchemy as sa

from rollbook.buffer.schema import NO_LEASE, NOW, READY, UNFILTERED, claims, groups, workers
from rollbook.buffer.storages.base import Storage, T
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.coordinator.flow_control import RunLimits
from rollbook.errors import ConfigError, RollbookError, StorageError, hide_passwords_in

HEARTBEAT_TIMEOUT = 60.0  # seconds without a heartbeat after which a worker counts as dead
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


def register(db: Database, worker: Identity, settings: dict[str, dict[str, Any]]) -> None:
    """`settings` has the pinned ones by role: the worker's own, and the other side's if its config speaks for both."""
    db.serialize()
    others = [row for row in remove_dead(db) if row.id != worker.id]
    for other in others:
        if worker.role == other.role == "trainer":
            raise RollbookError(
                f"This run already has a trainer: process {other.pid} on {other.host.split()[0]}. Stop it first. "
                f"If its machine is gone, try again in {HEARTBEAT_TIMEOUT:.0f} s."
            )
    has_work = {"explorer": db.execute(sa.select(groups.c.seq).limit(1)).first(), "trainer": run_state.last_step(db)}
    now = {key: value for own in settings.values() for key, value in own.items()}
    for role, work in has_work.items():
        if work or any(other.role == role for other in others):
            _compare(run_state.get(db, f"{role}_settings") or {}, now)
    before = run_state.get(db, f"{worker.role}_settings") or {}
    # Weights that cannot be read just now have no fingerprint, and must still be recognised later.
    kept = {key: before[key] for key in (MODEL_WEIGHTS, TEACHER_WEIGHTS) if key in before and has_work[worker.role]}
    run_state.put(db, f"{worker.role}_settings", kept | settings.get(worker.role, {}))
    run_state.put(db, run_state.HALTED, None)
    _enter(db, worker, "starting")


def amend_settings(db: Database, role: str, settings: dict[str, Any]) -> None:
    db.serialize()
    run_state.put(db, f"{role}_settings", (run_state.get(db, f"{role}_settings") or {}) | settings)


def change_folder(db: Database, old: str, new: str, is_copy: bool) -> bool:
    """Give the buffer to a moved or copied folder. False means that another process has just done so."""
    db.serialize()
    if run_state.get(db, run_state.RUN_DIR) != old:
        return False
    run_state.put(db, run_state.RUN_DIR, new)
    if is_copy:  # the workers that it lists are the original's, and may well be running
        for worker_id in db.execute(sa.select(workers.c.id)).scalars().all():
            unregister(db, worker_id)
    return True


def send_heartbeat(db: Database, worker: Identity, doing: str) -> None:
    beating = workers.update().where(workers.c.id == worker.id).values(heartbeat=NOW, doing=doing)
    if not db.execute(beating).rowcount and worker.role == "explorer":  # given up for dead, but it may carry on
        _enter(db, worker, doing)


def unregister(db: Database, worker_id: str) -> None:
    """Remove a worker, and free its tasks and its lease for others."""
    db.serialize()
    db.execute(workers.delete().where(workers.c.id == worker_id))
    db.execute(claims.update().where(claims.c.worker == worker_id).values(worker=None, policy_version=None))
    release_all(db, worker_id)


def release_all(db: Database, worker_id: str) -> None:
    db.execute(
        groups.update().where(groups.c.state.in_((UNFILTERED, READY)), groups.c.lease == worker_id).values(NO_LEASE)
    )


def remove_dead(db: Database) -> list[sa.Row[Any]]:
    """Remove the dead, and return the living. On this machine a death is seen at once."""
    living, host = [], this_host()
    for row in db.execute(sa.select(workers, (NOW - workers.c.heartbeat).label("silence"))).all():
        dead = row.silence > HEARTBEAT_TIMEOUT
        if row.host == host:
            dead = not is_running(row) or (dead and row.role != "trainer")  # a paused one may yet write checkpoints
        if dead:
            unregister(db, row.id)
        else:
            living.append(row)
    return living


def describe_workers(db: Database, role: str) -> str:
    """What the workers of one role are doing, for the other side's notices."""
    db.serialize()
    reports = [
        f"{role} {row.pid} is {row.doing}" + (f" but silent for {row.silence:.0f} s" if row.silence > 10 else "")
        for row in remove_dead(db)
        if row.role == role
    ]
    command = "explore" if role == "explorer" else "train"
    return "; ".join(reports) or f"no {role} is running: start one with `rollbook {command}`"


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


log = logging.getLogger(__name__)

HEARTBEAT = 2.0


class Worker:
    """Joins on entry, sends heartbeats that say what it is `doing`, and frees what it holds on exit."""

    def __init__(
        self, storage: Storage, role: str, plan: RunLimits, settings: dict[str, dict[str, Any]], id: str | None = None
    ) -> None:
        self.storage, self.plan, self.id = storage, plan, id or uuid.uuid4().hex
        self.doing = "starting"
        self.stopping = threading.Event()  # set from outside, to ask for a clean stop
        start = process_start(os.getpid()) or 0.0
        self._identity = Identity(self.id, role, this_host(), os.getpid(), start)
        self._settings, self._left = settings, threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        if self.plan.where:
            self.storage.check_condition(self.plan.where)
        self.storage.write(register, self._identity, self._settings)
        self._heart.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._left.set()
        if not isinstance(error, StorageError):
            self._heart.join()
            self.storage.write(unregister, self.id)

    async def write(self, transaction: Callable[..., T], *arguments: Any, durable: bool = True) -> T:
        """Run a transaction without holding up the event loop."""
        return await asyncio.to_thread(self.storage.write, transaction, *arguments, durable=durable)

    def abort_run(self, reason: str) -> RollbookError:
        """Tell the other workers that the run cannot go on, and return the error for this one to raise."""
        self.storage.write(run_state.put, run_state.HALTED, reason)
        return RollbookError(reason)

    def progress(self, step: int) -> str:
        """Such as `3/40`, or the step alone if the run's length is not known."""
        total = self.plan.expected_steps(self.storage.read(run_state.get, run_state.TASK_COUNT))
        # A run that is resumed with more epochs takes longer than planned if it had ended on a short batch.
        return f"{step}/{max(step, total)}" if total else str(step)

    def report_on(self, role: str) -> str:
        return self.storage.write(describe_workers, role, durable=False)

    def _beat(self) -> None:
        while not self._left.wait(HEARTBEAT):
            try:
                self.storage.write(send_heartbeat, self._identity, self.doing, durable=False)
            except StorageError as error:
                log.warning("no heartbeat: %s", error)
