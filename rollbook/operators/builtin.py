"""The built-in operators. All but the mask decide by whole episodes."""

import hashlib
from collections.abc import Callable
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from rollbook.experience import Experience, episode_positions, episode_reward
from rollbook.operators import step_rewards
from rollbook.operators.marks import sampled_tokens
from rollbook.plugins import Options
from rollbook.utils.rounding import all_same, at_least, merge_ties

Records = list[Experience]


class MaskResponseTruncated(Options):
    """Keep a cut-off reply, and its reward in the baseline, but train on none of its tokens."""

    scope: Literal["episode", "response"] = "episode"

    def __call__(self, experiences: Records) -> Records:
        units = _episodes(experiences) if self.scope == "episode" else [[e] for e in experiences]
        cut = {id(e) for unit in units if any(e.truncate_status for e in unit) for e in unit}
        return [e.replace(action_mask=np.zeros_like(e.action_mask)) if id(e) in cut else e for e in experiences]


class DropTruncated(Options):
    """Drop cut-off episodes, so that they leave the baseline too."""

    def __call__(self, experiences: Records) -> Records:
        return _keep(experiences, lambda episode: not any(e.truncate_status for e in episode))


class RewardRange(Options):
    """Drop judged episodes whose reward is below `min` or above `max`."""

    min: float = -np.inf
    max: float = np.inf

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min must not be above max.")
        return self

    def __call__(self, experiences: Records) -> Records:
        return _keep(experiences, lambda episode: self._allows(episode_reward(episode)))

    def _allows(self, reward: float | None) -> bool:
        return reward is None or (at_least(reward, self.min) and at_least(self.max, reward))


class DropEqualRewards(Options):
    """Drop a group whose judged episodes all have one reward: every advantage in it would be zero."""

    tolerance: float = Field(0.0, ge=0)

    def __call__(self, experiences: Records) -> Records:
        rewards = _rewards(experiences)
        return [] if len(rewards) and all_same(rewards, self.tolerance) else experiences


class DropDuplicates(Options):
    """Keep the first of the episodes in a group that have the same tokens."""

    def __call__(self, experiences: Records) -> Records:
        first: dict[tuple[bytes, ...], Records] = {}
        return _keep(experiences, lambda episode: first.setdefault(_content(episode), episode) is episode)


class LengthPenalty(Options):
    """Take `per_token` off the reward for each token that the episode sampled."""

    rescales_rewards: ClassVar[bool] = False

    per_token: float = Field(0.001, ge=0)

    def __call__(self, experiences: Records) -> Records:
        return _rescore(experiences, lambda reward, episode: reward - self.per_token * _length(episode))


class OverlongPenalty(Options):
    """DAPO's soft limit: the penalty rises from 0 to `penalty` over the last `buffer_tokens` before `max_tokens`."""

    rescales_rewards: ClassVar[bool] = False

    max_tokens: int = Field(ge=1)
    buffer_tokens: int = Field(ge=1)
    penalty: float = Field(1.0, ge=0)

    def __call__(self, experiences: Records) -> Records:
        ramp = [self.max_tokens - self.buffer_tokens, self.max_tokens], [0, self.penalty]
        return _rescore(experiences, lambda reward, episode: reward - float(np.interp(_length(episode), *ramp)))


class NormalizeRewards(Options):
    """Give the group's rewards mean 0 and, with `scale`, standard deviation 1. Step rewards are scaled alike."""

    scale: bool = True

    def __call__(self, experiences: Records) -> Records:
        rewards = _rewards(experiences)
        if all_same(rewards):
            return _rescore(experiences, lambda *_: 0.0)
        spread = rewards.std() if self.scale else 1.0
        merged = dict(zip(rewards, merge_ties(rewards.tolist()), strict=True))
        records = _rescore(experiences, lambda reward, _: (merged[reward] - rewards.mean()) / spread)
        return [step_rewards.rescaled(record, float(1 / spread)) for record in records]


class PriorityFromSpread(Options):
    """Set the group's priority to the standard deviation of its rewards: mixed outcomes teach most."""

    def __call__(self, experiences: Records) -> Records:
        rewards = _rewards(experiences)
        return [e.replace(priority=0.0 if all_same(rewards) else rewards.std()) for e in experiences]


def rejected_side(experiences: Records) -> Records:
    """SFT runs this by itself, so that of an imported preference pair it imitates the chosen side alone."""
    is_pair = [(e.reward, e.policy_version) for e in experiences] == [(1, None), (0, None)]
    return experiences[:1] if is_pair else experiences


def _episodes(records: Records) -> list[Records]:
    return [[records[position] for position in positions] for positions in episode_positions(records)]


def _rewards(records: Records) -> np.ndarray:
    return np.array([reward for episode in _episodes(records) if (reward := episode_reward(episode)) is not None])


def _length(episode: Records) -> int:
    return sum(sampled_tokens(e) for e in episode)


def _content(episode: Records) -> tuple[bytes, ...]:
    """Digests, because a copy of every turn's context would grow with the square of the turns."""
    return tuple(hashlib.sha256(array.tobytes()).digest() for e in episode for array in (e.tokens, *e.inputs.values()))


def _keep(records: Records, wanted: Callable[[Records], bool]) -> Records:
    return [e for episode in _episodes(records) if wanted(episode) for e in episode]


def _rescore(records: Records, score: Callable[[float, Records], float]) -> Records:
    rescored = []
    for episode in _episodes(records):
        if (reward := episode_reward(episode)) is not None:
            reward = score(reward, episode)
        rescored += [e.replace(reward=reward) for e in episode]
    return rescored
