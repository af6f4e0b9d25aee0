"""What the SQL storages have in common: running a transaction, retrying it, and executing its statements."""

import importlib
import json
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

RETRY_SECONDS = 120.0


class Database(Storage):
    """A storage that is an SQL database. It passes itself to each transaction function, with a transaction open."""

    connection: sa.Connection
    driver: Any  # The sqlite3 or psycopg connection underneath `connection`.
    retrying = False  # Whether an earlier attempt at this transaction may have committed before its connection broke.
    _overlay = ""  # The script that each connection runs first, if a buffer of an earlier format is open for reading.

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
                self._overlay = migrations.overlay(engine.dialect)
                self.read(lambda db: db._apply_overlay(db.driver))
                sa.event.listen(engine, "connect", lambda driver, _: self._apply_overlay(driver))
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

        Put, lease and ack use this, because SQLAlchemy's overhead would be a tenth of their time.
        """
        if statement not in self._compiled:
            compiled: Any = statement.compile(self._engine)
            self._compiled[statement] = compiled.string, compiled.params, compiled.positiontup
        sql, defaults, positional_names = self._compiled[statement]
        values: Any = defaults | parameters
        if positional_names is not None:  # SQLite takes its parameters by position, and a list as JSON.
            values = [
                json.dumps(value) if isinstance(value, list) else value for value in map(values.get, positional_names)
            ]
        cursor = self.driver.execute(sql, values)
        return cursor.fetchall() if cursor.description else []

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

    @abstractmethod
    def insert_rows(self, table: sa.Table, rows: Sequence[tuple[object, ...]]) -> None:
        """Insert tuples whose values are in the order of the table's columns, as fast as the database allows."""

    @abstractmethod
    def insert_groups(self, rows: Sequence[Row]) -> dict[str, int]:
        """Insert rows into `groups` in order, and return their primary keys by id. A missing column is null.

        An id that another writer has just inserted is skipped.
        """

    @abstractmethod
    def _apply_overlay(self, driver: Any) -> None:
        """Run `_overlay` on a connection, and commit it."""

    @abstractmethod
    def _begin(self, writes: bool, durable: bool) -> None: ...

    @abstractmethod
    def _is_transient(self, error: sa.exc.DBAPIError) -> bool:
        """Return whether the failed transaction may succeed if it is retried."""

    def _run(self, transaction: Callable[..., T], arguments: tuple[object, ...], writes: bool, durable: bool) -> T:
        with self._lock:
            if self.connection.closed:
                raise StorageError(f"The buffer {self.name} is closed.")
            poller = Poller(RETRY_SECONDS)
            self.retrying = False
            while True:
                try:
                    with self.connection.begin():
                        self.driver = self.connection.connection.driver_connection
                        try:
                            self._begin(writes, durable)
                            return transaction(self, *arguments)
                        except self._engine.dialect.loaded_dbapi.Error as error:  # `driver` bypasses SQLAlchemy.
                            if is_closed := getattr(self.driver, "closed", False):
                                self.connection.invalidate()
                            raise sa.exc.DBAPIError(None, None, error, connection_invalidated=is_closed) from error
                except sa.exc.DBAPIError as error:
                    if poller.expired or not self._is_transient(error):
                        raise self._storage_error(error) from error
                    self.retrying |= error.connection_invalidated
                    poller.sleep(f"{self.name}: {first_line(error.orig)}")

    def _storage_error(self, error: sa.exc.DBAPIError) -> StorageError:
        return StorageError(f"Cannot use the buffer {self.name}: {first_line(error.orig)}")


def _upgrade(db: Database) -> None:
    db.lock_exclusively()
    if migrations.stored_format(db.connection) not in (None, FORMAT):  # Another process may have just upgraded it.
        migrations.check_no_live_workers(db.connection, db.name)
    migrations.upgrade(db.connection)
