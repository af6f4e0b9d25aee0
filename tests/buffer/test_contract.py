"""The behaviour that every storage must have."""

import collections
import json
import threading
import time

import numpy as np
import pytest

from rollbook import Group, LeaseLost, RollbookError, open_buffer
from tests.conftest import DURABLE
from tests.records import column, group, ids, record

AWKWARD = "nul \0, surrogate \ud83d, emoji 🎲, quotes '\"; DROP TABLE groups; -- %s %(x)s :name \\u0000 \ufffd"


def test_every_field_comes_back_as_it_was_put(buffer):
    image = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    full = record(
        finish_reason="length",
        stop_reason="max_model_len",
        policy_version=3,
        token_versions=[0, 0, 0, 3, 4],
        temperature=0.7,
        top_p=0.9,
        top_k=5,
        prompt="question",
        response="ans",
        task_id="t",
        episode_id="e",
        turn=2,
        priority=0.25,
        inputs={"image": image, "legal": np.array([True, False]), "scale": np.float16(2), "none": np.zeros((0, 3))},
        info={"z": [1, 2.5, None, {"deep": True}], "a": 10**30},
    )
    game = record((), (3, 1, 2), logprobs=None, reward=None, inputs={"image": image})
    put = Group(id="g", experiences=[full, game, record((), ()), record(logprobs=[1, 0, 2, 0, 0])], priority=-1.5)
    buffer.put([put])
    [leased] = buffer.lease(1).groups
    assert leased == put
    assert [array.dtype for array in leased.experiences[0].inputs.values()] == [np.uint8, bool, np.float16, np.float64]
    assert (leased.experiences[0].tokens.dtype, leased.experiences[0].logprobs.dtype) == (np.int32, np.float32)


def test_awkward_text_comes_back_exactly_and_can_be_queried(buffer):
    texts = dict.fromkeys(("prompt", "response", "task_id", "episode_id", "stop_reason"), AWKWARD)
    put = group('it\'s "odd" %s 🎲', info={AWKWARD: AWKWARD}, **texts)
    buffer.put([put])
    assert buffer.lease(1).groups == [put]
    shown = AWKWARD.replace("\0", "\ufffd").replace("\ud83d", "\ufffd")
    row = buffer.query("SELECT * FROM experiences ORDER BY id")[1]
    assert (row["prompt"], row["response"], json.loads(row["info"])) == (shown, shown, {shown: shown})


def test_the_views_have_their_public_columns(buffer):
    buffer.put([group("a", [0.5], finish_reason="length", prompt="p", response="r", info={"n": 2}, policy_version=1)])
    buffer.lease(1).ack(step=7)
    [row] = buffer.query("SELECT * FROM experiences")
    assert str(row.pop("created_at")).startswith("20")
    assert row == {
        "id": 100_000,
        "group_id": "a",
        "task_id": None,
        "episode_id": "a/0",
        "turn": 0,
        "split": "train",
        "policy_version": 1,
        "prompt": "p",
        "response": "r",
        "prompt_tokens": 3,
        "response_tokens": 2,
        "finish_reason": "length",
        "stop_reason": None,
        "truncate_status": "response_truncated",
        "raw_reward": 0.5,
        "reward": 0.5,
        "trainable_tokens": 2,
        "status": "trained",
        "dropped_by": None,
        "use_count": 1,
        "priority": 0.0,
        "info": '{"n": 2}',
        "written": False,
        **dict.fromkeys(("source", "explorer", "parent_id", "added_by")),
    }
    logged = {"step": 7, "group_id": "a", "experience_id": 100_000, "advantage": None}
    assert buffer.query("SELECT * FROM training_log") == [logged]
    assert buffer.query("SELECT step, name, value FROM metrics") == []
    assert column(buffer, "SELECT CAST(info ->> 'n' AS INTEGER) FROM experiences") == [2]


def test_an_id_put_twice_is_stored_once(buffer):
    buffer.put([group("a"), group("a", [5])])
    buffer.lease(1).ack()
    buffer.put([group("a", [7]), group("b")])
    assert column(buffer, "SELECT reward FROM experiences ORDER BY id") == [0, 1, 0, 1]
    assert ids(buffer.lease(5)) == ["b"]


def test_a_lease_hides_its_groups_until_it_ends(buffer):
    buffer.put(group(name) for name in "abc")
    first, second = buffer.lease(2), buffer.lease(2)
    assert (ids(first), ids(second)) == (["a", "b"], ["c"])
    first.release()
    assert column(buffer, "SELECT status FROM experiences ORDER BY id")[::2] == ["ready", "ready", "leased"]
    second.ack(step=1)
    assert ids(buffer.lease(3)) == ["a", "b"]
    with pytest.raises(LeaseLost, match="already"):
        second.ack(step=2)


@pytest.mark.parametrize("taken_again", [False, True])
def test_an_ack_on_a_lapsed_lease_is_refused(buffer, taken_again):
    buffer.put([group("a"), group("b")])
    lapsed = buffer.lease(2, ttl=0.02)
    time.sleep(0.05)
    if taken_again:
        assert ids(buffer.lease(1)) == ["a"]
    for end in (lapsed.ack, lapsed.release):
        with pytest.raises(LeaseLost, match="expired"):
            end()
    assert buffer.query("SELECT * FROM training_log") == []
    assert ids(buffer.lease(2)) == (["b"] if taken_again else ["a", "b"])


def test_a_lease_waits_for_a_full_batch_and_takes_what_there_is_at_the_timeout(buffer):
    buffer.put([group("a")])
    threading.Timer(0.1, buffer.put, [[group("b"), group("c")]]).start()
    assert ids(buffer.lease(2, timeout=30)) == ["a", "b"]
    assert ids(buffer.lease(2, timeout=0.05)) == ["c"]
    assert ids(buffer.lease(2, timeout=0.05)) == []


def test_where_reads_whole_groups_that_have_a_matching_record(buffer):
    buffer.put([group("a", [0, 0]), group("b", [0, 1], response="50% :done"), group("c", [1])])
    lease = buffer.lease(5, where="reward > 0 AND response LIKE '%:done' -- a comment")
    assert (ids(lease), len(lease.groups[0].experiences)) == (["b"], 2)
    assert ids(buffer.lease(5, where="reward = 9 OR reward = 1", strategy="random")) == ["c"]
    for bad in ("rewrd > 0", "seq > 0", "1 = 1); DELETE FROM groups; --"):
        with pytest.raises(RollbookError, match="not a condition on the experiences view"):
            buffer.lease(1, where=bad)


def test_random_is_uniform_also_when_few_groups_are_left(buffer):
    buffer.put(group(n, [1], priority=n not in (0, 1, 2, 150, 399)) for n in range(400))
    for size, expected in ((40, 400), (1, 5)):
        counts = collections.Counter()
        for _ in range(100 if size == 1 else 50):
            lease = buffer.lease(size, strategy="random")
            counts.update(ids(lease))
            lease.release()
        mean = counts.total() / expected
        chi_squared = sum((n - mean) ** 2 / mean for n in counts.values()) + (expected - len(counts)) * mean
        assert chi_squared < expected + 4 * (2 * expected) ** 0.5
        if size > 1:
            buffer.lease(395, strategy="priority").ack()


def test_random_gives_the_same_batches_on_every_storage(buffer, tmp_path):
    def batches(target, seed):
        target.put(group(n) for n in range(30))
        for _ in range(5):
            lease = target.lease(4, strategy={"name": "random", "seed": seed}, max_uses=2)
            lease.ack()
            yield ids(lease)

    with open_buffer(f"sqlite:///{tmp_path}/same") as same, open_buffer(f"sqlite:///{tmp_path}/other") as other:
        assert list(batches(buffer, 1)) == list(batches(same, 1)) != list(batches(other, 2))


def test_a_custom_strategy_plugs_in(buffer):
    buffer.put(group(name) for name in "abc")
    assert ids(buffer.lease(2, strategy="tests.plugins:Newest")) == ["c", "b"]


def test_a_full_buffer_holds_writers_back_until_groups_are_used(url):
    with open_buffer(url, capacity=2) as buffer:
        buffer.put([group("a"), group("b")])
        buffer.put([group("a")], timeout=0)
        with pytest.raises(RollbookError, match="capacity of 2"):
            buffer.put([group("c")], timeout=0.05)
        with pytest.raises(RollbookError, match="never fit"):
            buffer.put(group(name) for name in "xyz")
        threading.Timer(0.1, buffer.lease(1).ack).start()
        buffer.put([group("c")], timeout=30)
        assert ids(buffer.lease(5)) == ["b", "c"]


def test_retention_removes_only_what_is_used_up_and_keeps_its_id_taken(url):
    with open_buffer(url, keep_steps=1) as buffer:
        for name in "abcd":
            buffer.put([group(name)])
        for step in (1, 2, 3):
            buffer.lease(1).ack(step=step)
        buffer.put([group("a")])
        assert column(buffer, "SELECT DISTINCT group_id FROM experiences ORDER BY 1") == ["c", "d"]
        assert column(buffer, "SELECT DISTINCT step FROM training_log") == [3]
        assert buffer.lease(9, max_uses=2).groups == [group("c"), group("d")]


@pytest.mark.parametrize("storage", ["sqlite", "file"])
def test_retention_keeps_the_disk_bounded(url, tmp_path):
    sizes = []
    with open_buffer(url, keep_steps=2) as buffer:
        for step in range(120):
            tokens = np.random.default_rng(step).integers(50_000, size=20_000).tolist()
            buffer.put([group(step, response_tokens=tokens)])
            buffer.lease(1).ack(step=step)
            sizes.append(sum(p.stat().st_size for p in tmp_path.rglob("*") if p.is_file() and "-wal" not in p.name))
    assert max(sizes) < 120 * 200_000 / 10


@pytest.mark.parametrize("strategy", ["priority", "random", "lru"])
def test_a_reopened_buffer_has_the_same_records_priorities_and_next_batch(new_url, strategy):
    def prepared(url):
        buffer = open_buffer(url)
        buffer.put(group(n, priority=n % 3) for n in range(9))
        lease = buffer.lease(2, strategy=strategy, max_uses=3)
        lease.ack(step=1, priorities={lease.groups[0].id: 1.5})
        return buffer

    prepared(url := new_url()).close()
    with open_buffer(url) as reopened, prepared(new_url()) as kept_open:
        assert reopened.lease(5, strategy=strategy, max_uses=3).groups == (
            kept_open.lease(5, strategy=strategy, max_uses=3).groups
        )


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM records",
        "SELECT 1; DELETE FROM records",
        "COMMIT; DELETE FROM records",
        "WITH gone AS (DELETE FROM records RETURNING id) SELECT * FROM gone",
        "DROP VIEW experiences",
        "CREATE TEMP TABLE t (x INTEGER)",
        "PRAGMA journal_mode = DELETE",
        "ATTACH DATABASE '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/other.db'",
    ],
)
def test_a_query_cannot_write(buffer, statement, tmp_path):
    buffer.put([group("a")])
    with pytest.raises(RollbookError):
        buffer.query(statement.format(folder=tmp_path))
    assert len(buffer.query("SELECT * FROM experiences")) == 2
    assert not (tmp_path / "other.db").exists()


def test_an_open_query_does_not_stall_writers(buffer):
    buffer.put(group(n) for n in range(200))
    with buffer._storage.query("SELECT id FROM experiences") as (_, rows):
        rows = iter(rows)
        next(rows)
        buffer.put([group("late")])
        buffer.lease(3, strategy="lfu").ack(step=1)
        assert sum(1 for _ in rows) == 399


def test_an_oversized_group_is_refused_and_its_put_stores_nothing(buffer):
    huge = group("huge", [1], inputs={"video": np.zeros(257 * 2**20, np.uint8)})
    with pytest.raises(RollbookError, match=r"Group huge holds 257 MiB, and the limit is 256 MiB"):
        buffer.put([group("small"), huge])
    buffer.put([group("after")])
    assert ids(buffer.lease(5)) == ["after"]


@pytest.mark.parametrize("storage", DURABLE)
def test_a_newer_format_is_refused_and_left_alone(url):
    import sqlalchemy as sa

    with open_buffer(url) as buffer:
        buffer.put([group("a")])
        buffer._storage.write(lambda db: db.execute(sa.text("UPDATE rollbook_format SET version_num = '99'")))
        with pytest.raises(RollbookError, match=r"format 99.*Upgrade Rollbook"):
            open_buffer(url)
        assert ids(buffer.lease(1)) == ["a"]


def test_a_closed_buffer_says_so(buffer):
    buffer.close()
    with pytest.raises(RollbookError, match="closed"):
        buffer.put([group("a")])


@pytest.mark.parametrize("bad", ["book.db", "mysql://host/db", "sqlite://", "queue://", "postgresql://host:port/db"])
def test_a_bad_url_is_explained(bad):
    with pytest.raises(RollbookError, match=r"://"):
        open_buffer(bad)
