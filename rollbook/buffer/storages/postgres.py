"""The PostgreSQL storage, which several machines can share."""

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
from rollbook.errors import ConfigError, StorageError, first_line, hide_passwords

_LOCK = sa.text("SELECT pg_advisory_xact_lock(hashtext('rollbook'), hashtext(current_schema()))")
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
# A client that vanishes during a transaction must not keep its locks for the hours that TCP would take to notice.
_SESSION_SETTINGS = """
    SET idle_in_transaction_session_timeout = '60s'; SET tcp_user_timeout = '60s';
    SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3; SET jit = off
"""
# Every transaction is written to use an index. Plans made while the tables are new and small would scan them instead.
_SESSION_SETTINGS += "; SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off"


class PostgresStorage(Database):
    def __init__(self, url: str, read_only: bool = False) -> None:
        parsed = _parse_url(url)
        address = parsed.set(drivername="postgresql+psycopg", query={**_CONNECTION_OPTIONS, **parsed.query})
        engine = sa.create_engine(address, poolclass=sa.NullPool, client_encoding="utf8")
        sa.event.listen(engine, "connect", _set_up_session)
        super().__init__(engine, hide_passwords(unquote(parsed.set(query={}).render_as_string())), read_only)

    @contextmanager
    def query(self, sql: str) -> Iterator[Cursor]:
        arguments = self._engine.dialect.create_connect_args(self._engine.url)[1]
        try:
            with closing(psycopg.connect(**arguments)) as connection:
                self._apply_overlay(connection)
                connection.read_only = True
                connection.adapters.register_loader("jsonb", TextLoader)  # `info` is text on every storage.
                with connection.cursor("rollbook") as cursor:  # A named cursor streams, and accepts only one SELECT.
                    cursor.execute(sql.encode())
                    yield [column.name for column in cursor.description or ()], cursor
        except psycopg.Error as error:
            raise StorageError(f"SQL: {first_line(error)}. Queries are read-only: one SELECT.") from error

    def lock_exclusively(self) -> None:
        self.execute(_LOCK)

    def insert_rows(self, table: sa.Table, rows: Sequence[tuple[object, ...]]) -> None:
        with self.driver.cursor() as cursor, cursor.copy(f"COPY {table.name} FROM STDIN (FORMAT binary)") as copy:
            copy.set_types([_TYPE_NAMES[type(column.type)] for column in table.c])
            for row in rows:
                copy.write_row(row)

    def insert_groups(self, rows: Sequence[Row]) -> dict[str, int]:
        return dict(self.fetch(_INSERT_GROUPS, rows=json.dumps(rows)))

    def _apply_overlay(self, driver: psycopg.Connection[Any]) -> None:
        if self._overlay:
            driver.cursor().execute(self._overlay.encode(), binary=False)
            driver.commit()

    def _begin(self, writes: bool, durable: bool) -> None:
        if not durable:
            self.driver.execute("SET LOCAL synchronous_commit = off")

    def _is_transient(self, error: sa.exc.DBAPIError) -> bool:
        code = getattr(error.orig, "sqlstate", None) or ""
        unreachable = isinstance(error.orig, psycopg.OperationalError) and not code
        return error.connection_invalidated or unreachable or code.startswith(("08", "40", "57P"))


class _BinaryCursor(psycopg.Cursor[Any]):
    """A cursor that receives results in binary. In text format, payloads would be sent in hexadecimal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.format = psycopg.pq.Format.BINARY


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


def _set_up_session(connection: psycopg.Connection[Any], _: object) -> None:
    connection.execute(_SESSION_SETTINGS)
    connection.commit()
    connection.cursor_factory = _BinaryCursor
