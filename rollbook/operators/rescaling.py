"""Keep step rewards in the units of the reward when an operator rescales the reward alone.

An episode's outcome is its reward minus its step rewards. If an operator shrank a reward of -3 to -0.3 and left a step
penalty of -3 as it was, the outcome would become a bonus of 2.7.
"""

import numpy as np

from rollbook import step_rewards
from rollbook.experience import Experience, episode_reward, episodes
from rollbook.rounding import merge_ties, same_reward

Records = dict[int, Experience]  # by position in the group

FIT_TOLERANCE = 1e-5  # relative to the new rewards' size, since an operator may compute in float32


def follow_rescaling(before: Records, after: Records) -> Records:
    """`after`, with its step rewards scaled as the operator scaled the rewards, unless it has done that itself."""
    old, new = [before[position] for position in after], list(after.values())
    if all(record.step_rewards is None for record in new):
        return after
    if list(map(step_rewards.scale_of, old)) != list(map(step_rewards.scale_of, new)):
        return after
    pairs = [[episode_reward(records[at] for at in turns) for records in (old, new)] for turns in episodes(old)]
    factor = _factor(*np.array([pair for pair in pairs if None not in pair]).reshape(-1, 2).T)
    return {position: step_rewards.rescaled(record, factor) for position, record in after.items()}


def _factor(old: np.ndarray, new: np.ndarray) -> float:
    """The slope of the linear function that takes the old rewards to the new ones, or 1 if there is none."""
    if all(map(same_reward, old, new)):
        return 1.0
    distinct = set(merge_ties(old.tolist()))
    if len(distinct) > 1:
        slope = (new[old.argmax()] - new[old.argmin()]) / np.ptp(old)
    else:
        slope = 1.0 if same_reward(old[0], 0) else new[0] / old[0]
    offsets, tolerance = new - slope * old, FIT_TOLERANCE * np.abs(new).max()
    if slope <= 0 or np.ptp(offsets) > tolerance or same_reward(slope, 1):
        return 1.0
    # Any two rewards lie on a line, so with so few the change may equally be a penalty. Of the two readings, the one
    # with the smaller factor can neither magnify a step reward nor turn its sign.
    is_proportional = len(distinct - {0.0}) > 1 and np.abs(offsets).max() <= tolerance
    return float(slope if len(distinct) > 2 or is_proportional else min(slope, 1.0))
