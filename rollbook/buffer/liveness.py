"""Tell whether the processes in the `workers` table are still running."""

import os
import socket
from collections.abc import Sequence
from typing import Any

import psutil
import sqlalchemy as sa

from rollbook.buffer.schema import NOW, workers

HEARTBEAT_TIMEOUT = 60.0  # seconds without a heartbeat after which a worker counts as dead

# The rows of the `workers` table, each with `silence`, the seconds since its last heartbeat.
WORKERS = sa.select(workers, (NOW - workers.c.heartbeat).label("silence")).order_by(workers.c.role, workers.c.pid)


def live_workers(connection: sa.Connection) -> Sequence[sa.Row[Any]]:
    return [worker for worker in connection.execute(WORKERS) if is_alive(worker)]


def is_alive(worker: sa.Row[Any]) -> bool:
    """Return whether a worker's process still exists. On another host, only its heartbeat can show that."""
    if worker.host != this_host():
        return bool(worker.silence <= HEARTBEAT_TIMEOUT)
    start = process_start(worker.pid)
    return start is not None and abs(start - worker.process_start) <= 1.5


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
