"""The SQLite storage. It uses WAL mode, so the processes of one machine can share it."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

from rollbook.buffer.schema import LAST_GROUP_PK, Row, groups
from rollbook.buffer.storages.base import Cursor
from rollbook.buffer.storages.database import RETRY_SECONDS, Database
from rollbook.buffer.storages.file_systems import require_local
from rollbook.errors import StorageError
from rollbook.utils import atomic_io
from rollbook.utils.polling import Poller

_READ_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_ONE_SELECT = "Queries are read-only: one SELECT."
# This matches everything in which a double quote can appear: a string, a name in any of its quotes, or a comment.
_QUOTED = re.compile(r"""'[^']*'|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|\Z)|"((?:[^"]|"")*)\"""", re.DOTALL)


class SqliteStorage(Database):
    def __init__(self, path: Path, read_only: bool = False) -> None:
        self._path, self._durable = Path(path).resolve(), True
        if read_only and not self._path.exists():
            raise StorageError(f"There is no buffer at {path}.")
        creator = self._connect_read_only if read_only else self._connect
        super().__init__(sa.create_engine("sqlite://", creator=creator, poolclass=sa.StaticPool), str(path), read_only)

    def query(self, sql: str) -> AbstractContextManager[Cursor]:
        return read_only_query(self._connect_read_only, sql)

    def lock_exclusively(self) -> None:
        """Do nothing, because SQLite allows only one writer at a time."""

    def execute_many(self, statement: sa.ClauseElement, rows: Sequence[Row]) -> None:
        for row in rows:
            self.driver.execute(*self._bind(statement, row))

    def insert_rows(self, table: sa.Table, rows: Sequence[tuple[object, ...]]) -> None:
        self.driver.executemany(f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(table.c))})", rows)

    def insert_groups(self, rows: Sequence[Row]) -> dict[str, int]:
        first_pk = (self.fetch(LAST_GROUP_PK)[0][0] or 0) + 1
        names = groups.c.keys()[1:]
        self.insert_rows(groups, [(group_pk, *map(row.get, names)) for group_pk, row in enumerate(rows, first_pk)])
        return {row["id"]: group_pk for group_pk, row in enumerate(rows, first_pk)}

    def _use_overlay(self, script: str) -> None:
        super()._use_overlay(script)
        self.read(lambda db: db.driver.executescript(script))

    def _begin(self, writes: bool, durable: bool) -> None:
        if writes and durable != self._durable:
            self.driver.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        self.driver.execute("BEGIN IMMEDIATE" if writes else "BEGIN")

    def _is_transient(self, error: sa.exc.DBAPIError) -> bool:
        return _is_busy(error.orig)

    def _connect_read_only(self) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=ro"
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        connection.executescript(self.overlay)
        return connection

    def _connect(self) -> sqlite3.Connection:
        require_local(self._path)
        try:
            atomic_io.make_folder(self._path.parent)
        except OSError as error:
            raise StorageError(f"Cannot make a folder for the buffer {self._path}: {error.strerror}") from error
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        poller = Poller(RETRY_SECONDS)
        while True:  # SQLite does not wait for the lock when two processes both switch a new file to WAL.
            try:
                connection.executescript("PRAGMA page_size = 16384; PRAGMA journal_mode = WAL")
                break
            except sqlite3.Error as error:
                if poller.expired or not _is_busy(error):
                    connection.close()
                    raise
                poller.sleep(f"{self._path}: {error}")
        # Some builds zero every page that they free, which doubles the writes of retention.
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF")
        # A killed process may have left a commit that is visible but not synced. A retry of it would write nothing.
        connection.executescript("PRAGMA wal_checkpoint(PASSIVE)")
        return connection


@contextmanager
def read_only_query(connect: Callable[[], sqlite3.Connection], sql: str) -> Iterator[Cursor]:
    """Run a user's SQL statement on a new connection that is authorized only to read."""
    try:
        with closing(connect()) as connection:
            connection.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')")  # Their first use counts as a write.
            connection.set_authorizer(_authorize_reads)
            check_quoted_names(connection, sql)
            cursor = connection.execute(sql)
            if cursor.description is None:
                raise StorageError(_ONE_SELECT)
            yield [column[0] for column in cursor.description], cursor
    except sqlite3.Error as error:
        denied = str(error) in ("not authorized", "authorization denied") or str(error).endswith("because it is a view")
        raise StorageError(_ONE_SELECT if denied else f"SQL: {error}") from error


def check_quoted_names(connection: sqlite3.Connection, sql: str) -> None:
    """Raise StorageError if a name in double quotes is no column. SQLite would silently take it for a string.

    It never does that with backticks, so this compiles the statement with those instead.
    """

    def in_backticks(match: re.Match[str]) -> str:
        return match[0] if match[1] is None else " `" + match[1].replace('""', '"').replace("`", "``") + "` "

    if (strict := _QUOTED.sub(in_backticks, sql)) == sql:
        return
    try:
        connection.execute(strict if sql.lstrip()[:7].upper() == "EXPLAIN" else f"EXPLAIN {strict}").close()
    except sqlite3.OperationalError as error:
        if str(error).startswith("no such column"):  # The statement as typed reports any other error better.
            raise StorageError(f"SQL: {error}. Double quotes name a column, and single quotes make text.") from error


def _is_busy(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def _authorize_reads(action: int, *_: str | None) -> int:
    return sqlite3.SQLITE_OK if action in _READ_ACTIONS else sqlite3.SQLITE_DENY
