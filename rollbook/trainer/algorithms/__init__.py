"""An algorithm says how credit is given and what the loss is. It imports no torch until it runs."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rollbook.experience import Group, episodes
from rollbook.plugins import Options

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of a micro-batch. Every tensor has one entry for each."""

    logprobs: "Tensor"  # under the current weights, with gradients
    sampled: "Tensor"  # as sampled; for offline data, `logprobs` without gradients
    reference: "Tensor | None"  # under the base model, if the algorithm asks for it
    advantages: "Tensor"


class Algorithm(Options):
    @property
    def needs_reward(self) -> bool:
        return True

    @property
    def needs_reference(self) -> bool:
        return False

    @abstractmethod
    def advantages(self, group: Group) -> Sequence[float | np.ndarray]:
        """For each record, one number, or one for each token on its mask."""

    @abstractmethod
    def loss(self, tokens: Tokens) -> "tuple[Tensor, dict[str, Tensor]]":
        """Each token's loss, and per-token figures whose means become `train/<name>` metrics."""

    def weights(self, groups: Sequence[Group]) -> list[float]:
        """For each record of the batch, what its tokens' losses are multiplied by before all are summed.

        The weights come from the whole batch, so the gradient does not depend on how the batch is split. By default
        they give the mean over episodes of the mean over each episode's tokens.
        """
        count = sum(len(episodes(group.experiences)) for group in groups)
        weights = []
        for group in groups:
            own = np.zeros(len(group.experiences))
            for positions in episodes(group.experiences):
                own[positions] = 1 / (count * max(1, sum(group.experiences[p].action_mask.sum() for p in positions)))
            weights += own.tolist()
        return weights
