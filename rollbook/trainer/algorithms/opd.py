"""On-policy distillation: the student samples, and a teacher scores each of its tokens."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from rollbook.experience import Group
from rollbook.trainer.algorithms.base import Advantages, Aggregate, Metrics, Tokens
from rollbook.trainer.algorithms.grpo import PPOClipLoss

if TYPE_CHECKING:
    from torch import Tensor


class OPD(PPOClipLoss):
    needs_reward: ClassVar[bool] = False

    aggregate: Aggregate = "token_mean"
    teacher: str = Field(min_length=1)  # a model with the student's tokenizer, used as the reference model
    train_truncated: bool = False  # whether to distill truncated responses too, without teaching an end token

    @property
    def needs_reference(self) -> bool:
        return True

    def advantages(self, group: Group) -> Advantages:
        """Return placeholders. `loss` computes the real advantages, once both models have scored the tokens."""
        return [0.0] * len(group.experiences)

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        assert tokens.reference is not None
        advantages = tokens.reference - tokens.logprobs.detach()
        loss, metrics = super().loss(replace(tokens, advantages=advantages))
        return loss, metrics | {"advantage": advantages}
