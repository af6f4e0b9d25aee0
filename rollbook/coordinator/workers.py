"""The workers of a run: how a process joins and leaves, and when it counts as dead.

A worker is the trainer or an explorer. Each has a row in the `workers` table, which it refreshes with a heartbeat.
When a worker leaves or dies, its tasks and its leased groups are freed for the others.
"""

import asyncio
import logging
import os
import socket
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import sqlalchemy as sa

from rollbook.buffer.liveness import HEARTBEAT_TIMEOUT, WORKERS, is_alive, predates_boot, process_start, this_host
from rollbook.buffer.schema import ADDED, NO_LEASE, NOW, READY, UNFILTERED, claims, groups, workers
from rollbook.buffer.storages.base import Storage, T
from rollbook.buffer.storages.database import Database
from rollbook.config.resume import Settings
from rollbook.coordinator import run_state, setting_changes
from rollbook.coordinator.flow_control import RunLimits
from rollbook.errors import RollbookError, StorageError

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL = 2.0  # seconds
CHECKING_TASKS = "checking its tasks"  # the status of an explorer that is announced, but has yet to join


@dataclass(frozen=True)
class Identity:
    id: str
    role: str  # "trainer" or "explorer"
    host: str
    pid: int
    process_start: float

    @classmethod
    def of_this_process(cls, worker_id: str, role: str) -> Self:
        return cls(worker_id, role, this_host(), os.getpid(), process_start(os.getpid()) or 0.0)


class Worker:
    """This process's membership of a run, as a context manager.

    It registers on entry, reports the text in `doing` with each heartbeat, and frees what it holds on exit.
    """

    def __init__(
        self,
        storage: Storage,
        role: str,
        limits: RunLimits,
        settings: Mapping[str, Settings],
        id: str | None = None,
        max_outdated: int = 0,
    ) -> None:
        self.storage = storage
        self.limits = limits
        self.id = id or uuid.uuid4().hex
        self.name = f"{socket.gethostname()}:{os.getpid()}"  # The `explorer` column shows this.
        self.status = "starting"
        self.stopping = threading.Event()  # The launcher sets this to ask for a clean stop.
        self._identity = Identity.of_this_process(self.id, role)
        self._settings = settings
        self._max_outdated = max_outdated
        self._exited = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def __enter__(self) -> Self:
        if self.limits.where:
            self.storage.check_condition(self.limits.where)
        for sentence in self.storage.write(register, self._identity, self._settings, self._max_outdated):
            log.info("%s", sentence)
        self._heartbeat_thread.start()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._exited.set()
        if not isinstance(error, StorageError):
            self._heartbeat_thread.join()
            self.storage.write(unregister, self.id)

    async def write(self, transaction: Callable[..., T], *arguments: object, durable: bool = True) -> T:
        """Run a transaction without blocking the event loop."""
        return await asyncio.to_thread(self.storage.write, transaction, *arguments, durable=durable)

    def abort_run(self, reason: str) -> RollbookError:
        """Tell the other workers that the run cannot go on, and return the error for this one to raise."""
        self.storage.write(run_state.put, run_state.HALTED, reason)
        return RollbookError(reason)

    def progress(self, step: int) -> str:
        """Format a step as `3/40`, or as `3` if the run's length is unknown."""
        total = self.limits.expected_steps(self.storage.read(run_state.get, run_state.TASK_COUNT))
        # A run that is resumed with more epochs takes longer than planned if it had ended on a short batch.
        return f"{step}/{max(step, total)}" if total else str(step)

    def report_on(self, role: str) -> str:
        """Describe what the workers of a role are doing, for the log of a worker that waits for them."""
        return self.storage.write(_describe_workers, role, durable=False)

    def _send_heartbeats(self) -> None:
        while not self._exited.wait(HEARTBEAT_INTERVAL):
            try:
                self.storage.write(_record_heartbeat, self._identity, self.status, durable=False)
            except StorageError as error:
                log.warning("This worker could not send its heartbeat: %s", error)


def register(
    db: Database, worker: Identity, settings_by_role: Mapping[str, Settings], max_outdated: int = 0
) -> list[str]:
    """Add a worker to the run, and return a sentence on each change to the run's settings. Refuse a second trainer.

    `settings_by_role` has the worker's own settings, and also the other role's if its config describes both.
    """
    db.lock_exclusively()
    if worker.role == "trainer":
        _remove_workers_of_earlier_boots(db)
    others = [row for row in remove_dead(db) if row.id != worker.id]
    for other in others:
        if worker.role == other.role == "trainer":
            raise RollbookError(
                f"This run already has a trainer: process {other.pid} on {other.host.split()[0]}. Stop it first. "
                f"If its machine is gone, try again in {HEARTBEAT_TIMEOUT:.0f} s."
            )
    report = setting_changes.apply(db, settings_by_role, [worker.role], _joined_roles(others), max_outdated)
    run_state.put(db, run_state.HALTED, None)
    _insert_worker(db, worker, "starting")
    return report


def change_settings(
    db: Database, settings_by_role: Mapping[str, Settings], roles: Sequence[str], max_outdated: int
) -> list[str]:
    """Change the run's settings as `register` would, for the workers that a launcher is about to start."""
    db.lock_exclusively()
    if "trainer" in roles:
        _remove_workers_of_earlier_boots(db)
    return setting_changes.apply(db, settings_by_role, roles, _joined_roles(remove_dead(db)), max_outdated)


def _joined_roles(rows: Sequence[sa.Row[Any]]) -> set[str]:
    return {row.role for row in rows if row.doing != CHECKING_TASKS}


def announce_explorer(db: Database, explorer_id: str, status: str) -> None:
    """List an explorer that has yet to join, so that a running trainer does not report that there is none."""
    db.lock_exclusively()
    if any(row.role == "trainer" for row in remove_dead(db)):
        _insert_worker(db, Identity.of_this_process(explorer_id, "explorer"), status)


def unregister(db: Database, worker_id: str) -> None:
    """Remove a worker, and free its tasks and its leased groups for others."""
    db.lock_exclusively()
    db.execute(workers.delete().where(workers.c.id == worker_id))
    db.execute(claims.update().where(claims.c.worker == worker_id).values(worker=None, policy_version=None))
    release_all(db, worker_id)


def release_all(db: Database, worker_id: str) -> None:
    """Release every group that is leased to a worker."""
    leased = groups.update().where(groups.c.state.in_((UNFILTERED, READY, ADDED)), groups.c.lease == worker_id)
    db.execute(leased.values(NO_LEASE))


def change_folder(db: Database, old_folder: str, new_folder: str, is_copy: bool) -> bool:
    """Record that the run's folder was moved or copied. Return False if another process has just done so."""
    db.lock_exclusively()
    if run_state.get(db, run_state.RUN_DIR) != old_folder:
        return False
    run_state.put(db, run_state.RUN_DIR, new_folder)
    if is_copy:  # The listed workers belong to the original run, and may still be running.
        for row in list_workers(db):
            unregister(db, row.id)
    return True


def _insert_worker(db: Database, worker: Identity, status: str) -> None:
    db.upsert(workers, [{**asdict(worker), "heartbeat": db.execute(sa.select(NOW)).scalar(), "doing": status}])


def _record_heartbeat(db: Database, worker: Identity, status: str) -> None:
    updated = db.execute(workers.update().where(workers.c.id == worker.id).values(heartbeat=NOW, doing=status))
    if not updated.rowcount and worker.role == "explorer":  # An explorer that was removed as dead may rejoin.
        _insert_worker(db, worker, status)


# Liveness


def list_workers(db: Database) -> Sequence[sa.Row[Any]]:
    """Return the rows of the `workers` table, each with `silence`, the seconds since its last heartbeat."""
    return db.execute(WORKERS).all()


def remove_dead(db: Database) -> list[sa.Row[Any]]:
    """Unregister the workers that have died, and return the others.

    An explorer that is alive but frozen is removed too, so that others can take its tasks. A frozen trainer stays,
    because it may yet write checkpoints.
    """
    remaining = []
    for row in list_workers(db):
        is_frozen_explorer = row.role != "trainer" and row.silence > HEARTBEAT_TIMEOUT
        if is_alive(row) and not is_frozen_explorer:
            remaining.append(row)
        else:
            unregister(db, row.id)
    return remaining


def _remove_workers_of_earlier_boots(db: Database) -> None:
    """Unregister the workers from before a reboot, whose pids and start times may both have recurred.

    Only a new trainer does this. In the routine checks, a jump of the clock would remove the running trainer for good.
    """
    for row in filter(predates_boot, list_workers(db)):
        unregister(db, row.id)


def _describe_workers(db: Database, role: str) -> str:
    db.lock_exclusively()
    reports = [
        f"{role} {row.pid} is {row.doing}" + (f" but silent for {row.silence:.0f} s" if row.silence > 10 else "")
        for row in remove_dead(db)
        if row.role == role
    ]
    command = "explore" if role == "explorer" else "train"
    return "; ".join(reports) or f"no {role} is running: start one with `rollbook {command}`"
