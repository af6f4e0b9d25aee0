"""Keep step rewards in the units of the reward when an operator rescales the reward alone.

An episode's outcome is its reward minus its step rewards. If an operator shrank a reward of -3 to -0.3 and left a step
penalty of -3 as it was, the outcome would become a bonus of 2.7.

Split an episode's reward into its step rewards and its outcome, for algorithms that credit the two separately.
"""

from collections.abc import Sequence

import numpy as np

from rollbook.experience import Experience, episode_positions, episode_reward, require_finite
from rollbook.utils.rounding import merge_ties, same_reward

# Keys of a record's `info`, which is where operators' changes are stored.
SCALE = "step_reward_scale"  # the factor by which operators have rescaled the reward, and so the step rewards in it
TRUNCATED = "episode_truncated"  # set on the remaining turns when an operator drops the turn that was truncated


def scale_of(record: Experience) -> float:
    return require_finite(f"info['{SCALE}']", record.info.get(SCALE, 1.0))


def rescaled(record: Experience, factor: float) -> Experience:
    """The record with its step rewards counting `factor` times as much. Its `reward` is the caller's to change."""
    if record.step_rewards is None or factor == 1:
        return record
    return record.replace(info=record.info | {SCALE: scale_of(record) * factor})


def per_token(record: Experience) -> np.ndarray:
    """The step reward at each of the record's tokens, in the units of its `reward`."""
    if record.step_rewards is None:
        return np.zeros(len(record.tokens))
    return record.step_rewards.astype(np.float64) * scale_of(record)


def is_truncated(episode: Sequence[Experience]) -> bool:
    return any(record.truncate_status or record.info.get(TRUNCATED) for record in episode)


def outcome(episode: Sequence[Experience]) -> float | None:
    """The reward without the step rewards. A truncated episode's is `truncated_reward`, which never included them."""
    reward = episode_reward(episode)
    if reward is None or is_truncated(episode):
        return reward
    return reward - sum(float(per_token(record).sum()) for record in episode)


def rounding_error(episode: Sequence[Experience]) -> float:
    """A bound on the error in `outcome`, since step rewards are stored in float32 and the reward in float64."""
    return float(np.finfo(np.float32).eps) * sum(float(np.abs(per_token(record)).sum()) for record in episode)


Records = dict[int, Experience]  # by position in the group

FIT_TOLERANCE = 1e-5  # relative to the new rewards' size, since an operator may compute in float32


def follow_rescaling(before: Records, after: Records) -> Records:
    """`after`, with its step rewards scaled as the operator scaled the rewards, unless it has done that itself."""
    old, new = [before[position] for position in after], list(after.values())
    if all(record.step_rewards is None for record in new):
        return after
    if list(map(scale_of, old)) != list(map(scale_of, new)):
        return after
    rewards = {
        tuple(turns): [episode_reward(records[at] for at in turns) for records in (old, new)]
        for turns in episode_positions(old)
    }
    scored = {turns: pair for turns, pair in rewards.items() if None not in pair}
    old_rewards, new_rewards = np.array(list(scored.values())).reshape(-1, 2).T
    if (slope := _slope(old_rewards, new_rewards)) is not None:
        return {position: rescaled(record, slope) for position, record in after.items()}
    for turns, factor in zip(scored, _squash_factors(old_rewards, new_rewards).tolist(), strict=True):
        for at in turns:
            new[at] = rescaled(new[at], factor)
    return dict(zip(after, new, strict=True))


def _slope(old: np.ndarray, new: np.ndarray) -> float | None:
    """The slope of the increasing linear function that takes the old rewards to the new ones, if there is one."""
    if all(map(same_reward, old, new)):
        return 1.0
    distinct = set(merge_ties(old.tolist()))
    if len(distinct) > 1:
        slope = (new[old.argmax()] - new[old.argmin()]) / np.ptp(old)
    else:
        slope = 1.0 if same_reward(old[0], 0) else new[0] / old[0]
    offsets, tolerance = new - slope * old, FIT_TOLERANCE * np.abs(new).max()
    if slope <= 0 or np.ptp(offsets) > tolerance:
        return None
    if same_reward(slope, 1):
        return 1.0
    # Any two rewards lie on a line, so with so few the change may equally be a penalty. Of the two readings, the one
    # with the smaller factor can neither magnify a step reward nor turn its sign.
    is_proportional = len(distinct - {0.0}) > 1 and np.abs(offsets).max() <= tolerance
    return float(slope if len(distinct) > 2 or is_proportional else min(slope, 1.0))


def _squash_factors(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Each episode's new reward over its old one if the operator squashed them, as a clip or tanh does, and else ones.

    Squashing keeps the rewards' order, ties and signs, and shrinks a reward by a larger share the further it is from 0.
    """
    old, new = (np.array(merge_ties([0.0, *rewards.tolist()])) for rewards in (old, new))  # so that 0 must stay 0
    old, new = old - old[0], new - new[0]
    factors = np.divide(new, old, out=np.ones_like(old), where=old != 0)
    order = old.argsort()
    old_gaps, new_gaps = np.diff(old[order]), np.diff(new[order])
    keeps_order = (new_gaps >= 0).all() and not new_gaps[old_gaps == 0].any()
    outward = np.diff(factors[order]) * np.sign(old[order][1:] + old[order][:-1])
    shrunk = set(old[factors < 1 - FIT_TOLERANCE])
    may_be_a_penalty = len(shrunk) == 1 and min(shrunk) > 0
    is_squashed = keeps_order and (outward <= FIT_TOLERANCE).all() and len(set(old[1:])) > 1 and not may_be_a_penalty
    return (factors if is_squashed else np.ones_like(old))[1:]
