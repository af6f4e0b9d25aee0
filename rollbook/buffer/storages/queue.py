"""Handles on an in-memory queue, which lives in this process, in `rollbook run`'s launcher or in a Ray actor.

The queue's contents: the same tables as every storage, in an SQLite database that lives in memory.
"""

import os
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

from rollbook.buffer import migrations
from rollbook.buffer.schema import groups, run_state, workers
from rollbook.buffer.storages.base import Rows, Storage, T
from rollbook.buffer.storages.sqlite import SqliteStorage, read_only_query
from rollbook.errors import ConfigError, StorageError, import_extra
from rollbook.utils import atomic_io


class Memory(SqliteStorage):
    def __init__(self, name: str) -> None:
        super().__init__(Path())
        self.name = f"queue://{name}"

    def call(self, method: str, *arguments: Any) -> Any:
        """The one entry point for a handle, which may be in another process."""
        return getattr(self, method)(*arguments)

    def image(self) -> bytes:
        """The whole database, as the bytes of an SQLite file."""
        with self._lock:
            return self._memory.serialize()

    def adopt(self, image: bytes) -> None:
        """Take over an image, unless this queue is in use already."""
        with self._lock:
            if not self.read(_in_use):
                from_image(image).backup(self._memory)
                self.write(_take_over)

    def _writer(self) -> sqlite3.Connection:
        self._memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        return self._memory


Call = Callable[..., Any]  # `Memory.call`, near or far


def from_image(image: bytes) -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    connection.deserialize(image)
    return connection


def _in_use(db: Memory) -> bool:
    return any(db.execute(sa.select(table).limit(1)).first() for table in (groups, run_state, workers))


def _take_over(db: Memory) -> None:
    migrations.stored_format(db.connection)  # which refuses an image from a later release
    migrations.upgrade(db.connection)


CAPACITY = 16_384
KEEP_STEPS = 1_000

_local: dict[str, Memory] = {}  # a queue outlives its handles, as a file does
_local_lock = threading.Lock()


class QueueStorage(Storage):
    def __init__(self, name: str, call: Call) -> None:
        self.name = f"queue://{name}"
        self._call: Call | None = call

    def write(self, transaction: Callable[..., T], *arguments: Any, durable: bool = True) -> T:
        result: T = self._ask("write", transaction, *arguments)
        return result

    def read(self, transaction: Callable[..., T], *arguments: Any) -> T:
        result: T = self._ask("read", transaction, *arguments)
        return result

    def query(self, sql: str) -> AbstractContextManager[Rows]:
        return read_only_query(lambda: from_image(self._ask("image")), sql)  # on a copy, so the run never waits

    def close(self) -> None:
        self._call = None

    def limits(self, capacity: int | None, keep_steps: int | None) -> tuple[int | None, int | None]:
        return capacity or CAPACITY, KEEP_STEPS if keep_steps is None else keep_steps

    def save(self, path: Path) -> None:
        # The lock keeps an older image from replacing a newer one.
        with FileLock(path.with_name(f".{path.name}.lock")), atomic_io.atomic_path(path) as partial:
            partial.write_bytes(self._ask("image"))

    def restore(self, path: Path) -> None:
        if path.exists():
            self._ask("adopt", path.read_bytes())

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._call is None:
            raise StorageError(f"The buffer {self.name} is closed.")
        return self._call(method, *arguments)


def open_queue(name: str, ray_address: str | None, read_only: bool) -> QueueStorage:
    if not name:
        raise ConfigError("A queue needs a name: queue://name.")
    if ray_address is not None or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return QueueStorage(name, _in_ray(name, ray_address, read_only))
    with _local_lock:
        if name not in _local:
            if read_only:
                raise StorageError(f"queue://{name} is not in this process. Name the run's folder instead.")
            _local[name] = Memory(name)
        return QueueStorage(name, _local[name].call)


@contextmanager
def host(name: str, link: Path) -> Iterator[QueueStorage]:
    """Hold a queue for this user's other processes. `link` points at its socket while the block runs."""
    memory = Memory(name)
    with tempfile.TemporaryDirectory() as private, Listener(os.path.join(private, "queue"), "AF_UNIX", 16) as listener:
        link.unlink(missing_ok=True)
        link.symlink_to(listener.address)
        threading.Thread(target=_accept, args=(listener, memory), daemon=True).start()
        try:
            yield QueueStorage(name, memory.call)
        finally:
            link.unlink(missing_ok=True)


def hosted(name: str, link: Path) -> QueueStorage | None:
    """A handle on the queue that `host` holds, or None if nothing holds one."""
    try:
        if link.stat().st_uid != os.getuid():
            return None
        connection = Client(os.readlink(link), "AF_UNIX")
    except OSError:
        return None
    lock = threading.Lock()

    def call(*request: Any) -> Any:
        try:
            with lock:
                connection.send(request)
                result, error = connection.recv()
        except (EOFError, OSError) as lost:
            raise StorageError(f"The process that held queue://{name} has ended.") from lost
        if error:
            raise error
        return result

    return QueueStorage(name, call)


def _accept(listener: Listener, memory: Memory) -> None:
    while True:
        try:
            connection = listener.accept()
        except OSError:
            return
        threading.Thread(target=_serve, args=(connection, memory), daemon=True).start()


def _serve(connection: Connection, memory: Memory) -> None:
    try:
        while True:
            request = connection.recv()
            try:
                result, failure = memory.call(*request), None
            except Exception as error:
                result, failure = None, error
            connection.send((result, failure))
    except (EOFError, OSError):
        connection.close()


def _in_ray(name: str, address: str | None, read_only: bool) -> Call:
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
            actor = ray.remote(Memory).options(name=f"queue:{name}", **options).remote(name)
    except (ConnectionError, ValueError) as error:
        raise StorageError(f"Cannot reach queue://{name} on Ray: {error}") from error

    def call(*request: Any) -> Any:
        try:
            return ray.get(actor.call.remote(*request))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise StorageError(f"The Ray actor that held queue://{name} is gone. Open the buffer again.") from error

    return call
