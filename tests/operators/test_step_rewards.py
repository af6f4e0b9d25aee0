"""Rewards that differ by rounding, and step rewards under truncation and under operators."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook import Group, plugins
from rollbook.buffer.filter_result import apply_filter_result
from rollbook.trainer.algorithms import GRPO, by_episode
from rollbook.trainer.algorithms.ppo import PPO
from rollbook.utils.rounding import same_reward, same_reward_sql
from tests.operators.test_operators import apply_operators, rewards
from tests.records import group, record

EQUAL = [(0.3, 0.1 + 0.2), (0.1, float(np.float32(0.1))), (0.0, 0.1 + 0.2 - 0.3), (1e9 + 0.1 + 0.2, 1e9 + 0.3)]
DIFFERENT = [(1.0, 1.00001), (1e-9, 2e-9), (1e7, 1e7 + 1), (0.0, 1e-9)]
COMPARING = ["grpo", "rloo", "opmd", "pairwise_opmd", "dpo", {"name": "grpo", "normalize_std": False}]


@pytest.mark.parametrize("pair", EQUAL + DIFFERENT)
def test_algorithms_operators_and_sql_agree_on_which_rewards_are_equal(pair):
    is_equal, rewarded = pair in EQUAL, group("g", pair)
    assert same_reward(*pair) == is_equal
    with closing(sqlite3.connect(":memory:")) as db:
        assert db.execute(f"SELECT {same_reward_sql('?1', '?2')}", pair).fetchone() == (is_equal,)
    for spec in COMPARING:
        assert (plugins.build("algorithm", spec).advantages(rewarded) == [0, 0]) == is_equal
    assert bool(apply_operators(rewarded, "drop_equal_rewards").group_dropped_by) == is_equal
    assert rewards(apply_operators(rewarded, "normalize_rewards")) == pytest.approx([0, 0] if is_equal else [-1, 1])
    assert (apply_operators(rewarded, "priority_from_spread").priority == 0) == is_equal
    assert (
        any(apply_operators(rewarded, {"name": "reward_range", "min": pair[0], "max": pair[0]}).dropped_by) != is_equal
    )


def test_ties_count_as_ties_in_a_group_that_has_a_spread():
    assert by_episode(group("g", [0.3, 0.1 + 0.2, 0]), lambda values: values == values.max()) == [1, 1, 0]


def test_ppo_does_not_whiten_rounding_into_advantages():
    [credit] = PPO(lam=1).credit([group("g", EQUAL[1])], [[np.zeros(2), np.zeros(2)]])
    assert not np.any(credit["advantages"])


def episode(name, outcome, step, truncated=False):
    """Build two turns, with a step reward after the first."""
    fields = {"episode_id": name, "reward": None if truncated else outcome + step}
    ending = "length" if truncated else "stop"
    return [record(step_rewards=[0, 0, 0, 0, step], **fields), record(turn=1, finish_reason=ending, **fields)]


def as_trained(records, *operators):
    """Return the group as the trainer reads it from a stored filter result."""
    packed = apply_operators(records, *operators, truncated_reward=0.0).pack(records)
    return Group(id="g", experiences=list(apply_filter_result(packed, records).values()))


def outcomes(trained):
    credit = by_episode(trained, lambda values: values, without_steps=True)
    return [value for value, turn in zip(credit, trained.experiences, strict=True) if turn.turn == 0]


def drop_truncated_turns(records):
    return [turn for turn in records if not turn.truncate_status]


@pytest.mark.parametrize("operators", [[], [drop_truncated_turns]])
@pytest.mark.parametrize("step", [-3, 3])
def test_a_truncated_episodes_outcome_is_truncated_reward_itself(step, operators):
    trained = as_trained([*episode("won", 1, 0), *episode("cut", None, step, truncated=True)], *operators)
    assert outcomes(trained) == [1, 0]
    returns = np.concatenate(PPO(lam=1).advantages(trained)[2:])
    assert returns.tolist() == [step, step, 0, 0][: len(returns)]


def test_step_rewards_in_float32_leave_no_spread_in_equal_outcomes():
    records = [turn for step in (0.1, 1234.567, -98765.4321) for turn in episode(str(step), 0.5, step)]
    assert outcomes(as_trained(records)) == [0, 0, 0]


def linear(slope, offset=0.0):
    return lambda records: [turn.replace(reward=slope * turn.reward + offset) for turn in records]


MIXED = [*episode("a", 1, -3), *episode("b", 0, 0.5), *episode("c", 1, 0), *episode("d", None, -1, truncated=True)]


@pytest.mark.parametrize(
    "operators", [["normalize_rewards"], [linear(0.1)], [linear(10, -4)], ["normalize_rewards", linear(3)]]
)
def test_rescaling_operators_do_not_change_standardised_step_credit(operators):
    algorithm = GRPO(step_weight=0.5, step_discount=0.9)
    expected, rescaled = (np.concatenate(algorithm.advantages(as_trained(MIXED, *ops))) for ops in ([], operators))
    np.testing.assert_allclose(rescaled, expected, atol=5e-3)  # GRPO adds 1e-4 to each standard deviation


@given(st.floats(0.01, 100), st.floats(-5, 5))
def test_a_linear_operator_maps_ppos_returns_by_the_same_function(slope, offset):
    before, after = (
        np.concatenate(PPO(lam=1).advantages(as_trained(MIXED, *ops))) for ops in ([], [linear(slope, offset)])
    )
    np.testing.assert_allclose(after, slope * before + offset, atol=1e-4)


def test_shrinking_two_rewards_does_not_turn_a_penalty_into_a_bonus():
    assert outcomes(as_trained([*episode("a", 1, 0), *episode("b", 0, -3)], linear(0.1))) == pytest.approx([0.1, 0])


def test_a_penalty_counts_toward_the_outcome():
    def penalise_b(records):
        return [turn.replace(reward=turn.reward - 0.25 * (turn.episode_id == "b")) for turn in records]

    assert outcomes(as_trained(MIXED, penalise_b)) == pytest.approx([1, -0.25, 1, 0])
    close = [*episode("a", 1, 0.01), *episode("b", 2, -1)]
    assert outcomes(as_trained(close, penalise_b)) == pytest.approx([1, 1.75])
    assert outcomes(as_trained(close, {"name": "length_penalty", "per_token": 0.1})) == pytest.approx([0.6, 1.6])


def mapped(function):
    return lambda records: [turn.replace(reward=float(function(turn.reward))) for turn in records]


@pytest.mark.parametrize("squash", [lambda reward: np.clip(reward, -1, 1), lambda reward: max(reward, 0), np.tanh])
def test_squashing_rewards_does_not_turn_a_penalty_into_a_bonus(squash):
    trained = as_trained([*episode("won", 1, 0), *episode("lost", 0, 0), *episode("penalised", 0, -3)], mapped(squash))
    assert outcomes(trained) == pytest.approx([squash(1), 0, 0])
    assert np.concatenate(PPO(lam=1).advantages(trained)[4:]) == pytest.approx([squash(-3), squash(-3), 0, 0])


def test_clipping_rewards_does_not_turn_a_bonus_into_a_penalty():
    records = [*episode("idle", 0, 0), *episode("busy", 0, 3), *episode("won", 1, 1)]
    assert outcomes(as_trained(records, mapped(lambda reward: min(reward, 1)))) == pytest.approx([0, 0, 0.5])


@pytest.mark.parametrize("penalties", [(0, 0, 0.5), (0.1, 0.3, 0.2), (0.25, 0, 0), (-0.5, 0, -0.5)])
def test_penalties_that_keep_the_order_of_rewards_are_not_read_as_squashing(penalties):
    def penalise(records):
        return [turn.replace(reward=turn.reward - penalties[int(turn.episode_id)]) for turn in records]

    records = [turn for number in range(3) for turn in episode(str(number), 1, number)]
    assert outcomes(as_trained(records, penalise)) == pytest.approx([1 - penalty for penalty in penalties])


def subtract(records, amount):
    return [turn.replace(reward=turn.reward - amount * (turn.episode_id == "a")) for turn in records]


subtract.rescales_rewards = False


def test_a_function_with_options_can_say_that_it_does_not_rescale():
    trained = as_trained([*episode("a", 1, 0), *episode("b", 0, -3)], {"name": f"{__name__}:subtract", "amount": 0.5})
    assert outcomes(trained) == pytest.approx([0.5, 0])
