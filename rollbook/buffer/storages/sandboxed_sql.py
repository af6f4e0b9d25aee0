"""Run the SQL that is typed into the web viewer. It is read-only, limited in time and rows, and cannot read files."""

import itertools
import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, cast

from rollbook.buffer.storages.base import Cursor, Storage
from rollbook.buffer.storages.database import Database
from rollbook.buffer.storages.sqlite import check_quoted_names
from rollbook.errors import StorageError

MAX_VALUE_BYTES = 2 * 2**20  # SQLite does not check the deadline during a function call, so values are limited.
MAX_COLUMNS = 200

Table = tuple[list[str], list[list[Any]]]  # The column names and the rows.
Select = Callable[[str, int], Table]  # It takes a statement and the maximum number of rows to return.

# A PostgreSQL superuser can read any file on the server, and can undo SET ROLE during a query. The role cannot
# change inside a SECURITY DEFINER function, so the statement runs in such a function, owned by an unprivileged role.
_CREATE_SANDBOX = """
CREATE FUNCTION pg_temp.sandboxed(statement text, max_rows integer) RETURNS TABLE (names text[], texts text[])
LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE result_row record;
BEGIN
    FOR result_row IN EXECUTE statement LOOP
        SELECT array_agg(key), array_agg(value::text) INTO names, texts FROM json_each(to_json(result_row));
        RETURN NEXT;
        max_rows := max_rows - 1;
        EXIT WHEN max_rows = 0;
    END LOOP;
END $$
"""
_CAN_ACCESS_FILES = """
SELECT bool_or(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc
WHERE proname IN ('pg_read_file', 'pg_read_binary_file', 'pg_ls_dir', 'pg_stat_file', 'lo_import', 'lo_export')
"""


@contextmanager
def sandboxed_queries(storage: Storage, seconds: float, max_characters: int) -> Iterator[Select]:
    """Yield a function that runs a statement for at most `seconds`, and truncates text values to `max_characters`."""

    def truncate(value: object) -> object:
        value = value.hex() if isinstance(value, bytes) else value
        return f"{value[:max_characters]}…" if isinstance(value, str) and len(value) > max_characters else value

    with _sandbox(storage, seconds) as execute:

        def select(sql: str, max_rows: int) -> Table:
            with execute(sql, max_rows) as (columns, rows):
                return columns, [[truncate(value) for value in row] for row in itertools.islice(rows, max_rows)]

        yield select


@contextmanager
def sandboxed_cursor(storage: Storage, sql: str, seconds: float) -> Iterator[Cursor]:
    """Stream the whole result of one statement. Reading it must end within `seconds`."""
    with _sandbox(storage, seconds) as execute, execute(sql, None) as cursor:
        yield cursor


@contextmanager
def _sandbox(storage: Storage, seconds: float) -> Iterator[Callable[[str, int | None], AbstractContextManager[Cursor]]]:
    with storage.query("SELECT 1") as (_, cursor):
        connection = cursor.connection  # type: ignore[attr-defined]  # It is read-only, and nothing else uses it.
        on_sqlite = isinstance(connection, sqlite3.Connection)
        if not on_sqlite:
            cursor.close()  # type: ignore[attr-defined]
            _create_postgres_sandbox(connection, cast(Database, storage).overlay, seconds)

        @contextmanager
        def execute(sql: str, max_rows: int | None) -> Iterator[Cursor]:
            if "\0" in sql:
                raise StorageError("SQL: the statement holds a NUL character.")
            if not sql.replace(";", "").strip():
                raise StorageError("The query is empty. Write one SELECT.")
            deadline = time.monotonic() + seconds
            try:
                if on_sqlite:
                    yield _select_on_sqlite(connection, sql, deadline)
                else:
                    with _select_on_postgres(connection, sql, max_rows) as result:
                        yield result
            except UnicodeError as error:
                raise StorageError("SQL: the statement is not valid Unicode.") from error
            except Exception as error:
                if time.monotonic() < deadline:
                    raise
                raise StorageError(
                    f"The query was stopped after {seconds:g} s. `rollbook sql` has no limit."
                ) from error

        yield execute


def _select_on_sqlite(connection: sqlite3.Connection, sql: str, deadline: float) -> Cursor:
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, MAX_COLUMNS)
    connection.set_progress_handler(lambda: time.monotonic() >= deadline, 1000)
    check_quoted_names(connection, sql)
    cursor = connection.execute(sql)
    if cursor.description is None:  # A comment, or `DROP TABLE IF EXISTS` of a missing table, runs and does nothing.
        raise StorageError("Queries are read-only: one SELECT.")
    return [column[0] for column in cursor.description], cursor


def _create_postgres_sandbox(connection: Any, overlay: str, seconds: float) -> None:
    """Begin the one transaction that all statements run in. It never commits, so a pooled session keeps nothing."""
    connection.rollback()
    connection.execute(f"{overlay};{_CREATE_SANDBOX}".encode())
    if connection.execute(_CAN_ACCESS_FILES).fetchone()[0]:
        connection.execute("ALTER FUNCTION pg_temp.sandboxed OWNER TO pg_read_all_data")
    connection.execute(f"SET LOCAL statement_timeout = {round(seconds * 1000)}; SET LOCAL jit = off")
    connection.execute("SET TRANSACTION READ ONLY; SAVEPOINT untouched")


@contextmanager
def _select_on_postgres(connection: Any, sql: str, max_rows: int | None) -> Iterator[Cursor]:
    call = "SELECT * FROM pg_temp.sandboxed(%s, %s::integer)"
    with closing(connection.cursor().stream(call, [sql, max_rows])) as results:
        first = list(itertools.islice(results, 1))
        rows = (
            [text if text[0] in "{[" else json.loads(text) for text in texts or ()]
            for _, texts in itertools.chain(first, results)
        )
        yield (first and first[0][0]) or [], rows
    connection.execute("ROLLBACK TO untouched")
