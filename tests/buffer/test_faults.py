"""A full disk, a damaged file or a lost connection gives a clear error or a retry, and loses no data."""

import resource
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa

from rollbook import RollbookError, open_buffer
from tests.records import column, group, ids

on_postgres = pytest.mark.parametrize("storage", [pytest.param("postgresql", marks=pytest.mark.slow)])


def large(name):
    return group(name, response_tokens=np.random.default_rng(0).integers(2**30, size=400_000))


FILL_A_SMALL_DISK = """
import os, sys
from rollbook import RollbookError, open_buffer
from tests.buffer.test_faults import large
from tests.records import group, ids

folder, url = sys.argv[1:]
with open_buffer(url) as buffer:
    buffer.put([group("before")])
    with open(f"{folder}/ballast", "wb") as ballast:
        ballast.write(bytes(30 * 2**20))
    try:
        buffer.put([large("a"), large("b")])
    except RollbookError as error:
        print(error)
    os.unlink(f"{folder}/ballast")
    buffer.put([large("b")])
    print(ids(buffer.lease(9)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["sqlite", "file"])
def test_a_full_disk_is_named_and_loses_nothing(url, tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=32m tmpfs "$0" && exec "$@"', tmp_path]
    output = subprocess.check_output([*mounted, sys.executable, "-c", FILL_A_SMALL_DISK, tmp_path, url], text=True)
    assert "disk is full" in output or "No space left" in output
    assert output.endswith("['before', 'b']\n")


@pytest.mark.parametrize("storage", ["sqlite", "file"])
def test_a_write_that_the_system_refuses_halfway_stores_nothing(buffer):
    buffer.put([group("before")])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(RollbookError, match="Cannot"):
            buffer.put([group("small"), large("a")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    buffer.put([large("b")])
    assert buffer.lease(9).groups == [group("before"), large("b")]


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "book.db").write_bytes(b"not a database" * 100)
    with pytest.raises(RollbookError, match=r"book\.db: file is not a database"):
        open_buffer(f"sqlite:///{path}")
    assert path.read_bytes() == b"not a database" * 100


def test_a_flipped_bit_in_sqlite_never_reaches_the_reader(tmp_path):
    path, tokens = tmp_path / "book.db", np.arange(1000, 1100, dtype="<u2")
    with open_buffer(f"sqlite:///{path}") as buffer:
        buffer.put([group("good"), group("bad", [1], response_tokens=tokens)])
    content = bytearray(path.read_bytes())
    content[content.index(tokens.tobytes()) + 40] ^= 1
    path.write_bytes(content)
    with open_buffer(f"sqlite:///{path}") as buffer:
        with pytest.raises(RollbookError, match="group bad is corrupt"):
            buffer.lease(2)
        assert ids(buffer.lease(2)) == ["good"]
        assert column(buffer, "SELECT dropped_by FROM experiences WHERE group_id = 'bad'") == ["corrupt"]


@pytest.mark.parametrize("storage", ["file"])
class TestSegments:
    def test_pyarrow_and_duckdb_open_them(self, buffer, tmp_path):
        buffer.put([group("a", response="first"), group("b", [None], logprobs=None)])
        buffer.put([group("c", [0.5], finish_reason="length")])
        [folder] = tmp_path.glob("*/segments")
        table = pq.read_table(folder)
        assert table["id"].to_pylist() == column(buffer, "SELECT id FROM experiences ORDER BY id")
        assert table["tokens"][0].as_py() == [5, 6, 7, 8, 9]
        query = f"SELECT group_id, reward, len(logprobs), truncate_status FROM '{folder}/*.parquet' ORDER BY id"
        assert duckdb.sql(query).fetchall()[2:] == [("b", None, None, None), ("c", 0.5, 5, "response_truncated")]

    def test_a_damaged_one_is_named_and_is_read_again_once_repaired(self, url, tmp_path):
        with open_buffer(url) as buffer:
            buffer.put([group("a")])
            buffer.put([group("b")])
            segment = min(tmp_path.glob("*/segments/*"))
            content = segment.read_bytes()
            segment.write_bytes(content[:-20])
            with pytest.raises(RollbookError, match=segment.name):
                buffer.lease(2)
            (lease := buffer.lease(2)).ack()
            assert ids(lease) == ["b"]
        segment.write_bytes(content)
        with open_buffer(url) as buffer:
            assert buffer.lease(2).groups == [group("a")]

    def test_a_torn_last_write_loses_nothing_that_was_acknowledged(self, url, tmp_path):
        with open_buffer(url) as buffer:
            buffer.put([group("a")])
        [segment] = tmp_path.glob("*/segments/*")
        segment.with_name(".000000000003.parquet.partial").write_bytes(b"PAR1 torn")
        segment.with_name("000000000002.parquet").write_bytes(segment.read_bytes()[:100])
        with open_buffer(url) as buffer:
            assert len(pq.read_table(segment.parent)) == 2
            buffer.put([group("b")])
            assert buffer.lease(9).groups == [group("a"), group("b")]

    def test_they_are_not_overwritten_when_the_index_is_gone(self, url, tmp_path):
        with open_buffer(url) as buffer:
            buffer.put([group("a")])
        next(tmp_path.glob("*/index.db")).unlink()
        with pytest.raises(RollbookError, match=r"no index\.db"):
            open_buffer(url)


def test_a_writer_waits_for_another_programs_lock(tmp_path):
    with open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        with closing(sqlite3.connect(tmp_path / "book.db", check_same_thread=False)) as other:
            other.execute("BEGIN IMMEDIATE")
            threading.Timer(0.2, other.commit).start()
            buffer.put([group("a")])
        assert ids(buffer.lease(1)) == ["a"]


@on_postgres
def test_a_dropped_connection_is_made_again(buffer, postgres):
    def drop():
        postgres.execute("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname LIKE 'book%'")

    drop()
    buffer.put([group("a")])
    drop()
    lease = buffer.lease(1)
    drop()
    lease.ack(step=1)
    assert column(buffer, "SELECT use_count FROM experiences") == [1, 1]


@on_postgres
def test_a_crashed_server_is_waited_for(buffer, postgres):
    buffer.put([group("a")])
    postgres.crash()
    (restart := threading.Timer(0.5, postgres.start)).start()
    buffer.put([group("b")])
    restart.join()
    assert ids(buffer.lease(2)) == ["a", "b"]


@on_postgres
def test_a_commit_whose_answer_is_lost_counts_once(buffer, postgres):
    def commit_then_lose_the_connection(connection):
        driver = connection.connection.driver_connection
        driver.commit()
        postgres.execute(f"SELECT pg_terminate_backend({driver.info.backend_pid}, 5000)")
        connection.exec_driver_sql("SELECT 1")

    def lose_the_next_answer():
        sa.event.listen(buffer._storage.connection, "commit", lambda c: commit_then_lose_the_connection(c), once=True)

    lose_the_next_answer()
    buffer.put([group("a")])
    lease = buffer.lease(1)
    lose_the_next_answer()
    lease.ack(step=1)
    assert buffer._storage.retrying
    assert (
        column(buffer, "SELECT use_count FROM experiences") == column(buffer, "SELECT step FROM training_log") == [1, 1]
    )


@pytest.mark.slow
def test_a_refused_connection_is_explained_without_the_password(postgres):
    with pytest.raises(RollbookError, match="does not exist") as caught:
        open_buffer(postgres.url("missing").replace("rollbook@", "rollbook:secret@"))
    assert "secret" not in str(caught.value)
