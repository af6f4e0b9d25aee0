"""Split an episode's reward into its step rewards and its outcome, for algorithms that credit the two separately."""

from collections.abc import Sequence

import numpy as np

from rollbook.experience import Experience, episode_reward, finite

# Keys of a record's `info`, which is where operators' changes are stored.
SCALE = "step_reward_scale"  # the factor by which operators have rescaled the reward, and so the step rewards in it
TRUNCATED = "episode_truncated"  # set on the remaining turns when an operator drops the turn that was truncated


def scale_of(record: Experience) -> float:
    return finite(f"info['{SCALE}']", record.info.get(SCALE, 1.0))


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
