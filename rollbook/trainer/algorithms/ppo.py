"""PPO: a value head gives each token its own advantage."""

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
        """As if every value were 0. A step uses `credit`."""
        return self._gae(group.experiences, [np.zeros(each.action_mask.sum()) for each in group.experiences])

    def credit(self, groups: Sequence[Group], values: Sequence[Sequence[np.ndarray]]) -> list[dict[str, Advantages]]:
        raw = [self._gae(group.experiences, own) for group, own in zip(groups, values, strict=True)]
        together = np.concatenate([each for own in raw for each in own])
        mean, spread = (together.mean(), together.std() + 1e-8) if self.whiten else (0, 1)
        if self.whiten and all_same(together):  # whitening would turn rounding into advantages of full size
            spread = np.inf
        return [
            {
                "advantages": [(each - mean) / spread for each in advantages],
                "returns": [a + v for a, v in zip(advantages, own, strict=True)],
                "old_values": own,
            }
            for advantages, own in zip(raw, values, strict=True)
        ]

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        assert tokens.values is not None
        loss, figures = super().loss(tokens)
        old, returns = tokens.extras["old_values"], tokens.extras["returns"]
        near = old + (tokens.values - old).clamp(-self.value_clip, self.value_clip)
        value_loss = (tokens.values - returns).square().maximum((near - returns).square()) / 2
        return loss + self.value_coef * value_loss, figures | {"value_loss": value_loss, "value": tokens.values}

    def _gae(self, records: Sequence[Experience], values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Over each episode's trained tokens, across its turns. What lies between them takes no time."""
        advantages = [np.zeros(len(own)) for own in values]
        for positions in episode_positions(records):
            # The last trained token gets the outcome, and the step rewards of any tokens that an operator has masked.
            rewards, outcome = {}, step_rewards.outcome([records[position] for position in positions]) or 0.0
            for position in positions:
                steps, mask = step_rewards.per_token(records[position]), records[position].action_mask
                rewards[position] = steps[mask]
                outcome += steps[~mask].sum()
            later, next_value = 0.0, 0.0
            for position in reversed(positions):
                for at in reversed(range(len(values[position]))):
                    value = float(values[position][at])
                    surprise = rewards[position][at] + outcome + self.gamma * next_value - value
                    advantages[position][at] = later = surprise + self.gamma * self.lam * later
                    next_value, outcome = value, 0.0
        return advantages
