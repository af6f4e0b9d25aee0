"""Four algorithms that each change one thing about GRPO."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from rollbook.experience import Group
from rollbook.trainer.algorithms.base import Advantages, Aggregate, Metrics, Tokens, by_episode
from rollbook.trainer.algorithms.grpo import GRPO, GroupRelative, PPOClipLoss

if TYPE_CHECKING:
    from torch import Tensor


class RLOO(PPOClipLoss):
    """The baseline is the mean of the other episodes."""

    aggregate: Aggregate = "episode_sum"

    def advantages(self, group: Group) -> Advantages:
        return by_episode(group, lambda rewards: rewards - (rewards.sum() - rewards) / (len(rewards) - 1))


class DAPO(GRPO):
    """A higher upper clip, and the same weight for every token. Its sampling and length rules are operators."""

    aggregate: Aggregate = "token_mean"
    clip_high: float = Field(0.28, ge=0)


class GSPO(GRPO):
    """One ratio for an episode: the geometric mean of its tokens'."""

    coupled: ClassVar[bool] = True

    clip_low: float = Field(3e-4, ge=0, le=1)
    clip_high: float = Field(4e-4, ge=0)

    @property
    def coupled_in_first_update(self) -> bool:
        """Every ratio is 1, whichever part of its episode a micro-batch holds. A subclass's loss may use more."""
        return type(self).loss is not GSPO.loss or type(self).total is not GSPO.total

    def _log_ratio(self, tokens: Tokens) -> "Tensor":
        own = super()._log_ratio(tokens)
        return (tokens.episode_sums(own) / tokens.episode_sums(own.new_ones(len(own))))[tokens.episodes]


class CISPO(GroupRelative):
    """The ratio is capped, but no token loses its gradient."""

    aggregate: Aggregate = "token_mean"
    importance_cap: float = Field(5.0, ge=1)

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp().clamp(max=self.importance_cap)
        weights, metrics = tokens.importance_weights(self.importance_cap)
        return -weights * ratio * tokens.advantages * tokens.logprobs, metrics
