"""GRPO: an episode's advantage is its reward against its group's, under a clipped importance ratio."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from rollbook.experience import Group, episode_reward, episodes
from rollbook.trainer.algorithms import Algorithm, Tokens

if TYPE_CHECKING:
    from torch import Tensor


class GRPO(Algorithm):
    clip_low: float = Field(0.2, ge=0, le=1)
    clip_high: float = Field(0.2, ge=0)
    importance_cap: float = Field(2.0, ge=1)
    kl_coef: float = Field(0.0, ge=0)

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    def advantages(self, group: Group) -> list[float]:
        records, advantages = group.experiences, np.zeros(len(group.experiences))
        members = [(positions, episode_reward(records[p] for p in positions)) for positions in episodes(records)]
        rewards = np.array([reward for _, reward in members if reward is not None])
        if len(rewards) and np.ptp(rewards):
            for positions, reward in members:
                if reward is not None:
                    advantages[positions] = (reward - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        return list(advantages.tolist())

    def loss(self, tokens: Tokens) -> "tuple[Tensor, dict[str, Tensor]]":
        # The weight is the importance ratio truncated at the cap, and zero where PPO's clip would bind. Through
        # `exp(x - x.detach())`, which is 1, the loss has PPO's gradient and cannot overflow.
        ratio = (tokens.logprobs - tokens.sampled).detach().exp()
        gains, bounded = tokens.advantages > 0, ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        clipped = (gains & (ratio > bounded)) | ((tokens.advantages < 0) & (ratio < bounded))
        weight = ratio.clamp(max=self.importance_cap)
        loss = -tokens.advantages * bounded.where(clipped, weight * (tokens.logprobs - tokens.logprobs.detach()).exp())
        figures = {"clipped": clipped, "importance_weight": weight, "importance_capped": ratio > self.importance_cap}
        if tokens.reference is not None:
            gap = tokens.reference - tokens.logprobs
            figures["kl"] = gap.exp() - gap - 1
            loss = loss + self.kl_coef * figures["kl"]
        return loss, figures
