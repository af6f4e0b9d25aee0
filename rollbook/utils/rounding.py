"""Compare rewards so that rounding makes no difference: `0.1 + 0.2` is the same reward as `0.3`.

An advantage is a difference of rewards divided by their spread, and Adam rescales whatever gradient is left. So a
difference in the last digit would otherwise train as hard as the difference between right and wrong.
"""

from collections.abc import Iterable, Sequence

DOUBLE_TOLERANCE = 1e-12  # relative, and also absolute, for sums in float64 that should cancel
SINGLE_TOLERANCE = 2.5e-7  # relative: two or more units in the last place of a float32, such as a reward model's score
LARGEST_SINGLE_ERROR = 1e-3  # so that large scores, such as 10,000,000 and 10,000,001, stay distinct


def same_reward(first: float | None, second: float | None, slack: float = 0.0) -> bool:
    """Return whether two rewards differ by no more than rounding plus `slack`. None is the same only as None."""
    if first is None or second is None:
        return first is second
    size = (abs(first) + abs(second)) / 2
    tolerance = max(DOUBLE_TOLERANCE * (1 + size), min(SINGLE_TOLERANCE * size, LARGEST_SINGLE_ERROR))
    return bool(abs(first - second) <= tolerance + slack)


def all_same(rewards: Iterable[float], slack: float = 0.0) -> bool:
    """Return whether the rewards differ by no more than rounding plus `slack`. This is true of fewer than two."""
    values = list(rewards)
    return not values or same_reward(min(values), max(values), slack)


def merge_ties(rewards: Sequence[float], slack: float = 0.0) -> list[float]:
    """Replace rewards that differ only by rounding plus `slack` with the lowest of them."""
    merged: dict[float, float] = {}
    lowest = None
    for reward in sorted(rewards):
        if lowest is None or not same_reward(lowest, reward, slack):
            lowest = reward
        merged[reward] = lowest
    return [merged[reward] for reward in rewards]


def at_least(reward: float, threshold: float) -> bool:
    """Return whether the reward reaches the threshold, or misses it only by rounding."""
    return bool(reward >= threshold) or (abs(reward - threshold) < float("inf") and same_reward(reward, threshold))


def same_reward_sql(first: str, second: str) -> str:
    """Return `same_reward` as a condition on two SQL expressions, for SQLite and PostgreSQL."""
    gap, size = f"abs({first} - {second})", f"(abs({first}) + abs({second})) / 2"
    single = f"{gap} <= {SINGLE_TOLERANCE} * {size} AND {gap} <= {LARGEST_SINGLE_ERROR}"
    return f"({gap} <= {DOUBLE_TOLERANCE} * (1 + {size}) OR {single})"
