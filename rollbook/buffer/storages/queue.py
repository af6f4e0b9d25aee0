"""The queue storage: the same tables as every other storage, in an SQLite database that lives in memory.

The database may be in this process, in the launcher of `rollbook run`, or in a Ray actor. In each case, the buffer's
users hold a `QueueStorage`, which forwards their transactions to it.
"""

import os
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

from rollbook.buffer import migrations
from rollbook.buffer.schema import groups, run_state, workers
from rollbook.buffer.storages.base import Cursor, Storage, T
from rollbook.buffer.storages.sqlite import SqliteStorage, read_only_query
from rollbook.errors import ConfigError, StorageError, import_extra
from rollbook.utils import atomic_io

DEFAULT_CAPACITY = 16_384
DEFAULT_KEEP_STEPS = 1_000

Call = Callable[..., Any]  # `MemoryDatabase.call`, or a function that forwards its arguments to it in another process.


class MemoryDatabase(SqliteStorage):
    """The in-memory database that holds a queue's contents."""

    def __init__(self, name: str) -> None:
        super().__init__(Path())
        self.name = f"queue://{name}"

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self, method)(*arguments)

    def snapshot(self) -> bytes:
        """Return the whole database as the bytes of an SQLite file."""
        with self._lock:
            return self._memory.serialize()

    def load_snapshot(self, snapshot: bytes) -> None:
        """Replace the database with a snapshot, unless the queue is already in use."""
        with self._lock:
            if not self.read(_is_in_use):
                # Opening the file as a buffer sets these two bytes to WAL mode, which memory does not support.
                _open_snapshot(snapshot[:18] + b"\1\1" + snapshot[20:]).backup(self._memory)
                self.write(_upgrade_snapshot)

    def _connect(self) -> sqlite3.Connection:
        self._memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        return self._memory


def _open_snapshot(snapshot: bytes) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    connection.deserialize(snapshot)
    return connection


def _is_in_use(db: MemoryDatabase) -> bool:
    return any(db.execute(sa.select(table).limit(1)).first() for table in (groups, run_state, workers))


def _upgrade_snapshot(db: MemoryDatabase) -> None:
    migrations.stored_format(db.connection)  # This rejects a snapshot from a later release.
    migrations.upgrade(db.connection)


class QueueStorage(Storage):
    """A handle on a `MemoryDatabase`, which may be in another process."""

    def __init__(self, name: str, call: Call) -> None:
        self.name = f"queue://{name}"
        self._call: Call | None = call

    def write(self, transaction: Callable[..., T], *arguments: object, durable: bool = True) -> T:
        return self._forward("write", transaction, *arguments)

    def read(self, transaction: Callable[..., T], *arguments: object) -> T:
        return self._forward("read", transaction, *arguments)

    def query(self, sql: str) -> AbstractContextManager[Cursor]:
        # The query runs on a copy, so that the run never waits for it.
        return read_only_query(lambda: _open_snapshot(self._forward("snapshot")), sql)

    def close(self) -> None:
        self._call = None

    def limits(self, capacity: int | None, keep_steps: int | None) -> tuple[int | None, int | None]:
        return capacity or DEFAULT_CAPACITY, DEFAULT_KEEP_STEPS if keep_steps is None else keep_steps

    def save(self, path: Path) -> None:
        # The lock keeps an older snapshot from replacing a newer one.
        with FileLock(path.with_name(f".{path.name}.lock")), atomic_io.atomic_path(path) as partial:
            partial.write_bytes(self._forward("snapshot"))

    def restore(self, path: Path) -> None:
        if path.exists():
            self._forward("load_snapshot", path.read_bytes())

    def _forward(self, method: str, *arguments: object) -> Any:
        if self._call is None:
            raise StorageError(f"The buffer {self.name} is closed.")
        return self._call(method, *arguments)


_local_queues: dict[str, MemoryDatabase] = {}  # A queue outlives its handles, as a file does.
_local_queues_lock = threading.Lock()


def open_queue(name: str, ray_address: str | None, read_only: bool) -> QueueStorage:
    """Open the named queue in a Ray actor if Ray is connected or has an address, and otherwise in this process."""
    if not name:
        raise ConfigError("A queue needs a name: queue://name.")
    if ray_address is not None or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return QueueStorage(name, _connect_to_actor(name, ray_address, read_only))
    with _local_queues_lock:
        if name not in _local_queues:
            if read_only:
                raise StorageError(f"queue://{name} is not in this process. Name the run's folder instead.")
            _local_queues[name] = MemoryDatabase(name)
        return QueueStorage(name, _local_queues[name].call)


@contextmanager
def serve_queue(name: str, link: Path) -> Iterator[QueueStorage]:
    """Serve a new queue to this user's other processes, on a Unix socket in a private folder.

    `link` is a symlink to the socket for as long as the `with` block runs.
    """
    database = MemoryDatabase(name)
    with tempfile.TemporaryDirectory() as private, Listener(os.path.join(private, "queue"), "AF_UNIX", 16) as listener:
        link.unlink(missing_ok=True)
        link.symlink_to(listener.address)
        threading.Thread(target=_accept_clients, args=(listener, database), daemon=True).start()
        try:
            yield QueueStorage(name, database.call)
        finally:
            link.unlink(missing_ok=True)


def connect_to_served_queue(name: str, link: Path) -> QueueStorage | None:
    """Connect to the queue that `host` serves at `link`. Return None if no process of this user serves one there."""
    try:
        if link.stat().st_uid != os.getuid():
            return None
        connection = Client(os.readlink(link), "AF_UNIX")
    except OSError:
        return None
    lock = threading.Lock()

    def call(*request: object) -> object:
        try:
            with lock:
                connection.send(request)
                result, remote_error = connection.recv()
        except (EOFError, OSError) as error:
            raise StorageError(f"The process that held queue://{name} has ended.") from error
        if remote_error:
            raise remote_error
        return result

    return QueueStorage(name, call)


def _accept_clients(listener: Listener, database: MemoryDatabase) -> None:
    with suppress(OSError):  # The listener has been closed.
        while True:
            threading.Thread(target=_serve_client, args=(listener.accept(), database), daemon=True).start()


def _serve_client(connection: Connection, database: MemoryDatabase) -> None:
    with connection, suppress(EOFError, OSError):
        while True:
            request = connection.recv()
            try:
                response: tuple[object, Exception | None] = database.call(*request), None
            except Exception as error:
                response = None, error
            connection.send(response)


def _connect_to_actor(name: str, address: str | None, read_only: bool) -> Call:
    ray = import_extra("ray", "ray")
    try:
        if not ray.is_initialized():
            if address == "local":
                raise ValueError("Rollbook never starts Ray")
            ray.init(address=address, log_to_driver=False, logging_level="ERROR")
        if read_only:
            actor = ray.get_actor(f"queue:{name}", namespace="rollbook")
        else:
            options = {"namespace": "rollbook", "lifetime": "detached", "get_if_exists": True, "num_cpus": 0}
            actor = ray.remote(MemoryDatabase).options(name=f"queue:{name}", **options).remote(name)
    except (ConnectionError, ValueError) as error:
        raise StorageError(f"Cannot reach queue://{name} on Ray: {error}") from error

    def call(*request: object) -> object:
        try:
            return ray.get(actor.call.remote(*request))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise StorageError(f"The Ray actor that held queue://{name} is gone. Open the buffer again.") from error

    return call
