"""Online policy mirror descent, in two forms. Neither has an importance ratio or a clip."""

from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from rollbook.experience import Group
from rollbook.trainer.algorithms.base import Aggregate, Algorithm, Credit, Figures, Tokens, by_episode

if TYPE_CHECKING:
    from torch import Tensor


class OPMD(Algorithm):
    aggregate: Aggregate = "episode_sum"
    tau: float = Field(1.0, gt=0)
    baseline: Literal["mean", "logavgexp"] = "mean"

    def advantages(self, group: Group) -> Credit:
        if self.baseline == "mean":
            return by_episode(group, lambda r: r - r.mean())
        return by_episode(group, lambda r: r - self.tau * (np.logaddexp.reduce(r / self.tau) - np.log(len(r))))

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Figures]":
        return -tokens.advantages * tokens.logprobs / (1 + self.tau), {}


class PairwiseOPMD(Algorithm):
    coupled: ClassVar[bool] = True

    tau: float = Field(1.0, gt=0)

    def advantages(self, group: Group) -> Credit:
        return by_episode(group, lambda rewards: rewards - rewards.mean())

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Figures]":
        """The sum over K episodes' pairs of (a - b)² is K times the sum of their squared distances from the mean."""
        groups = tokens.by_group(tokens.rewards - self.tau * tokens.episode_sums(tokens.logprobs - tokens.sampled))
        total: Tensor = sum(len(own) * (own - own.mean()).square().sum() for own in groups)  # type: ignore[assignment]
        return total / len(groups) / (1 + self.tau) ** 2, {}
