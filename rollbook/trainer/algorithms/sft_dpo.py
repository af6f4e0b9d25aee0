"""SFT and DPO, which train on the dataset in `tasks.path` and generate nothing."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from rollbook.config.schema import DataKind
from rollbook.experience import Group
from rollbook.trainer.algorithms.base import Advantages, Aggregate, Algorithm, Metrics, Tokens, by_episode

if TYPE_CHECKING:
    from torch import Tensor


class SFT(Algorithm):
    purpose: ClassVar[DataKind] = "sft"
    needs_reward: ClassVar[bool] = False
    needs_old_logprobs: ClassVar[bool] = False

    aggregate: Aggregate = "token_mean"

    def advantages(self, group: Group) -> Advantages:
        return [1.0] * len(group.experiences)

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        return -tokens.logprobs, {}


class DPO(Algorithm):
    """Treats a group's best episode as chosen and its worst as rejected. A group of equal rewards teaches nothing."""

    purpose: ClassVar[DataKind] = "preference"
    needs_old_logprobs: ClassVar[bool] = False
    coupled: ClassVar[bool] = True

    beta: float = Field(0.1, gt=0)

    @property
    def needs_reference(self) -> bool:
        return True

    def advantages(self, group: Group) -> Advantages:
        def signs(rewards: np.ndarray) -> list[int]:
            return [int(index == rewards.argmax()) - int(index == rewards.argmin()) for index in range(len(rewards))]

        return by_episode(group, signs)

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        import torch

        assert tokens.reference is not None
        signed_log_ratios = tokens.episode_sums(tokens.advantages * (tokens.logprobs - tokens.reference))
        margins = self.beta * torch.stack([log_ratios.sum() for log_ratios in tokens.by_group(signed_log_ratios)])
        metrics = {"margin": margins.mean(), "accuracy": (margins > 0).float().mean()}
        return -torch.nn.functional.logsigmoid(margins).mean(), metrics
