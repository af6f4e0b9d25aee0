"""Tell whether the processes in the `workers` table are still running."""

import os
import random
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import psutil
import sqlalchemy as sa

from rollbook.buffer.schema import NOW, workers

if TYPE_CHECKING:
    from rollbook.buffer.storages.database import Database

HEARTBEAT_TIMEOUT = 60.0  # seconds without a heartbeat after which a worker counts as dead

# The rows of the `workers` table, each with `silence`, the seconds since its last heartbeat.
WORKERS = sa.select(workers, (NOW - workers.c.heartbeat).label("silence")).order_by(workers.c.role, workers.c.pid)

# These workers have been silent for too long, or run on the host that the parameter `this_host` names.
_IS_SILENT = workers.c.heartbeat < sa.select(NOW - HEARTBEAT_TIMEOUT).scalar_subquery()
MAY_BE_DEAD = sa.or_(_IS_SILENT, workers.c.host == sa.bindparam("this_host", ""))
_SUSPECTS = sa.select(_IS_SILENT, workers.c.pid, workers.c.process_start).where(MAY_BE_DEAD)
THOROUGH_CHECKS = 4

_RANDOM = random.Random()  # Users' code may rely on the global generator.


def finds_dead_worker(db: "Database") -> bool:
    """Return whether some worker is silent or has no process. It is quick, however many workers there are.

    A zombie or a reused pid takes longer to recognize, so each call looks for those among only a few workers.
    """
    suspects = db.fetch(_SUSPECTS, this_host=this_host())
    if any(is_silent or not _pid_exists(pid) for is_silent, pid, _ in suspects):
        return True
    sample = _RANDOM.sample(suspects, min(len(suspects), THOROUGH_CHECKS))
    return not all(is_same_process(pid, start) for _, pid, start in sample)


def live_workers(connection: sa.Connection) -> Sequence[sa.Row[Any]]:
    return [worker for worker in connection.execute(WORKERS) if is_alive(worker)]


def is_alive(worker: sa.Row[Any]) -> bool:
    """Return whether a worker's process still exists. On another host, only its heartbeat can show that."""
    if worker.host != this_host():
        return bool(worker.silence <= HEARTBEAT_TIMEOUT)
    return is_same_process(worker.pid, worker.process_start)


def predates_boot(worker: sa.Row[Any]) -> bool:
    """Return whether a worker on this host has been silent since before the last boot.

    A live worker also looks like that until its next heartbeat, if the clock has jumped ahead by more than the uptime.
    """
    return bool(worker.host == this_host() and worker.silence > time.time() - psutil.boot_time())


def is_same_process(pid: int, recorded_start: float) -> bool:
    start = process_start(pid)
    return start is not None and abs(start - recorded_start) <= 1.5


def _pid_exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def this_host() -> str:
    """Return a host name that is shared by exactly those processes that can see each other's process ids."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}".strip()


def process_start(pid: int) -> float | None:
    """Return when a process started, in seconds after boot, or None if it has ended. This detects a reused pid."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.NoSuchProcess:
        return None
