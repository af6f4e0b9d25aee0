"""The built-in operators, which are also examples for writing your own (docs/operators.md).

An operator takes the records of one group and returns those to keep, changed with `replace` or as they are. A record
is one turn, and all the turns of an episode carry the episode's reward, so most operators work on whole episodes.
"""

import hashlib
from collections.abc import Callable
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from rollbook.experience import Experience, episode_positions, episode_reward
from rollbook.operators import step_rewards
from rollbook.operators.tracking import sampled_tokens
from rollbook.plugins import Options
from rollbook.utils.rounding import all_same, at_least, merge_ties

Records = list[Experience]


class MaskResponseTruncated(Options):
    """Masks a truncated episode's tokens out of the loss. Its reward still counts toward the group's baseline."""

    scope: Literal["episode", "response"] = "episode"  # With "response", only the truncated turn is masked.

    def __call__(self, experiences: Records) -> Records:
        records = []
        for episode in _episodes(experiences):
            mask_every_turn = self.scope == "episode" and _is_truncated(episode)
            for record in episode:
                if mask_every_turn or record.truncate_status:
                    record = record.replace(action_mask=np.zeros_like(record.action_mask))
                records.append(record)
        return records


class DropTruncated(Options):
    """Drops truncated episodes, which also removes them from the group's baseline."""

    def __call__(self, experiences: Records) -> Records:
        return _keep_episodes(experiences, lambda episode: not _is_truncated(episode))


class RewardRange(Options):
    """Drops episodes whose reward is below `min` or above `max`. Episodes without a reward are kept."""

    min: float = -np.inf  # The lowest reward to keep.
    max: float = np.inf  # The highest reward to keep.

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError("min must not be above max.")
        return self

    def __call__(self, experiences: Records) -> Records:
        return _keep_episodes(experiences, self._is_in_range)

    def _is_in_range(self, episode: Records) -> bool:
        reward = episode_reward(episode)
        return reward is None or (at_least(reward, self.min) and at_least(self.max, reward))


class DropEqualRewards(Options):
    """Drops a group whose scored episodes all have the same reward, because all its advantages would be zero."""

    tolerance: float = Field(0.0, ge=0)  # Rewards that differ by at most this much count as equal.

    def __call__(self, experiences: Records) -> Records:
        rewards = _episode_rewards(experiences)
        return [] if len(rewards) and all_same(rewards, self.tolerance) else experiences


class DropDuplicates(Options):
    """Keeps only the first of any episodes in a group that have identical tokens and inputs."""

    def __call__(self, experiences: Records) -> Records:
        first_episodes: dict[tuple[bytes, ...], Records] = {}
        for episode in _episodes(experiences):
            # The key holds digests, because copies of every turn's context would grow with the square of the turns.
            arrays = (array for record in episode for array in (record.tokens, *record.inputs.values()))
            key = tuple(hashlib.sha256(array.tobytes()).digest() for array in arrays)
            first_episodes.setdefault(key, episode)
        return [record for episode in first_episodes.values() for record in episode]


class LengthPenalty(Options):
    """Subtracts `per_token` from an episode's reward for each token that it sampled."""

    rescales_rewards: ClassVar[bool] = False  # Otherwise the pipeline would rescale step rewards to match.

    per_token: float = Field(0.001, ge=0)  # The penalty for one token.

    def __call__(self, experiences: Records) -> Records:
        return _rescore(experiences, lambda reward, episode: reward - self.per_token * _length(episode))


class OverlongPenalty(Options):
    """Subtracts DAPO's soft length penalty, which rises to `penalty` over the `buffer_tokens` before `max_tokens`."""

    rescales_rewards: ClassVar[bool] = False  # Otherwise the pipeline would rescale step rewards to match.

    max_tokens: int = Field(ge=1)  # The length from which the whole penalty applies.
    buffer_tokens: int = Field(ge=1)  # The number of tokens over which the penalty rises.
    penalty: float = Field(1.0, ge=0)  # The largest penalty.

    def __call__(self, experiences: Records) -> Records:
        return _rescore(experiences, lambda reward, episode: reward - self._penalty_at(_length(episode)))

    def _penalty_at(self, length: int) -> float:
        return float(np.interp(length, [self.max_tokens - self.buffer_tokens, self.max_tokens], [0, self.penalty]))


class NormalizeRewards(Options):
    """Normalizes a group's rewards to mean 0 and, with `scale`, standard deviation 1. Step rewards are scaled too."""

    scale: bool = True  # If false, only the mean is subtracted.

    def __call__(self, experiences: Records) -> Records:
        rewards = _episode_rewards(experiences)
        if all_same(rewards):
            return _rescore(experiences, lambda reward, episode: 0.0)
        std = rewards.std() if self.scale else 1.0
        # Rewards that differ only by rounding count as equal, so that normalizing does not amplify the difference.
        merged = dict(zip(rewards, merge_ties(rewards.tolist()), strict=True))
        records = _rescore(experiences, lambda reward, episode: (merged[reward] - rewards.mean()) / std)
        return [step_rewards.rescaled(record, float(1 / std)) for record in records]


class PriorityFromSpread(Options):
    """Sets a group's priority to the standard deviation of its rewards, because mixed outcomes teach the most."""

    def __call__(self, experiences: Records) -> Records:
        rewards = _episode_rewards(experiences)
        priority = 0.0 if all_same(rewards) else rewards.std()
        return [record.replace(priority=priority) for record in experiences]


def rejected_side(experiences: Records) -> Records:
    """Drop the rejected response of an imported preference pair. SFT runs this operator without being asked."""
    # An import stores a pair as two records that no policy sampled, with the rewards 1 and 0.
    is_pair = [(record.reward, record.policy_version) for record in experiences] == [(1, None), (0, None)]
    return experiences[:1] if is_pair else experiences


def _episodes(records: Records) -> list[Records]:
    return [[records[position] for position in positions] for positions in episode_positions(records)]


def _episode_rewards(records: Records) -> np.ndarray:
    rewards = [episode_reward(episode) for episode in _episodes(records)]
    return np.array([reward for reward in rewards if reward is not None])


def _is_truncated(episode: Records) -> bool:
    return any(record.truncate_status for record in episode)


def _length(episode: Records) -> int:
    return sum(sampled_tokens(record) for record in episode)


def _keep_episodes(records: Records, should_keep: Callable[[Records], bool]) -> Records:
    return [record for episode in _episodes(records) if should_keep(episode) for record in episode]


def _rescore(records: Records, new_reward: Callable[[float, Records], float]) -> Records:
    """Give every turn of each scored episode the reward `new_reward(reward, episode)`."""
    rescored = []
    for episode in _episodes(records):
        reward = episode_reward(episode)
        if reward is not None:
            reward = new_reward(reward, episode)
        rescored += [record.replace(reward=reward) for record in episode]
    return rescored
