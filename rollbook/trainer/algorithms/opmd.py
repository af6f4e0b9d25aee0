"""Online policy mirror descent (OPMD), in its baseline form and its pairwise form. Neither clips the ratio."""

from typing import TYPE_CHECKING, ClassVar, Literal, cast

import numpy as np
from pydantic import Field

from rollbook.experience import Group
from rollbook.trainer.algorithms.base import Advantages, Aggregate, Algorithm, Metrics, Tokens, by_episode

if TYPE_CHECKING:
    from torch import Tensor


class OPMD(Algorithm):
    needs_old_logprobs: ClassVar[bool] = False

    aggregate: Aggregate = "episode_sum"
    tau: float = Field(1.0, gt=0)
    baseline: Literal["mean", "logavgexp"] = "mean"

    def advantages(self, group: Group) -> Advantages:
        if self.baseline == "mean":
            return by_episode(group, lambda rewards: rewards - rewards.mean())
        return by_episode(group, lambda rewards: rewards - self._log_avg_exp(rewards))

    def _log_avg_exp(self, rewards: np.ndarray) -> float:
        return self.tau * (np.logaddexp.reduce(rewards / self.tau) - np.log(len(rewards)))

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        return -tokens.advantages * tokens.logprobs / (1 + self.tau), {}


class PairwiseOPMD(Algorithm):
    coupled: ClassVar[bool] = True

    tau: float = Field(1.0, gt=0)
    importance_cap: float = Field(2.0, ge=1)

    def advantages(self, group: Group) -> Advantages:
        return by_episode(group, lambda rewards: rewards - rewards.mean())

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        """Return the squared differences of `reward - tau * log ratio`, summed over each group's pairs of episodes.

        For K episodes, that sum is K times the sum of the squared distances from the mean.
        """
        weights, metrics = tokens.importance_weights(self.importance_cap)
        log_ratios = tokens.episode_sums(weights * (tokens.logprobs - tokens.old_logprobs))
        # Subtracting the first episode's value makes equal values exactly 0, which subtracting their mean may not.
        groups = [values - values[0].detach() for values in tokens.by_group(tokens.rewards - self.tau * log_ratios)]
        total = cast("Tensor", sum(len(values) * (values - values.mean()).square().sum() for values in groups))
        return total / len(groups) / (1 + self.tau) ** 2, metrics
