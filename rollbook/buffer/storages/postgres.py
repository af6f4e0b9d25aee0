"""The PostgreSQL storage, which several machines can share.

No lock or temporary table outlives its transaction, so the storage also works behind a connection pooler.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import unquote

import psycopg
import sqlalchemy as sa
from psycopg.types.string import TextLoader

from rollbook.buffer.schema import Row, groups
from rollbook.buffer.storages.base import Cursor
from rollbook.buffer.storages.database import Database
from rollbook.buffer.storages.postgres_connection import BatchingConnection
from rollbook.errors import ConfigError, StorageError, first_line, hide_passwords

_LOCK = "SELECT pg_advisory_xact_lock(hashtext('rollbook'), hashtext(current_schema()))"
_TYPE_NAMES: dict[type, str] = {
    sa.SmallInteger: "int2",
    sa.Integer: "int4",
    sa.BigInteger: "int8",
    sa.Double: "float8",
    sa.Text: "text",
    sa.LargeBinary: "bytea",
}
_COLUMNS = ", ".join(groups.c.keys()[1:])
_INSERT_GROUPS = sa.text(
    f"INSERT INTO groups ({_COLUMNS}) SELECT {_COLUMNS} FROM json_populate_recordset(NULL::groups, :rows) "
    "ON CONFLICT (id) DO NOTHING RETURNING id, seq"
)
# With these options, the client notices within a minute that the server has vanished.
_CONNECTION_OPTIONS = {
    "connect_timeout": "10",
    "keepalives_idle": "20",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
# These are connection errors, deadlocks and shutdowns, and the server's `lock_timeout` and `statement_timeout`.
_TRANSIENT_CODES = ("08", "40", "57P", "55P03", "57014")


class PostgresStorage(Database):
    def __init__(self, url: str, read_only: bool = False) -> None:
        parsed = _parse_url(url)
        address = parsed.set(drivername="postgresql+psycopg", query={**_CONNECTION_OPTIONS, **parsed.query})
        engine = sa.create_engine(address, poolclass=sa.NullPool, client_encoding="utf8")
        sa.event.listen(engine, "do_connect", _connect)
        self._holds_lock = False
        super().__init__(engine, hide_passwords(unquote(parsed.set(query={}).render_as_string())), read_only)

    @contextmanager
    def query(self, sql: str) -> Iterator[Cursor]:
        arguments = self._engine.dialect.create_connect_args(self._engine.url)[1]
        try:
            # The transaction never ends, so a pooler discards the session and whatever the query has done to it.
            with closing(psycopg.connect(**arguments, prepare_threshold=None)) as connection:
                connection.execute(f"{self.overlay};SET TRANSACTION READ ONLY".encode())
                connection.adapters.register_loader("jsonb", TextLoader)  # `info` is text on every storage.
                with connection.cursor("rollbook") as cursor:  # A named cursor streams, and accepts only one SELECT.
                    cursor.execute(sql.encode())
                    yield [column.name for column in cursor.description or ()], cursor
        except psycopg.Error as error:
            raise StorageError(f"SQL: {first_line(error)}. Queries are read-only: one SELECT.") from error

    def lock_exclusively(self) -> None:
        if not self._holds_lock:
            self.lock_for_later_statements()
            self.driver.send_deferred()

    def lock_for_later_statements(self) -> None:
        if not self._holds_lock:
            self.driver.defer(_LOCK)
            self._holds_lock = True

    def execute_many(self, statement: sa.ClauseElement, rows: Sequence[Row]) -> None:
        for row in rows:
            self.driver.defer(*self._bind(statement, row))

    def insert_rows(self, table: sa.Table, rows: Sequence[tuple[object, ...]]) -> None:
        if len(rows) == 1:  # COPY takes a second round trip.
            self.driver.execute(f"INSERT INTO {table.name} VALUES ({', '.join(['%s'] * len(table.c))})", rows[0])
            return
        with self.driver.cursor() as cursor, cursor.copy(f"COPY {table.name} FROM STDIN (FORMAT binary)") as copy:
            copy.set_types([_TYPE_NAMES[type(column.type)] for column in table.c])
            for row in rows:
                copy.write_row(row)

    def insert_groups(self, rows: Sequence[Row]) -> dict[str, int]:
        return dict(self.fetch(_INSERT_GROUPS, rows=json.dumps(rows)))

    def _begin(self, writes: bool, durable: bool) -> None:
        self._holds_lock = False
        self.driver.begin()
        if self.overlay:
            self.driver.defer(self.overlay)
        if not durable:
            self.driver.defer("SET LOCAL synchronous_commit = off")

    def _rows_of(self, cursor: psycopg.Cursor[Any]) -> list[tuple[Any, ...]]:
        return [] if cursor.rownumber is None else cursor.fetchall()  # `description` is slow to build.

    def _is_transient(self, error: sa.exc.DBAPIError) -> bool:
        code = getattr(error.orig, "sqlstate", None) or ""
        unreachable = isinstance(error.orig, psycopg.OperationalError) and not code
        return error.connection_invalidated or unreachable or code.startswith(_TRANSIENT_CODES)


def _connect(
    _dialect: object, _record: object, arguments: Sequence[str], options: dict[str, Any]
) -> BatchingConnection:
    connection = BatchingConnection.connect(*arguments, **options)
    connection.set_up()
    return connection


def _parse_url(url: str) -> sa.URL:
    """Parse a PostgreSQL URL, and reject one whose password contains an unescaped `@`.

    The rest of such a password would be taken for the host or the database, and so be sent out and quoted in errors.
    """
    try:
        parsed = sa.make_url(url)
    except (ValueError, sa.exc.ArgumentError):  # The error may quote the password, so it is not kept as the cause.
        parsed = None
    after_password = url.partition("://")[2].partition(":")[2].partition("@")[2] if parsed and parsed.password else ""
    if parsed is None or "@" in f"{parsed.host}{parsed.database}{after_password}":
        raise ConfigError(
            "Write the buffer's URL as postgresql://user:password@host:port/database, and any other @ in it as %40."
        )
    return parsed
