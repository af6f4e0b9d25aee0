"""What all algorithms share: the tokens that a loss sees, how their losses are weighed, and the two regularisers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from rollbook.experience import Group, episode_reward, episodes
from rollbook.plugins import Options

if TYPE_CHECKING:
    from torch import Tensor

Credit = Sequence[float | np.ndarray]  # for each record, one number, or one for each token on its mask
Figures = dict[str, "Tensor"]  # for each token; their means become `train/<name>` metrics


@dataclass(frozen=True)
class Tokens:
    """Trained tokens. Every tensor has one entry for each."""

    logprobs: "Tensor"  # under the current weights, with gradients
    sampled: "Tensor"  # as sampled; for offline data, `logprobs` without gradients
    advantages: "Tensor"
    reference: "Tensor | None" = None  # logprobs under the first weights, if the algorithm asks for them
    exact_kl: "Tensor | None" = None  # from the reference, over all legal actions; only a game policy has it
    entropy: "Tensor | None" = None  # if `entropy_coef` asks for it


class Algorithm(Options):
    aggregate: Literal["episode_mean", "token_mean", "episode_sum"] = "episode_mean"
    kl_coef: float = Field(0.0, ge=0)
    entropy_coef: float = Field(0.0, ge=0)

    @property
    def needs_reward(self) -> bool:
        return True

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @abstractmethod
    def advantages(self, group: Group) -> Credit: ...

    @abstractmethod
    def loss(self, tokens: Tokens) -> "tuple[Tensor, Figures]":
        """Each token's loss."""

    def weights(self, groups: Sequence[Group]) -> list[float]:
        """For each record, what its tokens' losses are multiplied by before all are summed.

        The weights come from all the groups of an update, so its gradient does not depend on how it is split.
        """
        weights, count, tokens = [], 0, 0
        for group in groups:
            lengths, own = (
                [int(np.count_nonzero(each.action_mask)) for each in group.experiences],
                [1.0] * len(group.experiences),
            )
            for positions in episodes(group.experiences):
                length = sum(lengths[position] for position in positions)
                count, tokens = count + 1, tokens + length
                for position in positions if self.aggregate == "episode_mean" else ():
                    own[position] = 1 / max(1, length)
            weights += own
        return [weight / max(1, tokens if self.aggregate == "token_mean" else count) for weight in weights]

    def regularised(self, tokens: Tokens) -> "tuple[Tensor, Figures]":
        loss, figures = self.loss(tokens)
        if self.kl_coef and tokens.reference is not None:
            gap = tokens.reference - tokens.logprobs
            figures["kl"] = gap.exp() - gap - 1 if tokens.exact_kl is None else tokens.exact_kl
            loss = loss + self.kl_coef * figures["kl"]
        if tokens.entropy is not None:
            figures["entropy"], loss = tokens.entropy, loss - self.entropy_coef * tokens.entropy
        return loss, figures


def by_episode(group: Group, credit: Callable[[np.ndarray], np.ndarray], without_steps: bool = False) -> list[float]:
    """Apply `credit` to the rewards of a group's judged episodes, and give each record its episode's result.

    If they are all equal there is nothing to learn, and every record gets 0.
    """
    records, result = group.experiences, np.zeros(len(group.experiences))
    judged, rewards = [], []
    for positions in episodes(records):
        if (reward := episode_reward(records[position] for position in positions)) is not None:
            steps = (records[position].step_rewards for position in positions) if without_steps else ()
            judged.append(positions)
            rewards.append(reward - sum(float(each.sum()) for each in steps if each is not None))
    if rewards and np.ptp(rewards) > (1e-5 if without_steps else 0):  # step rewards are stored in float32
        for positions, value in zip(judged, credit(np.array(rewards)), strict=True):
            result[positions] = value
    return list(result.tolist())
