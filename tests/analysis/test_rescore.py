import pytest

from rollbook import Group, open_buffer
from tests.analysis import stories
from tests.analysis.stories import fingerprint, query
from tests.project import PLUGINS, Project
from tests.records import group, record

HERE = __name__


def opposite(response, task):
    assert task.answer == int(task.row["question"].partition("+")[0]) + 1
    return {"ones": -response.count("1"), "length": 0.01 * len(response)}


def is_yes(response, task):
    return float(response == f"yes to {task.prompt}")


def rank(responses, task, messages):
    assert [conversation[-1]["content"] for conversation in messages] == responses
    return [len(conversation) for conversation in messages]


def broken(response, task):
    raise KeyError("no score")


def counts(out):
    rows = (line.split("(")[0].split(maxsplit=1) for line in out.splitlines() if line[:9].strip().isdigit())
    return {name.strip(): int(count) for count, name in rows if count != "0"}


def test_the_same_settings_change_nothing(finished, rollbook):
    assert counts(rollbook("apply", finished.run_dir).out) == {}


def test_drops_masks_and_signs_are_counted(url, rollbook):
    truncated = record(finish_reason="length")
    groups = [
        group("a", (0.0, 1.0, 2.0, 9.0)),
        Group(id="b", experiences=[record(), truncated]),
        group("c", (1.0, 1.0)),
    ]
    stories.store(url, groups, ["drop_equal_rewards"], truncated_reward=0.0)
    operators = "operators=[mask_response_truncated, {name: reward_range, max: 5}]"
    out = rollbook("apply", url, operators, "explorer.truncated_reward=-1").out
    # Without the 9, a's mean falls from 3 to 1: its 2 turns positive, and its 1 becomes zero.
    assert counts(out) == {
        "dropped": 1,
        "no longer dropped": 2,
        "masked": 1,
        "rescored": 1,
        "advantages change sign": 1,
        "advantages change to or from zero": 1,
    }
    assert "1 by reward_range" in out
    assert "Groups that can train: 2 before, 3 after." in out


def test_a_bare_buffer_gets_a_reward_that_never_sees_a_truncated_response(buffer, url, rollbook, tmp_path):
    responses = [{"response": "yes to it"}, {"response": "no"}, {"response": "yes to it", "finish_reason": "length"}]
    buffer.put([Group(id="a", experiences=[record(prompt="it", reward=None, **fields) for fields in responses])])
    rollbook("apply", url, f"explorer.reward={HERE}:is_yes", "--into", tmp_path / "new")
    rows = query(tmp_path / "new", "SELECT reward, dropped_by FROM experiences ORDER BY id")
    assert [tuple(row.values()) for row in rows] == [(1, None), (0, None), (None, "response_truncated")]


def test_another_reward_gives_a_buffer_that_trains_and_leaves_the_source_alone(
    finished, rollbook, tmp_path, tiny_model
):
    before = fingerprint(finished.run_dir)
    with Project(tmp_path / "new", tiny_model) as new:
        out = rollbook("apply", finished.run_dir, f"explorer.reward={HERE}:opposite", "--into", new.run_dir).out
        sql = "SELECT * FROM experiences ORDER BY id"
        for old, rescored in zip(finished.query(sql), new.query(sql), strict=True):
            assert (rescored["episode_id"], rescored["response"], rescored["use_count"]) == (
                old["episode_id"],
                old["response"],
                0,
            )
            assert rescored["reward"] == pytest.approx(old["reward"] * (1 if old["truncate_status"] else -1))
            assert ("ones" in rescored["info"]) == (not old["truncate_status"])
        settings = ("tasks.path=null", "sync.max_staleness=null", "operators=[mask_response_truncated]")
        new.finish(new.start("train", *settings, "trainer.steps=100"))
        logged = "SELECT experience_id, advantage FROM training_log ORDER BY 1"
        pairs = zip(finished.query(logged), new.query(logged), strict=True)
        flipped = sum(old["advantage"] * rescored["advantage"] < -1e-18 for old, rescored in pairs)
    assert counts(out)["advantages change sign"] == flipped > 0
    assert fingerprint(finished.run_dir) == before


def test_weighted_and_batch_rewards_see_whole_conversations(url, rollbook, tmp_path):
    stories.store(url, [stories.agent_group()])
    rewards = f"[{{name: '{HERE}:rank', batch: true, weight: 10}}, '{PLUGINS}:constant']"
    rollbook("apply", url, f"explorer.reward={rewards}", "--into", tmp_path / "new")
    rows = query(tmp_path / "new", "SELECT reward, info -> 'rewards' ->> 'rank' FROM experiences ORDER BY id")
    assert [tuple(row.values()) for row in rows] == [(41, 4), (41, 4), (None, None), (21, 2)]


def test_images_reach_the_new_buffer(url, rollbook, tmp_path):
    original = stories.agent_group()
    stories.store(url, [original])
    rollbook("apply", url, "explorer.truncated_reward=1", "--into", tmp_path / "new")
    with open_buffer(f"sqlite:///{tmp_path}/new/book.db") as buffer:
        assert buffer.lease(1).groups == [original]


def test_a_reward_gets_the_prompt_that_the_template_builds(url, rollbook, tmp_path):
    stories.store(url, [group("train:0:0", (0.5,), task_id="train:0", prompt="a cat", response="yes to a cat")])
    (tasks := tmp_path / "tasks.jsonl").write_text('{"animal": "cat"}')
    settings = (f"explorer.reward={HERE}:is_yes", f"tasks.path={tasks}", "tasks.prompt_template=a {animal}")
    rollbook("apply", url, *settings, "--into", tmp_path / "new")
    assert query(tmp_path / "new", "SELECT reward FROM experiences") == [{"reward": 1}]


def test_a_changed_task_file_must_be_named(copy, rollbook, finished, tmp_path):
    changed = tmp_path / "changed.jsonl"
    changed.write_text((finished.folder / "train.jsonl").read_text().replace('"answer": 1}', '"answer": 7}'))
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace(str(finished.folder / "train.jsonl"), str(changed)))
    reward = f"explorer.reward={PLUGINS}:constant"
    assert "rows of tasks.path have changed" in rollbook("apply", copy, reward, expect=2).err
    assert counts(rollbook("apply", copy, reward, f"tasks.path={changed}", "--into", tmp_path / "new").out)["rescored"]
    assert query(tmp_path / "new", "SELECT answer FROM tasks WHERE id = 'train:0'") == [{"answer": "7"}]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"explorer.reward={HERE}:broken", "The reward failed on group eval:0@0: KeyError: 'no score'"),
        ("operators=[drop_truncate]", "Did you mean 'drop_truncated'?"),
        (
            "explorer.truncated_reward=low",
            "On the command line: explorer.truncated_reward: Input should be",
        ),
        ("trainer.steps=3", "apply cannot set 'trainer.steps'"),
        ("drop_truncated", "is not an override"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(finished, rollbook, tmp_path, override, message):
    assert message in rollbook("apply", finished.run_dir, override, "--into", tmp_path / "new", expect=2).err
    assert list(tmp_path.iterdir()) == []


def test_into_never_overwrites(finished, rollbook):
    assert "exists already" in rollbook("apply", finished.run_dir, "--into", finished.run_dir, expect=2).err


def test_held_out_records_get_their_own_reward_without_a_training_dataset(url, rollbook, tmp_path):
    stories.store(url, [group("eval:0@0", (0.5,), task_id="eval:0", prompt="it", response="no")], evaluation=True)
    (held_out := tmp_path / "eval.jsonl").write_text('{"prompt": "it"}')
    rewards = (f"explorer.reward={PLUGINS}:constant", f"evaluation.reward={HERE}:is_yes")
    rollbook("apply", url, *rewards, f"tasks.eval_path={held_out}", "--into", tmp_path / "new")
    assert query(tmp_path / "new", "SELECT reward FROM experiences") == [{"reward": 0}]
