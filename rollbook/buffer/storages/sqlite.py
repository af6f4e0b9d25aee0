"""SQLite in WAL mode, for the processes of one machine."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rollbook.buffer.schema import LAST_GROUP_PK, groups
from rollbook.buffer.storages.base import Rows
from rollbook.buffer.storages.database import RETRY_SECONDS, Database
from rollbook.errors import StorageError
from rollbook.utils.polling import Poller

_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


class SqliteStorage(Database):
    def __init__(self, path: Path, read_only: bool = False) -> None:
        self._path, self._durable = Path(path).resolve(), True
        if read_only and not self._path.exists():
            raise StorageError(f"There is no buffer at {path}.")
        creator = self._reader if read_only else self._writer
        super().__init__(sa.create_engine("sqlite://", creator=creator, poolclass=sa.StaticPool), str(path), read_only)

    def query(self, sql: str) -> AbstractContextManager[Rows]:
        return read_only_query(self._reader, sql)

    def serialize(self) -> None:
        """SQLite has one writer at a time already."""

    def insert_rows(self, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
        self.driver.executemany(f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(table.c))})", rows)

    def insert_groups(self, rows: Sequence[dict[str, Any]]) -> dict[str, int]:
        first = (self.fetch(LAST_GROUP_PK)[0][0] or 0) + 1
        names = groups.c.keys()[1:]
        self.insert_rows(groups, [(seq, *map(row.get, names)) for seq, row in enumerate(rows, first)])
        return {row["id"]: seq for seq, row in enumerate(rows, first)}

    def _begin(self, writes: bool, durable: bool) -> None:
        if writes and durable != self._durable:
            self.driver.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        self.driver.execute("BEGIN IMMEDIATE" if writes else "BEGIN")

    def _passing(self, error: sa.exc.DBAPIError) -> bool:
        return _busy(error.orig)

    def _reader(self) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=ro"
        return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)

    def _writer(self) -> sqlite3.Connection:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"Cannot make a folder for the buffer {self._path}: {error.strerror}") from error
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        wait = Poller(RETRY_SECONDS)
        while True:  # two processes that both switch a new file to WAL do not wait for each other
            try:
                connection.executescript("PRAGMA page_size = 16384; PRAGMA journal_mode = WAL")
                break
            except sqlite3.Error as error:
                if wait.over or not _busy(error):
                    connection.close()
                    raise
                wait.sleep(f"{self._path}: {error}")
        # Some builds zero every page that they free, which doubles the writes of retention.
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF")
        return connection


@contextmanager
def read_only_query(connect: Callable[[], sqlite3.Connection], sql: str) -> Iterator[Rows]:
    """Run a user's statement on a connection of its own, which may select and do nothing else."""
    try:
        with closing(connect()) as connection:
            connection.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')")  # their first use counts as a write
            connection.set_authorizer(_only_reading)
            cursor = connection.execute(sql)
            yield [column[0] for column in cursor.description or ()], cursor
    except sqlite3.Error as error:
        denied = "authoriz" in str(error) or "is a view" in str(error)
        raise StorageError("Queries are read-only: one SELECT." if denied else f"SQL: {error}") from error


def _busy(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def _only_reading(action: int, *_: str | None) -> int:
    return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
