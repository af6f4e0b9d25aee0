"""The buffer where others host it: behind PgBouncer, under a server's time limits, and on a network file system."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import psycopg
import pytest

from rollbook import RollbookError, open_buffer
from rollbook.buffer.storages import connect
from rollbook.buffer.storages.sandboxed_sql import sandboxed_queries
from rollbook.coordinator import run_state
from tests.postgres import pgbouncer
from tests.records import column, group

SESSION = """
    SELECT name, setting FROM pg_settings WHERE source = 'session'
    UNION ALL SELECT name, statement FROM pg_prepared_statements
    UNION ALL SELECT locktype, mode FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT relname, 'temporary' FROM pg_class WHERE relnamespace = pg_my_temp_schema()
"""


def session_state(url):
    with psycopg.connect(url) as other_client:
        return other_client.execute(SESSION).fetchall()


def increment(db):
    db.lock_exclusively()
    run_state.put(db, "count", (run_state.get(db, "count") or 0) + 1)


@pytest.fixture(scope="module")
def through_one_session(postgres):
    with pgbouncer(postgres, pool_size=1) as pooled:
        yield pooled


@pytest.mark.slow
def test_buffers_that_share_a_session_leave_nothing_in_it(postgres, through_one_session):
    url = through_one_session(postgres.new_database())
    for opening in range(2):
        with open_buffer(url) as buffer:
            for number in range(8):  # psycopg would prepare a statement at its sixth use.
                buffer.put([group(f"{opening}-{number}")])
                buffer.lease(1).ack()
            assert buffer._storage.read(lambda db: db.driver.execute("SHOW enable_seqscan").fetchone()) == ("off",)
            assert session_state(url) == []
            assert column(buffer, "SELECT count(*) FROM training_log") == [16 * (opening + 1)]
            column(buffer, "SELECT set_config('jit', 'off', false) || pg_advisory_lock(1)")
            assert session_state(url) == []


@pytest.mark.slow
def test_the_viewers_sql_leaves_nothing_in_a_shared_session(postgres, through_one_session):
    url = through_one_session(postgres.new_database())
    open_buffer(url).close()
    before = session_state(url)
    for _ in range(2):
        with closing(connect(url, read_only=True)) as storage, sandboxed_queries(storage, 7, 100) as select:
            assert [select(f"SELECT {number} FROM generate_series(1, 9)", 1)[1] for number in (1, 2)] == [[[1]], [[2]]]
    assert session_state(url) == before
    with psycopg.connect(url) as other_client:
        assert other_client.execute("SHOW statement_timeout").fetchone() == ("0",)


@pytest.mark.slow
def test_the_temporary_views_over_an_earlier_format_reach_no_other_client(postgres, through_one_session):
    url = through_one_session(postgres.new_database())
    with closing(connect(url, read_only=False)) as storage:
        storage._use_overlay("CREATE TEMP VIEW run_state AS SELECT 'count' AS key, '5' AS value")
        for _ in range(2):
            assert storage.read(run_state.get, "count") == 5
            assert session_state(url) == []
        with storage.query("SELECT value FROM run_state") as (_, rows):
            assert list(rows) == [("5",)]
    assert session_state(url) == []


@pytest.mark.slow
def test_the_lock_holds_across_pooled_sessions_whatever_the_default_isolation(postgres):
    url = postgres.new_database()
    postgres.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_isolation = 'repeatable read'")

    def count_to_20(url):
        with closing(connect(url)) as storage:
            for _ in range(20):
                storage.write(increment)
            return storage.read(run_state.get, "count")

    with pgbouncer(postgres, pool_size=2) as pooled, ThreadPoolExecutor(4) as threads:
        assert max(threads.map(count_to_20, [pooled(url)] * 4)) == 80


@pytest.mark.slow
def test_a_run_with_a_killed_explorer_finishes_behind_pgbouncer(project, postgres):
    from tests.project import until

    with pgbouncer(postgres, pool_size=2) as pooled:
        settings = (f"buffer.url={pooled(postgres.new_database())}", "sync.max_staleness=1", "trainer.steps=6")
        trainer, first, second = (project.start(role, *settings) for role in ("train", "explore", "explore"))
        until(project.step)
        first.kill()
        project.finish(trainer, second)
        project.check_accounts(1)
        assert project.metric("eval/episodes") == {0: 4, 6: 4}


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["lock_timeout", "statement_timeout"])
def test_a_wait_for_the_lock_that_the_server_cuts_short_is_retried(postgres, limit):
    def increment_at_commit(db):
        db.lock_for_later_statements()
        run_state.put(db, "at_commit", 1)

    def hold_lock(db):
        db.lock_exclusively()
        waiters = [threading.Thread(target=storage.write, args=[change]) for storage, change in changes.items()]
        for waiter in waiters:
            waiter.start()
        waiters[0].join(0.7)
        assert all(waiter.is_alive() for waiter in waiters)
        return waiters

    url = postgres.new_database()
    with closing(connect(url)) as holder:
        postgres.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET {limit} = '200ms'")
        with closing(connect(url)) as first, closing(connect(url)) as second:
            changes = {first: increment, second: increment_at_commit}
            for waiter in holder.write(hold_lock):
                waiter.join()
        assert holder.read(run_state.get_many, "count", "at_commit") == [1, 1]


def mount(monkeypatch, *mounts):
    table = [SimpleNamespace(mountpoint=str(path), fstype=kind, device=device) for path, kind, device in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)


@pytest.mark.parametrize("prefix", ["sqlite:///", "file://"])
@pytest.mark.parametrize(
    ("kind", "device"), [("nfs4", "server:/export"), ("fuse.sshfs", "me@host:"), ("fuse", "gcsfuse")]
)
def test_sqlite_is_refused_on_a_network_file_system(tmp_path, monkeypatch, prefix, kind, device):
    (shared := tmp_path / "shared").mkdir()
    (tmp_path / "link").symlink_to(shared)
    mount(monkeypatch, ("/", "ext4", "disk"), (shared, "autofs", "auto"), (shared, kind, device))
    with pytest.raises(RollbookError, match=r"network file system .* Use PostgreSQL"):
        open_buffer(f"{prefix}{tmp_path}/link/run/book")
    assert not list(shared.iterdir())


def test_a_local_disk_under_a_network_root_is_accepted(tmp_path, monkeypatch):
    mount(monkeypatch, ("/", "nfs", "server:/root"), (tmp_path, "xfs", "disk"), (tmp_path / "book", "nfs", "server:/"))
    with open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        buffer.put([group("a")])
        assert len(buffer.lease(1).groups) == 1
