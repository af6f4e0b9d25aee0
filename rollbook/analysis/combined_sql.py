"""Query several runs at once. Each view gains a `run` column, and holds the rows of all the runs.

The runs may be on different storages, so the columns that the query reads are copied to a temporary SQLite database.
"""

import contextlib
import datetime
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rollbook.analysis.result_files import json_value
from rollbook.analysis.runs import StoredRun
from rollbook.analysis.views import VIEWS
from rollbook.buffer.storages.base import Cursor
from rollbook.buffer.storages.sqlite import SqliteStorage, read_only_query


def query_runs(runs: Sequence[StoredRun], sql: str) -> contextlib.AbstractContextManager[Cursor]:
    return read_only_query(lambda: _combine(runs, sql), sql)


def _combine(runs: Sequence[StoredRun], sql: str) -> sqlite3.Connection:
    connection = sqlite3.connect("")  # This database spills to a temporary file, which closing it deletes.
    _create_tables(connection)
    for view, columns_read in _columns_read(connection, sql).items():
        names = [name for name in VIEWS[view][1] if name in columns_read]
        insert = f"INSERT INTO {view} ({', '.join(['run', *names])}) VALUES (?{', ?' * len(names)})"
        for run in runs:
            with run.open() as storage, storage.query(f"SELECT {', '.join(['1', *names])} FROM {view}") as (_, rows):
                connection.executemany(insert, ((run.name, *map(_sqlite_value, row[1:])) for row in rows))
    connection.commit()
    return connection


def _create_tables(connection: sqlite3.Connection) -> None:
    """Copy the views of an empty buffer. Their columns' types decide comparisons such as `answer = 50`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "empty.db")
        SqliteStorage(path).close()
        connection.execute("ATTACH ? AS empty", [str(path)])
        for view in VIEWS:
            connection.execute(f"CREATE TABLE main.{view} AS SELECT CAST(NULL AS TEXT) AS run, * FROM empty.{view}")
        connection.execute("DETACH empty")


def _columns_read(connection: sqlite3.Connection, sql: str) -> dict[str, set[str]]:
    """Compile the statement without running it, and return the columns that it reads from each view."""
    columns: dict[str, set[str]] = defaultdict(set)

    def note_read(action: int, table: str | None, column: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ and table and table.lower() in VIEWS:
            columns[table.lower()].add(column or "")
        return sqlite3.SQLITE_OK

    connection.set_authorizer(note_read)
    with contextlib.suppress(sqlite3.Error):  # Running the statement reports its errors.
        connection.execute(f"EXPLAIN {sql}").close()
    connection.set_authorizer(None)
    # SQLite does not report the columns that USING and NATURAL JOIN compare, nor a view that only they read.
    words = set(sql.lower().translate(str.maketrans('(),;"`[]', " " * 8)).split())
    if words & {"using", "natural"}:
        for view in words & VIEWS.keys():
            columns[view] |= set(VIEWS[view][1]) if "natural" in words else words
    return columns


def _sqlite_value(value: object) -> object:
    if isinstance(value, datetime.datetime):
        return value.astimezone(datetime.UTC).replace(tzinfo=None).isoformat(" ", "milliseconds")
    return value if isinstance(value, float) else json_value(value)
