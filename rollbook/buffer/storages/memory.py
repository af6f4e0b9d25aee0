"""The queue's contents: the same tables as every storage, in an SQLite database that lives in memory."""

import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rollbook.buffer import migrations
from rollbook.buffer.schema import groups, run_state, workers
from rollbook.buffer.storages.sqlite import SqliteStorage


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
