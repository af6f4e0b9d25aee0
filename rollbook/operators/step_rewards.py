"""Split an episode's reward into step rewards and an outcome, and keep the split valid when operators rescale rewards.

The outcome is the reward minus the step rewards. An operator changes only the total. If it shrank a reward of -3 to
-0.3, and a step penalty of -3 stayed as it was, the outcome would become a bonus of 2.7. So `follow_rescaling` infers
the operator's scale factor, and stores it for the step rewards.
"""

from collections.abc import Sequence

import numpy as np

from rollbook.experience import Experience, episode_positions, episode_reward, require_finite
from rollbook.utils.rounding import merge_ties, same_reward

# These two are keys of a record's `info`, because operators' changes to `step_rewards` itself are not stored.
SCALE = "step_reward_scale"  # the factor by which operators have rescaled the reward, and so the step rewards in it
TRUNCATED = "episode_truncated"  # set on the remaining turns when an operator drops the turn that was truncated

FIT_TOLERANCE = 1e-5  # relative to the size of the new rewards, since an operator may compute in float32

RecordsByPosition = dict[int, Experience]


def _scale(record: Experience) -> float:
    return require_finite(f"info['{SCALE}']", record.info.get(SCALE, 1.0))


def rescaled(record: Experience, factor: float) -> Experience:
    """Return the record with its step rewards multiplied by `factor`. The caller must change `reward` to match."""
    if record.step_rewards is None or factor == 1:
        return record
    return record.replace(info=record.info | {SCALE: _scale(record) * factor})


def per_token(record: Experience) -> np.ndarray:
    """Return the step reward at each of a record's tokens, in the units of its `reward`."""
    if record.step_rewards is None:
        return np.zeros(len(record.tokens))
    return record.step_rewards.astype(np.float64) * _scale(record)


def outcome(episode: Sequence[Experience]) -> float | None:
    """Return an episode's reward minus its step rewards. `truncated_reward` never includes them, so it stays whole."""
    reward = episode_reward(episode)
    if reward is None or any(record.truncate_status or record.info.get(TRUNCATED) for record in episode):
        return reward
    return reward - sum(float(per_token(record).sum()) for record in episode)


def rounding_error(episode: Sequence[Experience]) -> float:
    """Return a bound on the error in `outcome`, which arises because step rewards are stored in float32."""
    return float(np.finfo(np.float32).eps) * sum(float(np.abs(per_token(record)).sum()) for record in episode)


def follow_rescaling(before: RecordsByPosition, after: RecordsByPosition) -> RecordsByPosition:
    """Return an operator's output, `after`, with the step rewards scaled as the operator scaled the rewards."""
    if all(record.step_rewards is None for record in after.values()):
        return after
    if any(_scale(before[position]) != _scale(record) for position, record in after.items()):
        return after  # The operator has scaled them itself.
    positions = list(after)
    episodes, old_rewards, new_rewards = [], [], []
    for turns in episode_positions(list(after.values())):
        episode = [positions[turn] for turn in turns]
        old_reward = episode_reward(before[position] for position in episode)
        new_reward = episode_reward(after[position] for position in episode)
        if old_reward is not None and new_reward is not None:
            episodes.append(episode)
            old_rewards.append(old_reward)
            new_rewards.append(new_reward)
    old, new = np.array(old_rewards), np.array(new_rewards)
    if (slope := _slope(old, new)) is not None:
        return {position: rescaled(record, slope) for position, record in after.items()}
    squashed = dict(after)
    for episode, factor in zip(episodes, _squash_factors(old, new).tolist(), strict=True):
        squashed |= {position: rescaled(after[position], factor) for position in episode}
    return squashed


def _slope(old: np.ndarray, new: np.ndarray) -> float | None:
    """Return the slope of the increasing linear function that maps the old rewards to the new ones, or None."""
    if all(map(same_reward, old, new)):
        return 1.0
    distinct = set(merge_ties(old.tolist()))
    if len(distinct) > 1:
        slope = (new[old.argmax()] - new[old.argmin()]) / np.ptp(old)
    else:
        slope = 1.0 if same_reward(old[0], 0) else new[0] / old[0]
    offsets = new - slope * old
    tolerance = FIT_TOLERANCE * np.abs(new).max()
    if slope <= 0 or np.ptp(offsets) > tolerance:
        return None
    if same_reward(slope, 1):
        return 1.0
    # Any two rewards lie on a line, so with only two, the change could equally be a penalty. Assuming the smaller of
    # the two factors can neither magnify a step reward nor flip its sign.
    is_proportional = len(distinct - {0.0}) > 1 and np.abs(offsets).max() <= tolerance
    return float(slope if len(distinct) > 2 or is_proportional else min(slope, 1.0))


def _squash_factors(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return `new / old` if an operator squashed the rewards, as clipping or tanh does, and otherwise ones.

    Squashing keeps the rewards' order, ties and signs, and shrinks a reward by a larger share the further it is from 0.
    """
    # A reward of 0 is put first, so that the checks below also require that 0 stays 0.
    old = np.array(merge_ties([0.0, *old.tolist()]))
    new = np.array(merge_ties([0.0, *new.tolist()]))
    old, new = old - old[0], new - new[0]
    factors = np.divide(new, old, out=np.ones_like(old), where=old != 0)
    order = old.argsort()
    old_gaps, new_gaps = np.diff(old[order]), np.diff(new[order])
    keeps_order = (new_gaps >= 0).all() and not new_gaps[old_gaps == 0].any()
    factor_growth_outward = np.diff(factors[order]) * np.sign(old[order][1:] + old[order][:-1])
    shrinks_more_outward = (factor_growth_outward <= FIT_TOLERANCE).all()
    shrunk = set(old[factors < 1 - FIT_TOLERANCE])
    may_be_a_penalty = len(shrunk) == 1 and min(shrunk) > 0
    is_squashed = keeps_order and shrinks_more_outward and len(set(old[1:])) > 1 and not may_be_a_penalty
    return (factors if is_squashed else np.ones_like(old))[1:]
