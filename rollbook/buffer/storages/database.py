"""A storage that is an SQL database. Transactions receive it, with a transaction open."""

import importlib
import json
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from rollbook.buffer import migrations, serialization
from rollbook.buffer.schema import FORMAT
from rollbook.buffer.storages.base import Storage, T
from rollbook.errors import StorageError
from rollbook.experience import Experience, Group
from rollbook.utils.polling import Poller

RETRY_SECONDS = 120.0


class Database(Storage):
    connection: sa.Connection
    driver: Any  # the same connection, as sqlite3 or psycopg has it
    retrying = False  # whether an earlier try of the running transaction may have committed unseen

    def __init__(self, engine: sa.Engine, name: str, read_only: bool) -> None:
        self.name, self.dialect = name, engine.dialect.name
        self._engine, self._lock = engine, threading.RLock()
        self._prepared: dict[sa.ClauseElement, tuple[str, Any, list[str] | None]] = {}
        try:
            self.connection = engine.connect()
        except sa.exc.DBAPIError as error:
            raise self._failure(error) from error
        try:
            if self.read(lambda db: migrations.stored_format(db.connection)) != FORMAT:
                if read_only:
                    raise StorageError(f"{name} holds no Rollbook buffer.")
                self.write(_upgrade)
        except BaseException:
            self.close()
            raise

    def write(self, transaction: Callable[..., T], *arguments: Any, durable: bool = True) -> T:
        return self._run(transaction, arguments, writes=True, durable=durable)

    def read(self, transaction: Callable[..., T], *arguments: Any) -> T:
        return self._run(transaction, arguments, writes=False, durable=True)

    def close(self) -> None:
        with self._lock:
            self.connection.close()
            self._engine.dispose()

    def execute(self, statement: sa.Executable, parameters: Any = None) -> "sa.CursorResult[*tuple[Any, ...]]":
        return self.connection.execute(statement, parameters)

    def fetch(self, statement: sa.ClauseElement, **parameters: Any) -> list[tuple[Any, ...]]:
        """Run a module-level statement straight on the driver, and return its rows as tuples.

        Put, lease and ack use this: SQLAlchemy's work on each call would be a tenth of their time.
        """
        if (prepared := self._prepared.get(statement)) is None:
            compiled: Any = statement.compile(self._engine)
            prepared = self._prepared[statement] = compiled.string, compiled.params, compiled.positiontup
        text, values, order = prepared
        values = values | parameters
        if order is not None:  # SQLite, which takes a list as JSON
            values = [json.dumps(value) if isinstance(value, list) else value for value in map(values.get, order)]
        cursor = self.driver.execute(text, values)
        return cursor.fetchall() if cursor.description else []

    def upsert(self, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        """Insert rows, replacing those with the same primary key."""
        if rows:
            # Only the dialect in use: importing PostgreSQL's would add a tenth to the time of `rollbook status`.
            insert = importlib.import_module(f"sqlalchemy.dialects.{self.dialect}").insert(table)
            rest = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
            self.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=rest), rows)

    def pack(self, groups: Sequence[tuple[int, Group]]) -> list[bytes]:
        """For each new group and its seq, the bytes from which `unpack` will rebuild its records."""
        return [serialization.pack(group.experiences) for _, group in groups]

    def unpack(self, data: bytes, texts: Sequence[tuple[str, str]]) -> list[Experience]:
        return serialization.unpack(data, texts)

    def reclaim(self) -> None:
        """Free what `pack` put outside the database for groups that no longer have a payload."""

    @abstractmethod
    def serialize(self) -> None:
        """From here to its end, this transaction runs alone among those that call this."""

    @abstractmethod
    def insert_rows(self, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
        """Insert tuples that follow the table's columns, by the quickest way that the database has."""

    @abstractmethod
    def insert_groups(self, rows: Sequence[dict[str, Any]]) -> dict[str, int]:
        """Insert rows of `groups` in order, and return the seq of each id that no other writer has just taken."""

    @abstractmethod
    def _begin(self, writes: bool, durable: bool) -> None: ...

    @abstractmethod
    def _passing(self, error: sa.exc.DBAPIError) -> bool:
        """Whether the same transaction may succeed in a moment."""

    def _run(self, transaction: Callable[..., T], arguments: tuple[Any, ...], writes: bool, durable: bool) -> T:
        with self._lock:
            if self.connection.closed:
                raise StorageError(f"The buffer {self.name} is closed.")
            wait, self.retrying = Poller(RETRY_SECONDS), False
            while True:
                try:
                    with self.connection.begin():
                        self.driver = self.connection.connection.driver_connection
                        try:
                            self._begin(writes, durable)
                            return transaction(self, *arguments)
                        except self._engine.dialect.loaded_dbapi.Error as error:  # from `driver`, past SQLAlchemy
                            if lost := getattr(self.driver, "closed", False):
                                self.connection.invalidate()
                            raise sa.exc.DBAPIError(None, None, error, connection_invalidated=lost) from error
                except sa.exc.DBAPIError as error:
                    if wait.over or not self._passing(error):
                        raise self._failure(error) from error
                    self.retrying |= error.connection_invalidated
                    wait.sleep(f"{self.name}: {first_line(error.orig)}")

    def _failure(self, error: sa.exc.DBAPIError) -> StorageError:
        return StorageError(f"Cannot use the buffer {self.name}: {first_line(error.orig)}")


def first_line(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0]


def _upgrade(db: Database) -> None:
    db.serialize()
    migrations.upgrade(db.connection)
