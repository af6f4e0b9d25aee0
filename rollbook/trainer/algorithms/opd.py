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
    teacher: str = Field(min_length=1)  # a model with the student's tokenizer; it takes the reference's place
    train_truncated: bool = False  # also distil the tokens that a truncated response got to; no end is taught for it

    @property
    def needs_reference(self) -> bool:
        return True

    def advantages(self, group: Group) -> Advantages:
        """They are known only once both models have scored the tokens."""
        return [0.0] * len(group.experiences)

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        assert tokens.reference is not None
        advantages = tokens.reference - tokens.logprobs.detach()
        loss, figures = super().loss(replace(tokens, advantages=advantages))
        return loss, figures | {"advantage": advantages}
