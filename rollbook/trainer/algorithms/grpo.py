"""GRPO: an episode's advantage is its reward relative to its group's, and the loss is PPO's clipped surrogate."""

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
    """PPO's clipped loss against the trainer's logprobs at the start of the step, times a truncated importance weight.

    The clip thus limits only how far this step moves the policy. The importance weight corrects for the difference from
    the sampler, whether it comes from staleness or from rounding.
    """

    clip_low: float = Field(0.2, ge=0, le=1)  # The probability ratio is clipped at 1 minus this.
    clip_high: float = Field(0.2, ge=0)  # The probability ratio is clipped at 1 plus this.
    importance_cap: float = Field(2.0, ge=1)  # The largest importance weight.

    def _log_ratio(self, tokens: Tokens) -> "Tensor":
        return tokens.logprobs.detach() - tokens.old_logprobs

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        """Return each token's clipped loss times its importance weight, and metrics."""
        ratio = self._log_ratio(tokens).exp()
        bounded = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        clipped = ((tokens.advantages > 0) & (ratio > bounded)) | ((tokens.advantages < 0) & (ratio < bounded))
        # `exp(x - x.detach())` is 1. It gives the ratio its gradient after the cap, so that nothing can overflow.
        unclipped = ratio.clamp(max=self.importance_cap) * (tokens.logprobs - tokens.logprobs.detach()).exp()
        weights, metrics = tokens.importance_weights(self.importance_cap)
        return -weights * tokens.advantages * bounded.where(clipped, unclipped), metrics | {"clipped": clipped}


class GroupRelative(Algorithm):
    """Computes advantages by normalizing the rewards within each group, without a value function."""

    normalize_std: bool = True  # If true, advantages are divided by the standard deviation of the group's rewards.
    step_weight: float = Field(0.0, ge=0)  # Above 0, a step reward credits only the tokens before it.
    step_discount: float = Field(1.0, ge=0, le=1)  # The discount per token on later step rewards.

    def advantages(self, group: Group) -> Advantages:
        """Return each episode's reward minus the group's mean, with `normalize_std` in standard deviations."""
        outcomes = by_episode(group, self._normalize, without_steps=self.step_weight > 0)
        if not self.step_weight:
            return outcomes
        returns = _returns(group, self.step_discount)
        all_returns = np.concatenate(returns)
        normalized = np.zeros_like(all_returns) if all_same(all_returns) else self._normalize(all_returns)
        per_record = np.split(self.step_weight * normalized, np.cumsum([len(row) for row in returns[:-1]], dtype=int))
        return [outcome + step_advantages for outcome, step_advantages in zip(outcomes, per_record, strict=True)]

    def _normalize(self, values: np.ndarray) -> np.ndarray:
        return (values - values.mean()) / (values.std(ddof=1) + 1e-4 if self.normalize_std else 1)


class GRPO(GroupRelative, PPOClipLoss):
    """Group Relative Policy Optimization. With `normalize_std` off and `aggregate: episode_sum`, this is Dr. GRPO."""


def _returns(group: Group, discount: float) -> list[np.ndarray]:
    """Return, for each record's trained tokens, the discounted sum of step rewards up to the end of the episode."""
    records, returns = group.experiences, [np.empty(0)] * len(group.experiences)
    for positions in episode_positions(records):
        discounted_sum = 0.0
        for position in reversed(positions):
            rewards = step_rewards.per_token(records[position])[records[position].action_mask].tolist()
            returns[position] = np.empty(len(rewards))
            for index in reversed(range(len(rewards))):
                discounted_sum = rewards[index] + discount * discounted_sum
                returns[position][index] = discounted_sum
    return returns
