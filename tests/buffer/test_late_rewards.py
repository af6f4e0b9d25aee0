import asyncio
import json
from contextlib import closing

import pytest

from rollbook import Group, RollbookError, open_buffer
from rollbook.buffer import read, write
from rollbook.buffer.storages import connect
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.operators.pipeline import Pipeline
from tests.records import column, group, record


def unrewarded(name):
    turns = [record(reward=None, episode_id=f"{name}-{member}", turn=turn) for member in "ab" for turn in (0, 1)]
    return Group(id=name, experiences=turns)


def filter_result(storage):
    """Read the first group and filter it, as a trainer does. Return the arguments that store the result."""
    [stored] = storage.read(read.load_groups, [1], True).groups
    return 1, stored.experiences, asyncio.run(Pipeline([], None, needs_reward=True, timeout=5).apply(stored))


def test_a_late_reward_reaches_leases_and_sql(buffer):
    buffer.put([unrewarded("g"), group("unnamed", rewards=(None, 2.0))])
    for episode_id, reward in (("g-b", 0.25), ("g-b", 0.25), ("unnamed/0", 0), ("unnamed/1", 2)):
        buffer.reward(episode_id, reward)
    expected = [None, None, 0.25, 0.25, 0.0, 2.0]
    assert [turn.reward for leased in buffer.lease(2).groups for turn in leased.experiences] == expected
    for name in ("reward", "raw_reward"):
        assert column(buffer, f"SELECT {name} FROM experiences ORDER BY id") == expected


def test_a_reward_that_could_be_wrong_is_refused(buffer):
    twins = [group(name, rewards=[None], episode_id="twin") for name in "xy"]
    buffer.put([unrewarded("g"), group("scored", rewards=[1.0], episode_id="scored"), *twins])
    buffer.reward("g-a", 1)
    for episode_id, message in {"g-a": "already", "scored": "already", "twin": "Several", "g/0": "no episode"}.items():
        with pytest.raises(RollbookError, match=message):
            buffer.reward(episode_id, 0)
    for reward in (float("nan"), None, "1"):
        with pytest.raises(ValueError, match="finite"):
            buffer.reward("g-b", reward)
    assert column(buffer, "SELECT reward FROM experiences ORDER BY id") == [1, 1, None, None, 1, None, None]


def test_a_running_trainer_gets_a_dropped_group_back_only_with_all_its_rewards(buffer, url):
    buffer.put([unrewarded("g")])
    with closing(connect(url)) as storage, Worker(storage, "trainer", RunLimits(1, 1), {}):
        storage.write(write.put_filter_result, *filter_result(storage))
        buffer.reward("g-a", 1)
        assert set(column(buffer, "SELECT dropped_by FROM experiences")) == {"no_reward"}
        buffer.reward("g-b", 0)
        assert storage.write(write.put_filter_result, *filter_result(storage))
    assert column(buffer, "SELECT trainable_tokens FROM experiences WHERE status = 'ready'") == [2] * 4
    assert [turn.reward for turn in buffer.lease(1).groups[0].experiences] == [1, 1, 0, 0]


def test_a_reward_that_comes_while_the_operators_run_is_not_lost(buffer, url):
    buffer.put([unrewarded("g")])
    with closing(connect(url)) as storage:
        outdated = filter_result(storage)
        buffer.reward("g-a", 1)
        assert not storage.write(write.put_filter_result, *outdated)
        assert storage.write(write.put_filter_result, *filter_result(storage))
    lease = buffer.lease(1)
    lease.ack()
    buffer.reward("g-b", 0)  # The group has been used, so it must not change.
    assert [turn.reward for turn in lease.groups[0].experiences] == [1, 1]
    assert column(buffer, "SELECT status FROM experiences ORDER BY id") == ["trained"] * 2 + ["dropped"] * 2


@pytest.mark.slow
def test_imported_rewards_group_by_prompt_and_train(project, rollbook):
    file = project.folder / "logs.csv"
    file.write_text("prompt,response,Reward,episode_id\n1+1,2,1,a\n2+2,5,0,b\n1+1,3,0.5,c\n2+2,4,,d\n")
    assert "Stored 2 group(s)" in rollbook("import", file, project.run_dir, f"model.path={project.model}").out
    with open_buffer(f"sqlite:///{project.run_dir}/book.db") as buffer:
        buffer.reward("d", 1)
    project.finish(project.start("train", "tasks.path=null", "tasks.eval_path=null"))
    signs = [(row["episode_id"], row["reward"], row["advantage"] > 0) for row in project.history()]
    assert signs == [("a", 1, True), ("c", 0.5, False), ("b", 0, False), ("d", 1, True)]


@pytest.mark.parametrize(
    ("cells", "message"), [({"reward": "good"}, "row 2: reward must be"), ({"episode_id": 7}, "row 2: an earlier row")]
)
def test_a_bad_row_stops_an_import_before_anything_is_stored(tmp_path, rollbook, cells, message):
    row = {"prompt": "1+1", "response": "2", "reward": 1, "episode_id": 7}
    (tmp_path / "logs.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row | cells)}")
    assert message in rollbook("import", tmp_path / "logs.jsonl", tmp_path / "new", "model.path=unused", expect=2).err
    assert not (tmp_path / "new").exists()
