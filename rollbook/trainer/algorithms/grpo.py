"""GRPO: an episode's advantage is its reward against its group's, under a clipped importance ratio."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from rollbook.experience import Group, episodes
from rollbook.trainer.algorithms.base import Algorithm, Credit, Figures, Tokens, by_episode

if TYPE_CHECKING:
    from torch import Tensor


class Clipped(Algorithm):
    """PPO's loss, against the logprobs that were stored at sampling."""

    clip_low: float = Field(0.2, ge=0, le=1)
    clip_high: float = Field(0.2, ge=0)
    importance_cap: float = Field(2.0, ge=1)

    def _log_ratio(self, tokens: Tokens) -> "Tensor":
        return (tokens.logprobs - tokens.sampled).detach()

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Figures]":
        # The weight is the importance ratio truncated at the cap, and zero where PPO's clip would bind. Through
        # `exp(x - x.detach())`, which is 1, the loss has PPO's gradient and cannot overflow.
        ratio = self._log_ratio(tokens).exp()
        gains, bounded = tokens.advantages > 0, ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        clipped = (gains & (ratio > bounded)) | ((tokens.advantages < 0) & (ratio < bounded))
        weight = ratio.clamp(max=self.importance_cap)
        loss = -tokens.advantages * bounded.where(clipped, weight * (tokens.logprobs - tokens.logprobs.detach()).exp())
        return loss, {"clipped": clipped, "importance_weight": weight, "importance_capped": ratio > self.importance_cap}


class GroupRelative(Algorithm):
    """Advantages from a group's rewards alone."""

    normalize_std: bool = True
    step_weight: float = Field(0.0, ge=0)  # above 0, step rewards credit the tokens before them, not the whole episode
    step_discount: float = Field(1.0, ge=0, le=1)

    def advantages(self, group: Group) -> Credit:
        outcomes = by_episode(group, self._standardised, without_steps=self.step_weight > 0)
        if not self.step_weight:
            return outcomes
        returns = _returns(group, self.step_discount)
        together = np.concatenate(returns)
        credit = self._standardised(together) if len(together) > 1 else 0 * together
        apart = np.split(self.step_weight * credit, np.cumsum([len(each) for each in returns[:-1]], dtype=int))
        return [outcome + own for outcome, own in zip(outcomes, apart, strict=True)]

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        scores: np.ndarray = (values - values.mean()) / (values.std(ddof=1) + 1e-4 if self.normalize_std else 1)
        return scores


class GRPO(GroupRelative, Clipped):
    """With `normalize_std` off and `aggregate: episode_sum`, this is Dr. GRPO."""


def _returns(group: Group, discount: float) -> list[np.ndarray]:
    """For each record and each token on its mask, the discounted step rewards from there to its episode's end."""
    records, returns = group.experiences, [np.empty(0)] * len(group.experiences)
    for positions in episodes(records):
        later = 0.0
        for position in reversed(positions):
            mask, rewards = records[position].action_mask, records[position].step_rewards
            own = [0.0] * np.count_nonzero(mask) if rewards is None else rewards[mask].tolist()
            returns[position] = np.empty(len(own))
            for at in reversed(range(len(own))):
                later = own[at] + discount * later
                returns[position][at] = later
    return returns
