"""PPO, with a value head on the policy and generalized advantage estimation (GAE)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from rollbook.experience import Experience, Group, episode_positions
from rollbook.operators import step_rewards
from rollbook.trainer.algorithms.base import Advantages, Aggregate, Metrics, Tokens
from rollbook.trainer.algorithms.grpo import PPOClipLoss
from rollbook.utils.rounding import all_same

if TYPE_CHECKING:
    from torch import Tensor


class PPO(PPOClipLoss):
    needs_values: ClassVar[bool] = True

    aggregate: Aggregate = "token_mean"
    gamma: float = Field(1.0, ge=0, le=1)
    lam: float = Field(0.95, ge=0, le=1)
    whiten: bool = True
    value_clip: float = Field(0.2, gt=0)
    value_coef: float = Field(0.1, ge=0)
    value_learning_rate: float = Field(1e-4, ge=0)

    def advantages(self, group: Group) -> Advantages:
        """Return the GAE advantages as if every value were 0. Training uses `credit`, which has the real values."""
        return self._gae(group.experiences, [np.zeros(record.action_mask.sum()) for record in group.experiences])

    def credit(self, groups: Sequence[Group], values: Sequence[Sequence[np.ndarray]]) -> list[dict[str, Advantages]]:
        gaes = [self._gae(group.experiences, old_values) for group, old_values in zip(groups, values, strict=True)]
        flat = np.concatenate([advantages for gae in gaes for advantages in gae])
        mean, std = (flat.mean(), flat.std() + 1e-8) if self.whiten else (0, 1)
        if self.whiten and all_same(flat):  # Whitening would scale rounding errors up to full-size advantages.
            std = np.inf
        return [
            {
                "advantages": [(advantages - mean) / std for advantages in gae],
                "returns": [advantages + value for advantages, value in zip(gae, old_values, strict=True)],
                "old_values": old_values,
            }
            for gae, old_values in zip(gaes, values, strict=True)
        ]

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        assert tokens.values is not None
        loss, metrics = super().loss(tokens)
        old_values, returns = tokens.extras["old_values"], tokens.extras["returns"]
        clipped_values = old_values + (tokens.values - old_values).clamp(-self.value_clip, self.value_clip)
        value_loss = (tokens.values - returns).square().maximum((clipped_values - returns).square()) / 2
        return loss + self.value_coef * value_loss, metrics | {"value_loss": value_loss, "value": tokens.values}

    def _gae(self, records: Sequence[Experience], values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run GAE over each episode's trained tokens, across its turns. Masked tokens do not count as time steps."""
        advantages = [np.zeros(len(record_values)) for record_values in values]
        for positions in episode_positions(records):
            # The last trained token gets the outcome, and the step rewards of any tokens that an operator has masked.
            rewards, outcome = {}, step_rewards.outcome([records[position] for position in positions]) or 0.0
            for position in positions:
                token_rewards, mask = step_rewards.per_token(records[position]), records[position].action_mask
                rewards[position] = token_rewards[mask]
                outcome += token_rewards[~mask].sum()
            advantage, next_value = 0.0, 0.0
            for position in reversed(positions):
                for index in reversed(range(len(values[position]))):
                    value = float(values[position][index])
                    td_error = rewards[position][index] + outcome + self.gamma * next_value - value
                    advantage = td_error + self.gamma * self.lam * advantage
                    advantages[position][index] = advantage
                    next_value, outcome = value, 0.0
        return advantages
