"""GRPO: an episode's advantage is its reward against its group's, under a clipped importance ratio."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from rollbook.experience import Group, episode_positions
from rollbook.operators import step_rewards
from rollbook.trainer.algorithms.base import Advantages, Algorithm, Metrics, Tokens, by_episode
from rollbook.utils.rounding import all_same

if TYPE_CHECKING:
    from torch import Tensor


class PPOClipLoss(Algorithm):
    """PPO's loss against the trainer's logprobs at the start of the step, times a truncated importance weight.

    The clip then limits only how far this step moves the policy. How the sampler differs, by staleness or by rounding,
    goes into the weight.
    """

    clip_low: float = Field(0.2, ge=0, le=1)
    clip_high: float = Field(0.2, ge=0)
    importance_cap: float = Field(2.0, ge=1)

    def _log_ratio(self, tokens: Tokens) -> "Tensor":
        log_ratio: Tensor = tokens.logprobs.detach() - tokens.old_logprobs
        return log_ratio

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        ratio = self._log_ratio(tokens).exp()
        bounded = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        clipped = ((tokens.advantages > 0) & (ratio > bounded)) | ((tokens.advantages < 0) & (ratio < bounded))
        # `exp(x - x.detach())` is 1. It gives the ratio its gradient after the cap, so that nothing can overflow.
        unclipped = ratio.clamp(max=self.importance_cap) * (tokens.logprobs - tokens.logprobs.detach()).exp()
        weights, metrics = tokens.importance_weights(self.importance_cap)
        return -weights * tokens.advantages * bounded.where(clipped, unclipped), metrics | {"clipped": clipped}


class GroupRelative(Algorithm):
    """Advantages from a group's rewards alone."""

    normalize_std: bool = True
    step_weight: float = Field(0.0, ge=0)  # above 0, step rewards credit the tokens before them, not the whole episode
    step_discount: float = Field(1.0, ge=0, le=1)

    def advantages(self, group: Group) -> Advantages:
        outcomes = by_episode(group, self._standardised, without_steps=self.step_weight > 0)
        if not self.step_weight:
            return outcomes
        returns = _returns(group, self.step_discount)
        together = np.concatenate(returns)
        credit = np.zeros_like(together) if all_same(together) else self._standardised(together)
        apart = np.split(self.step_weight * credit, np.cumsum([len(each) for each in returns[:-1]], dtype=int))
        return [outcome + own for outcome, own in zip(outcomes, apart, strict=True)]

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        scores: np.ndarray = (values - values.mean()) / (values.std(ddof=1) + 1e-4 if self.normalize_std else 1)
        return scores


class GRPO(GroupRelative, PPOClipLoss):
    """With `normalize_std` off and `aggregate: episode_sum`, this is Dr. GRPO."""


def _returns(group: Group, discount: float) -> list[np.ndarray]:
    """For each record and each token on its mask, the discounted step rewards from there to its episode's end."""
    records, returns = group.experiences, [np.empty(0)] * len(group.experiences)
    for positions in episode_positions(records):
        later = 0.0
        for position in reversed(positions):
            rewards = step_rewards.per_token(records[position])[records[position].action_mask].tolist()
            returns[position] = np.empty(len(rewards))
            for at in reversed(range(len(rewards))):
                later = rewards[at] + discount * later
                returns[position][at] = later
    return returns
