import asyncio

import pytest

from rollbook import Group, RollbookError, open_buffer
from rollbook.buffer import write
from rollbook.operators.operator import Operator
from rollbook.operators.pipeline import Pipeline
from rollbook.plugins import CallOptions
from tests.records import column, group, record

TRUNCATED = {"finish_reason": "length", "reward": None}


def apply_operators(records, *operators, truncated_reward=None):
    specs = [Operator("mine", spec, CallOptions()) if callable(spec) else spec for spec in operators]
    pipeline = Pipeline(specs, truncated_reward, True, 5)
    return asyncio.run(pipeline.apply(records if isinstance(records, Group) else Group(id="g", experiences=records)))


def trainable(result):
    pairs = zip(result.records, result.dropped_by, strict=True)
    return [0 if reason else int(turn.action_mask.sum()) for turn, reason in pairs]


def rewards(result):
    return [turn.reward for turn in result.records]


def truncated_and_finished_episodes():
    return [record(episode_id="cut"), record(episode_id="cut", turn=1, **TRUNCATED), record()]


@pytest.mark.parametrize(
    "operators",
    [
        [],
        [{"name": "mask_response_truncated", "scope": "response"}],
        [lambda records: [turn.replace(reward=5.0) for turn in records]],
    ],
)
def test_a_truncated_episode_does_not_train_whatever_the_operators_do(operators):
    result = apply_operators(truncated_and_finished_episodes(), *operators)
    assert (trainable(result), result.dropped_by) == ([0, 0, 2], ["response_truncated"] * 2 + [None])


def test_dropping_the_truncated_turn_does_not_make_its_episode_look_finished():
    result = apply_operators(
        truncated_and_finished_episodes(), lambda records: [turn for turn in records if not turn.truncate_status]
    )
    assert result.dropped_by == ["response_truncated", "mine", None]


@pytest.mark.parametrize(
    ("operators", "expected"),
    [
        ([], [2, 2, 2]),
        (["mask_response_truncated"], [0, 0, 2]),
        (["MaskResponseTruncated"], [0, 0, 2]),
        ([{"name": "mask_response_truncated", "scope": "response"}], [2, 0, 2]),
    ],
)
def test_with_a_truncated_reward_a_truncated_episode_joins_the_baseline_and_trains_unless_masked(operators, expected):
    result = apply_operators(truncated_and_finished_episodes(), *operators, truncated_reward=-1)
    assert (trainable(result), rewards(result), result.dropped_by) == (expected, [-1, -1, 1], [None] * 3)


@pytest.mark.parametrize("ending", ["abort", "error"])
def test_an_aborted_or_failed_episode_never_trains(ending):
    result = apply_operators([record(finish_reason=ending), record()], truncated_reward=0)
    assert (result.dropped_by, rewards(result)) == ([ending, None], [None, 1])


@pytest.mark.parametrize(
    ("records", "operators", "reason"),
    [
        ([record(reward=None)], [], "no_reward"),
        ([record(response_tokens=())], [], "no_trainable_tokens"),
        ([record(response_tokens=(), truncate_status="prompt_truncated", **TRUNCATED)], [], "prompt_truncated"),
        ([record(**TRUNCATED)], ["mask_response_truncated", "length_penalty"], "mask_response_truncated"),
        (
            [record(**TRUNCATED), record(**TRUNCATED), record()],
            ["drop_truncated", "drop_equal_rewards"],
            "drop_equal_rewards",
        ),
    ],
)
def test_a_group_that_cannot_train_is_dropped_with_its_reason(records, operators, reason):
    assert apply_operators(records, *operators, truncated_reward=0).group_dropped_by == reason


def test_the_filters_drop_whole_episodes_under_their_own_names():
    def episode(name, reward, tokens=(8, 9)):
        return [record(episode_id=name, reward=reward), record((1,), tokens, episode_id=name, turn=1, reward=reward)]

    records = [*episode("a", 0), *episode("same", 0), *episode("other", 1, (9, 9)), *episode("high", 7, (2,))]
    result = apply_operators(records, {"name": "reward_range", "max": 1}, "drop_duplicates", "drop_equal_rewards")
    assert result.dropped_by[::2] == result.dropped_by[1::2] == [None, "drop_duplicates", None, "reward_range"]
    dropped = {name: count for name, count in result.metric_sums.items() if name.endswith("/dropped")}
    assert list(dropped.values()) == [2, 2, 0]


def test_length_penalties_count_sampled_tokens_even_when_they_are_masked():
    records = [record(response_tokens=[1] * n) for n in (4, 7, 10)] + [record(response_tokens=[1] * 12, **TRUNCATED)]
    first = ("mask_response_truncated",)
    linear = apply_operators(records, *first, {"name": "length_penalty", "per_token": 0.1}, truncated_reward=0)
    soft = apply_operators(
        records, *first, {"name": "overlong_penalty", "max_tokens": 10, "buffer_tokens": 4}, truncated_reward=0
    )
    assert rewards(linear) == pytest.approx([0.6, 0.3, 0.0, -1.2])
    assert rewards(soft) == pytest.approx([1, 0.75, 0, -1])
    assert soft.metric_sums["operator/overlong_penalty/changed"] == 3
    assert soft.metric_sums["operator/mask_response_truncated/masked"] == 1


def test_normalisation_and_priority_pass_over_unscored_episodes():
    result = apply_operators(group("g", [1, 5, None]), "priority_from_spread", "normalize_rewards")
    assert (rewards(result), result.priority) == ([-1, 1, None], 2)
    assert rewards(apply_operators(group("g", [0.1] * 3), "normalize_rewards")) == [0, 0, 0]


def test_an_operator_may_be_async_and_may_reorder():
    async def best_first(records):
        return sorted(records, key=lambda turn: -turn.reward)[:2]

    assert apply_operators(group("g", [1, 0, 2]), best_first).dropped_by == [None, "mine", None]


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (lambda records: 1 / 0, r"ZeroDivisionError.*test_operators\.py, line"),
        (lambda records: None, "must return the records"),
        (lambda records: [record()], "only the records that it was given"),
        (lambda records: records * 2, "once"),
        (lambda records: [turn.replace(finish_reason="length") for turn in records], "changed finish_reason"),
        (lambda records: [turn.replace(action_mask=[True] * 5) for turn in records], "unmasked"),
        (lambda records: [turn.info.update(bad=float("nan")) or turn for turn in records], "finite"),
    ],
)
def test_an_operators_mistake_is_named(operator, message):
    with pytest.raises(RollbookError, match=f"operator mine failed on group g: .*{message}"):
        apply_operators(group("g"), operator)


@pytest.mark.parametrize("later", [False, True], ids=["with the group", "afterwards"])
def test_a_filter_result_is_stored_beside_the_record_as_generated(url, later):
    def rework(records):
        records[0].info["seen"] = True
        return [records[0].replace(reward=9, priority=3, action_mask=[0, 0, 0, 0, 1]), records[2]]

    generated = group("g", [0, 1, 2])
    result = apply_operators(generated, rework)
    with open_buffer(url) as buffer:
        [group_pk] = buffer._storage.write(write.put, [write.GroupInsert(generated, None if later else result)])
        buffer._storage.write(write.put_filter_result, group_pk, generated.experiences, result)
        rows = buffer.query(
            "SELECT raw_reward, reward, trainable_tokens, status, dropped_by FROM experiences ORDER BY id"
        )
        assert [tuple(row.values()) for row in rows] == [
            (0, 9, 1, "ready", None),
            (1, 1, 0, "dropped", "mine"),
            (2, 2, 2, "ready", None),
        ]
        (lease := buffer.lease(1)).ack(step=1)
        assert lease.groups == [Group(id="g", experiences=[result.records[0], generated.experiences[2]], priority=3)]
        assert (lease.groups[0].experiences[0].info, generated.experiences[0].info) == ({"seen": True}, {})
        assert column(buffer, "SELECT experience_id FROM training_log ORDER BY 1") == [100_000, 100_002]
