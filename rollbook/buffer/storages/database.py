"""What the SQL storages have in common: running a transaction, retrying it, and executing its statements."""

import importlib
import json
import logging
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from rollbook.buffer import migrations, serialization
from rollbook.buffer.schema import FORMAT, Row
from rollbook.buffer.storages.base import Storage, T
from rollbook.errors import StorageError, first_line
from rollbook.experience import Experience, Group
from rollbook.utils.polling import Poller

log = logging.getLogger(__name__)

RETRY_SECONDS = 120.0


class Database(Storage):
    """A storage that is an SQL database. It passes itself to each transaction function, with a transaction open."""

    connection: sa.Connection
    driver: Any  # The sqlite3 or psycopg connection underneath `connection`.
    retrying = False  # Whether an earlier attempt at this transaction may have committed before its connection broke.
    overlay = ""  # The script that makes a buffer of an earlier format, open for reading, look like a current one.

    def __init__(self, engine: sa.Engine, name: str, read_only: bool) -> None:
        self.name, self.dialect = name, engine.dialect.name
        self._engine, self._lock = engine, threading.RLock()
        self._compiled: dict[sa.ClauseElement, tuple[str, dict[str, object], list[str] | None]] = {}
        try:
            self.connection = engine.connect()
        except sa.exc.DBAPIError as error:
            raise self._storage_error(error) from error
        try:
            stored_format = self.read(lambda db: migrations.stored_format(db.connection))
            if stored_format is None and read_only:
                raise StorageError(f"{name} holds no Rollbook buffer.")
            if stored_format != FORMAT and read_only:
                self._use_overlay(migrations.overlay(engine.dialect))
            elif stored_format != FORMAT:
                self.write(_upgrade)
        except BaseException:
            self.close()
            raise

    def write(self, transaction: Callable[..., T], *arguments: object, durable: bool = True) -> T:
        return self._run(transaction, arguments, writes=True, durable=durable)

    def read(self, transaction: Callable[..., T], *arguments: object) -> T:
        return self._run(transaction, arguments, writes=False, durable=True)

    def close(self) -> None:
        with self._lock:
            self.connection.close()
            self._engine.dispose()

    def execute(self, statement: sa.Executable, parameters: Any = None) -> "sa.CursorResult[*tuple[Any, ...]]":
        return self.connection.execute(statement, parameters)

    def fetch(self, statement: sa.ClauseElement, **parameters: object) -> list[tuple[Any, ...]]:
        """Run a module-level statement directly on the driver, and return its rows as tuples.

        Put, lease, ack and task claims use this, because SQLAlchemy's overhead would be much of their time.
        """
        return self._rows_of(self.driver.execute(*self._bind(statement, parameters)))

    def upsert(self, table: sa.Table, rows: Sequence[Row]) -> None:
        """Insert rows, replacing those with the same primary key."""
        if rows:
            # Import only the dialect in use. PostgreSQL's would add a tenth to the time of `rollbook status`.
            insert = importlib.import_module(f"sqlalchemy.dialects.{self.dialect}").insert(table)
            updates = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
            self.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=updates), rows)

    def pack(self, groups: Sequence[tuple[int, Group]]) -> list[bytes]:
        """Take new groups with their primary keys, and return for each the payload that `unpack` will receive."""
        return [serialization.pack(group.experiences) for _, group in groups]

    def unpack(self, data: bytes, texts: Sequence[tuple[str, str]]) -> list[Experience]:
        return serialization.unpack(data, texts)

    def reclaim(self) -> None:
        """Delete whatever `pack` wrote outside the database for groups that have since been pruned."""

    @abstractmethod
    def lock_exclusively(self) -> None:
        """Take the buffer's exclusive lock until the transaction ends. It blocks only others that take it too."""

    def lock_for_later_statements(self) -> None:
        """Take that lock before any later statement runs. The storage may send the request together with those."""
        self.lock_exclusively()

    @abstractmethod
    def execute_many(self, statement: sa.ClauseElement, rows: Sequence[Row]) -> None:
        """Run a module-level statement once for each row of parameters. It may fail as late as at the commit."""

    @abstractmethod
    def insert_rows(self, table: sa.Table, rows: Sequence[tuple[object, ...]]) -> None:
        """Insert tuples whose values are in the order of the table's columns, as fast as the database allows."""

    @abstractmethod
    def insert_groups(self, rows: Sequence[Row]) -> dict[str, int]:
        """Insert rows into `groups` in order, and return their primary keys by id. A missing column is null.

        An id that another writer has just inserted is skipped.
        """

    def _use_overlay(self, script: str) -> None:
        """Make every later transaction and query see the temporary tables and views that `script` creates."""
        self.overlay = script

    @abstractmethod
    def _begin(self, writes: bool, durable: bool) -> None: ...

    @abstractmethod
    def _is_transient(self, error: sa.exc.DBAPIError) -> bool:
        """Return whether the failed transaction may succeed if it is retried."""

    def _rows_of(self, cursor: Any) -> list[tuple[Any, ...]]:
        return cursor.fetchall()

    def _bind(self, statement: sa.ClauseElement, parameters: Row) -> tuple[str, object]:
        """Return a statement's SQL and its parameters, as the driver takes them."""
        if statement not in self._compiled:
            compiled: Any = statement.compile(self._engine)
            self._compiled[statement] = compiled.string, compiled.params, compiled.positiontup
        sql, defaults, positional_names = self._compiled[statement]
        values = defaults | parameters
        if positional_names is None:
            return sql, values
        # SQLite takes its parameters by position, and a list as JSON.
        in_order = map(values.get, positional_names)
        return sql, [json.dumps(value) if isinstance(value, list) else value for value in in_order]

    def _run(self, transaction: Callable[..., T], arguments: tuple[object, ...], writes: bool, durable: bool) -> T:
        with self._lock:
            if self.connection.closed:
                raise StorageError(f"The buffer {self.name} is closed.")
            poller = Poller(RETRY_SECONDS)
            self.retrying = False
            while True:
                try:
                    result = self._attempt(transaction, arguments, writes, durable)
                except sa.exc.DBAPIError as error:
                    if poller.expired or not self._is_transient(error):
                        raise self._storage_error(error) from error
                    if error.connection_invalidated and not self.retrying:
                        self.retrying = True
                        message = "The database %s is unreachable: %s. Retrying for up to %.0f s."
                        log.warning(message, self.name, first_line(error.orig), RETRY_SECONDS)
                    poller.sleep(f"{self.name}: {first_line(error.orig)}")
                else:
                    if self.retrying:
                        log.info("The database %s is reachable again.", self.name)
                    return result

    def _attempt(self, transaction: Callable[..., T], arguments: tuple[object, ...], writes: bool, durable: bool) -> T:
        with self.connection.begin():
            self.driver = self.connection.connection.driver_connection
            try:
                self._begin(writes, durable)
                result = transaction(self, *arguments)
            except self._engine.dialect.loaded_dbapi.Error as error:  # `driver` bypasses SQLAlchemy.
                if is_closed := getattr(self.driver, "closed", False):
                    self.connection.invalidate()
                raise sa.exc.DBAPIError(None, None, error, connection_invalidated=is_closed) from error
            if self.overlay:  # The buffer is only being read, and an overlay made in this transaction must not stay.
                self.connection.rollback()
            return result

    def _storage_error(self, error: sa.exc.DBAPIError) -> StorageError:
        return StorageError(f"Cannot use the buffer {self.name}: {first_line(error.orig)}")


def _upgrade(db: Database) -> None:
    db.lock_exclusively()
    if migrations.stored_format(db.connection) not in (None, FORMAT):  # Another process may have just upgraded it.
        migrations.check_no_live_workers(db.connection, db.name)
    migrations.upgrade(db.connection)
