"""SQL from a web page: read-only as every query is, and also bounded in time and rows, and kept from files."""

import itertools
import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rollbook.buffer.storages.base import Storage
from rollbook.errors import StorageError

MAX_VALUE_BYTES = 2 * 2**20  # on SQLite, whose clock is not consulted inside one function call
MAX_COLUMNS = 200

Table = tuple[list[str], list[list[Any]]]
Select = Callable[[str, int], Table]  # a statement, and the most rows to return

# A superuser may read any file of the server's, and may undo SET ROLE in mid-query. Inside a SECURITY DEFINER
# function the role cannot change, so the statement runs in one that belongs to a role without those powers.
_FENCE = """
CREATE FUNCTION pg_temp.fenced(statement text, most integer) RETURNS TABLE (names text[], texts text[])
LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE found_row record;
BEGIN
    FOR found_row IN EXECUTE statement LOOP
        SELECT array_agg(key), array_agg(value::text) INTO names, texts FROM json_each(to_json(found_row));
        RETURN NEXT;
        most := most - 1;
        EXIT WHEN most = 0;
    END LOOP;
END $$
"""
_MAY_REACH_FILES = """
SELECT bool_or(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc
WHERE proname IN ('pg_read_file', 'pg_read_binary_file', 'pg_ls_dir', 'pg_stat_file', 'lo_import', 'lo_export')
"""


@contextmanager
def sandboxed_queries(storage: Storage, seconds: float, most_characters: int) -> Iterator[Select]:
    """A way to run statements, each for `seconds` at most. Longer text values come back cut, with an ellipsis."""

    def cut(value: Any) -> Any:
        value = value.hex() if isinstance(value, bytes) else value
        return f"{value[:most_characters]}…" if isinstance(value, str) and len(value) > most_characters else value

    with storage.query("SELECT 1") as (_, cursor):
        connection = cursor.connection  # type: ignore[attr-defined]  # this query's own, and read-only already
        on_sqlite = isinstance(connection, sqlite3.Connection)
        if not on_sqlite:
            cursor.close()  # type: ignore[attr-defined]
            _fence_postgres(connection, seconds)

        def select(sql: str, most: int) -> Table:
            deadline = time.monotonic() + seconds
            try:
                if "\0" in sql:
                    raise StorageError("SQL: the statement holds a NUL character.")
                if on_sqlite:
                    columns, rows = _on_sqlite(connection, sql, deadline)
                else:
                    columns, rows = _on_postgres(connection, sql, most)
                return columns, [[cut(value) for value in row] for row in itertools.islice(rows, most)]
            except UnicodeError as error:
                raise StorageError("SQL: the statement is not valid Unicode.") from error
            except Exception as error:
                if time.monotonic() < deadline:
                    raise
                stopped = f"The query was stopped after {seconds:g} s. `rollbook sql` has no limit."
                raise StorageError(stopped) from error

        yield select


def _on_sqlite(connection: sqlite3.Connection, sql: str, deadline: float) -> tuple[list[str], Any]:
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, MAX_COLUMNS)
    connection.set_progress_handler(lambda: time.monotonic() >= deadline, 1000)
    cursor = connection.execute(sql)
    return [column[0] for column in cursor.description or ()], cursor


def _fence_postgres(connection: Any, seconds: float) -> None:
    connection.rollback()
    connection.read_only = False
    connection.execute(_FENCE)
    if connection.execute(_MAY_REACH_FILES).fetchone()[0]:
        connection.execute("ALTER FUNCTION pg_temp.fenced OWNER TO pg_read_all_data")
    connection.execute(f"SET statement_timeout = {round(seconds * 1000)}; SET jit = off")
    connection.commit()
    connection.read_only = True


def _on_postgres(connection: Any, sql: str, most: int) -> tuple[list[str], Any]:
    found = connection.execute("SELECT * FROM pg_temp.fenced(%s, %s::integer)", [sql, most]).fetchall()
    connection.rollback()
    rows = [[text if text[0] in "{[" else json.loads(text) for text in texts or ()] for _, texts in found]
    return (found and found[0][0]) or [], rows
