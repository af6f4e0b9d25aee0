"""A buffer of format 1 is read as it is, and is migrated whole or not at all."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa

from rollbook import RollbookError, open_buffer
from rollbook.buffer import read
from rollbook.buffer.migrations.versions.format_2 import VIEWS
from rollbook.buffer.storages import connect, database_file
from rollbook.buffer.storages.sandboxed_sql import sandboxed_queries
from rollbook.coordinator.workers import Identity
from rollbook.experience import WrittenGroup
from tests.analysis.stories import query
from tests.conftest import DURABLE
from tests.project import forks

# This turns the archive's five groups into what explorers, `trainer.expert` and an outside reader would have left.
AS_A_RUN = """
UPDATE groups SET id = 'easy-1:10:0', task_number = 0, attempt = 0, state = 6 WHERE seq = 1;
DELETE FROM records WHERE group_seq = 1;
UPDATE groups SET id = 'easy-1:10:1', task_number = 1, attempt = 0 WHERE seq = 2;
UPDATE groups SET id = 'easy-1:10:1~1', task_number = 1, attempt = 1, policy_version = 2 WHERE seq = 3;
UPDATE records SET raw_reward = NULL WHERE id = 300002;
UPDATE records SET raw_reward = -2 WHERE id = 300000;
UPDATE groups SET id = 'expert:7:0' WHERE seq = 4;
UPDATE records SET task_id = 'expert:7' WHERE group_seq = 4;
UPDATE groups SET id = 'mine:5' WHERE seq = 5;
UPDATE run_state SET value = '{"trainer.expert": {"warmup_steps": 1}}' WHERE key = 'trainer_settings';
INSERT INTO acks VALUES (4, 2, 'outside', 0), (5, 50, 'outside', 0);
INSERT INTO uses VALUES (4, 0, 500000, NULL), (5, 0, 500001, NULL)
"""


def execute(url, script):
    """Run SQL on the tables without opening them as a buffer, and return the rows of the last statement."""
    file = database_file(url)
    with closing(sqlite3.connect(file) if file else psycopg.connect(url)) as connection:
        for statement in script.split(";"):
            cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else []
        connection.commit()
    return rows


def stored_format(url):
    return execute(url, "SELECT version_num FROM rollbook_format")[0][0]


def contents(url):
    """Return everything that a reader can get from a buffer."""
    views = {name: sorted(query(url, f"SELECT * FROM {name}"), key=repr) for name in (*VIEWS, "metrics", "failures")}
    with closing(connect(url, read_only=True)) as storage:
        return views | {"groups": [stored for page in read.pages(storage) for stored in page]}


@pytest.mark.parametrize("storage", DURABLE)
def test_a_reader_sees_format_1_as_the_migration_leaves_it(old_url):
    execute(old_url, AS_A_RUN)
    before = contents(old_url)
    assert stored_format(old_url) == "1"
    open_buffer(old_url).close()
    assert stored_format(old_url) == "2"
    assert contents(old_url) == before

    origins = {row["group_id"]: (row["source"], row["written"]) for row in before["experiences"]}
    assert origins == {
        "easy-1:10:1": ("easy-1", False),
        "easy-1:10:1~1": ("easy-1", False),
        "expert:7:0": ("expert", True),
        "mine:5": (None, False),
    }
    assert [type(stored.group) is WrittenGroup for stored in before["groups"]] == [False, False, False, True, False]
    history = [row | {"rewards": json.loads(row["rewards"] or "null")} for row in before["task_history"]]
    assert [tuple(row.values()) for row in history] == [
        (0, "easy-1:10", 0, 0, None, None),
        (1, "easy-1:10", 1, 2, [-2, 1, None, 9], 1.5),
    ]
    assert {row["step"] for row in before["training_log"] if row["group_id"] == "mine:5"} == {2, 50}
    assert execute(old_url, "SELECT id FROM acks WHERE step IS NOT NULL ORDER BY id") == [(1,), (2,), (3,)]


@pytest.mark.parametrize("storage", ["sqlite", "postgresql"])
@pytest.mark.parametrize(
    "evidence",
    [
        "INSERT INTO measurements VALUES (5, 'train/loss', 0)",
        """UPDATE run_state SET value = '{"version": 4}' WHERE key = 'published'""",
    ],
)
def test_an_outside_step_that_the_earlier_release_trained_stays_in_the_log(old_url, evidence):
    outside_acks = "INSERT INTO acks VALUES (4, 4, 'outside', 0), (5, 6, 'outside', 0), (6, 0, 'outside', 0)"
    execute(old_url, f"{outside_acks}; {evidence}")
    open_buffer(old_url).close()
    assert execute(old_url, "SELECT step, outside_step FROM acks WHERE id > 3 ORDER BY id") == [
        (4, None),
        (None, 6),
        (None, 0),
    ]


@pytest.mark.parametrize("storage", ["sqlite"])
def test_the_schema_has_no_operator_that_sqlite_3_37_lacks(old_url):
    open_buffer(old_url).close()
    assert execute(old_url, "SELECT name FROM sqlite_master WHERE sql LIKE '%->%'") == []


@pytest.mark.parametrize("storage", DURABLE)
def test_the_reading_commands_leave_format_1_as_it_is(old_url, rollbook, tmp_path):
    assert "20" in rollbook("sql", old_url, "SELECT count(*) FROM experiences WHERE source IS NULL").out
    assert json.loads(rollbook("status", old_url, "--json").out)["step"] == 3
    assert "game 1" in rollbook("show", old_url, "game 1").out
    assert isinstance(json.loads(rollbook("doctor", old_url, "--json", expect=None).out), list)
    rollbook("export", old_url, tmp_path / "records.jsonl")
    assert len((tmp_path / "records.jsonl").read_text().splitlines()) == 20
    rollbook("apply", old_url, "operators=[drop_truncated]", "--into", tmp_path / "applied")
    assert len(query(tmp_path / "applied", "SELECT id FROM experiences")) == 20
    with closing(connect(old_url, read_only=True)) as storage, sandboxed_queries(storage, 10, 100) as select:
        assert select("SELECT count(*) - count(source) FROM experiences", 1)[1] == [[20]]
    assert stored_format(old_url) == "1"


@pytest.mark.parametrize("storage", DURABLE)
@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_the_migration_waits_for_the_workers_of_an_earlier_release(old_url, where):
    identity = astuple(Identity.of_this_process("old", "explorer"))
    identity = identity if where == "here" else ("old", "explorer", "elsewhere", os.getpid(), 0.0)
    execute(old_url, f"INSERT INTO workers VALUES {(*identity, 1e10, 'generating', 0)}")
    with pytest.raises(RollbookError, match=f"still using it: explorer {os.getpid()} on .*Nothing was changed"):
        open_buffer(old_url)
    assert stored_format(old_url) == "1"

    execute(old_url, f"UPDATE workers SET {'process_start = -10' if where == 'here' else 'heartbeat = 0'}")
    open_buffer(old_url).close()
    assert stored_format(old_url) == "2"


@pytest.mark.parametrize("storage", ["sqlite"])
def test_reading_one_step_of_the_log_does_not_scan_it(old_url):
    lookups = (
        "SELECT * FROM training_log WHERE step = 2",
        "SELECT record_id FROM uses JOIN acks ON acks.id = uses.ack WHERE acks.step BETWEEN 2 AND 3",
    )
    for _format in (1, 2):
        for sql in lookups:
            plan = [row["detail"] for row in query(old_url, f"EXPLAIN QUERY PLAN {sql}")]
            assert not {"SCAN u", "SCAN uses"} & set(plan), plan
        open_buffer(old_url).close()


def migrate(url, as_queue, killed_after=None):
    @sa.event.listens_for(sa.Engine, "after_cursor_execute")
    def kill(connection, _cursor, statement, *_):
        if killed_after and statement.startswith(killed_after) and (restored or not as_queue):
            os.kill(os.getpid(), signal.SIGKILL)

    restored = False
    with closing(connect("queue://migrated" if as_queue else url)) as storage:
        restored, snapshot = True, database_file(url) or Path()
        storage.restore(snapshot)
        storage.save(snapshot)


@pytest.mark.slow
def test_a_kill_during_the_migration_loses_nothing(storage, old_url):
    execute(old_url, AS_A_RUN)
    before = contents(old_url)
    for statement in ("UPDATE acks", "UPDATE rollbook_format", None):
        process = forks.Process(target=migrate, args=(old_url, storage == "queue", statement))
        process.start()
        process.join()
        assert (process.exitcode, stored_format(old_url)) == ((-signal.SIGKILL, "1") if statement else (0, "2"))
        assert contents(old_url) == before
