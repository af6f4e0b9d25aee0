"""Learning from written examples: `tasks.path` names the dataset, and nothing is generated."""

from typing import TYPE_CHECKING, ClassVar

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
    """A group's best episode is chosen, and its worst rejected. A group of equals teaches nothing."""

    purpose: ClassVar[DataKind] = "preference"
    needs_old_logprobs: ClassVar[bool] = False
    coupled: ClassVar[bool] = True

    beta: float = Field(0.1, gt=0)

    @property
    def needs_reference(self) -> bool:
        return True

    def advantages(self, group: Group) -> Advantages:
        return by_episode(group, lambda r: [int(at == r.argmax()) - int(at == r.argmin()) for at in range(len(r))])

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        import torch

        assert tokens.reference is not None
        signed = tokens.episode_sums(tokens.advantages * (tokens.logprobs - tokens.reference))
        margins = self.beta * torch.stack([own.sum() for own in tokens.by_group(signed)])
        figures = {"margin": margins.mean(), "accuracy": (margins > 0).float().mean()}
        return -torch.nn.functional.logsigmoid(margins).mean(), figures
