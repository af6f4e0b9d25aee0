"""RLOO, DAPO, GSPO and CISPO, each of which changes one part of GRPO."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from rollbook.experience import Group
from rollbook.trainer.algorithms.base import Advantages, Aggregate, Metrics, Tokens, by_episode
from rollbook.trainer.algorithms.grpo import GRPO, GroupRelative, PPOClipLoss

if TYPE_CHECKING:
    from torch import Tensor


class RLOO(PPOClipLoss):
    """REINFORCE leave-one-out: an episode's baseline is the mean reward of the other episodes in its group."""

    aggregate: Aggregate = "episode_sum"

    def advantages(self, group: Group) -> Advantages:
        return by_episode(group, lambda rewards: rewards - (rewards.sum() - rewards) / (len(rewards) - 1))


class DAPO(GRPO):
    """GRPO with clip-higher and a token-level loss. DAPO's dynamic sampling and length penalty are operators."""

    aggregate: Aggregate = "token_mean"
    clip_high: float = Field(0.28, ge=0)


class GSPO(GRPO):
    """GRPO with one importance ratio per episode, which is the geometric mean of its tokens' ratios."""

    coupled: ClassVar[bool] = True

    clip_low: float = Field(3e-4, ge=0, le=1)
    clip_high: float = Field(4e-4, ge=0)

    @property
    def coupled_in_first_update(self) -> bool:
        """False, since every ratio is then 1 however episodes are split, unless a subclass has changed the loss."""
        return type(self).loss is not GSPO.loss or type(self).total is not GSPO.total

    def _log_ratio(self, tokens: Tokens) -> "Tensor":
        log_ratio = super()._log_ratio(tokens)
        lengths = tokens.episode_sums(log_ratio.new_ones(len(log_ratio)))
        return (tokens.episode_sums(log_ratio) / lengths)[tokens.episodes]


class CISPO(GroupRelative):
    """Caps the importance ratio instead of clipping the loss, so that no token loses its gradient."""

    aggregate: Aggregate = "token_mean"
    importance_cap: float = Field(5.0, ge=1)

    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp().clamp(max=self.importance_cap)
        weights, metrics = tokens.importance_weights(self.importance_cap)
        return -weights * ratio * tokens.advantages * tokens.logprobs, metrics
