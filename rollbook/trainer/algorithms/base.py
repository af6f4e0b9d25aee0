"""What all algorithms share: the tokens that a loss sees, how their losses are weighed, and the two regularisers."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from rollbook.config.schema import DataKind
from rollbook.experience import Group, episode_positions, episode_reward
from rollbook.operators import step_rewards
from rollbook.plugins import Options
from rollbook.utils.rounding import merge_ties

if TYPE_CHECKING:
    from torch import Tensor

Advantages = Sequence[float | np.ndarray]  # for each record, one number, or one for each token on its mask
Metrics = dict[str, "Tensor"]  # each for every token, or one number; their means become `train/<name>` metrics
Aggregate = Literal["episode_mean", "token_mean", "episode_sum"]

K3_MAX_EXPONENT = 5.0  # so that one token's KL gradient is at most about 150 times `kl_coef`


@dataclass(frozen=True)
class Tokens:
    """Trained tokens. Every tensor but `rewards` has one entry for each."""

    logprobs: "Tensor"  # under the current weights, with gradients
    sampled: "Tensor"  # as the sampler reported them; for offline data, `old_logprobs`
    advantages: "Tensor"
    reference: "Tensor | None" = None  # logprobs under the first weights, if the algorithm asks for them
    exact_kl: "Tensor | None" = None  # from the reference, over all legal actions; only a game policy has it
    entropy: "Tensor | None" = None  # if `entropy_coef` asks for it
    values: "Tensor | None" = None  # if the algorithm `needs_values`
    extras: Mapping[str, "Tensor"] = field(default_factory=dict)  # what `credit` gave beside the advantages
    episodes: Any = None  # each token's place among the update's episodes
    rewards: Any = None  # for each of those episodes, masked ones included
    group_sizes: Sequence[int] = ()  # how many of them each group has
    old_logprobs: Any = None  # the trainer's own at the start of the step; by default `logprobs` without gradients

    def __post_init__(self) -> None:
        if self.old_logprobs is None:
            vars(self)["old_logprobs"] = self.logprobs.detach()

    def importance_weights(self, cap: float) -> "tuple[Tensor, Metrics]":
        """Truncated importance weights, which correct for a sampler that was stale or that rounded differently."""
        ratio = (self.old_logprobs - self.sampled).exp()
        weights = ratio.clamp(max=cap)
        return weights, {"importance_weight": weights, "importance_capped": ratio > cap}

    def episode_sums(self, per_token: "Tensor") -> "Tensor":
        """Whole sums need a `coupled` algorithm: any other may see an episode in parts."""
        return per_token.new_zeros(len(self.rewards)).index_add(0, self.episodes, per_token)

    def by_group(self, per_episode: "Tensor") -> Sequence["Tensor"]:
        groups: Sequence[Tensor] = per_episode.split(list(self.group_sizes))
        return groups


class Algorithm(Options):
    purpose: ClassVar[DataKind] = "rollouts"  # what the rows of `tasks.path` are for
    needs_reward: ClassVar[bool] = True
    needs_values: ClassVar[bool] = False
    needs_old_logprobs: ClassVar[bool] = True  # False saves a forward pass in a step of several updates
    coupled: ClassVar[bool] = False  # whether `loss` must see all the tokens of an update at once

    aggregate: Aggregate = "episode_mean"
    kl_coef: float = Field(0.0, ge=0)
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    entropy_coef: float = Field(0.0, ge=0)

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def coupled_in_first_update(self) -> bool:
        """`coupled`, for the update in which `logprobs` still equal `old_logprobs`."""
        return self.coupled

    @abstractmethod
    def advantages(self, group: Group) -> Advantages: ...

    @abstractmethod
    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        """Each token's loss. A `coupled` algorithm may instead return one number: the update's whole loss."""

    def credit(self, groups: Sequence[Group], values: Sequence[Sequence[np.ndarray]]) -> list[dict[str, Advantages]]:
        """For each group of a step, its advantages and anything else that `loss` needs. It runs before any update."""
        return [{"advantages": self.advantages(group)} for group in groups]

    def weights(self, groups: Sequence[Group]) -> list[float]:
        """For each record, what its tokens' losses are multiplied by before all are summed.

        The weights come from all the groups of an update, so its gradient does not depend on how it is split.
        """
        weights: list[float] = []
        episode_count = token_count = 0
        for group in groups:
            records = group.experiences
            own = [1.0] * len(records)
            for positions in episode_positions(records):
                length = sum(int(np.count_nonzero(records[position].action_mask)) for position in positions)
                episode_count += 1
                token_count += length
                if self.aggregate == "episode_mean":
                    for position in positions:
                        own[position] = 1 / max(1, length)
            weights += own
        divisor = max(1, token_count if self.aggregate == "token_mean" else episode_count)
        return [weight / divisor for weight in weights]

    def total(self, tokens: Tokens, weights: "Tensor") -> "tuple[Tensor, Metrics]":
        """The weighted loss, with the KL penalty and the entropy bonus."""
        loss, figures = self.loss(tokens)
        total = (loss * weights).sum() if loss.dim() else loss
        if self.kl_coef and tokens.reference is not None:
            figures["kl"] = self._kl(tokens.logprobs - tokens.reference) if tokens.exact_kl is None else tokens.exact_kl
            total = total + self.kl_coef * (figures["kl"] * weights).sum()
        if tokens.entropy is not None:
            figures["entropy"] = tokens.entropy
            total = total - self.entropy_coef * (tokens.entropy * weights).sum()
        return total, figures

    def _kl(self, gap: "Tensor") -> "Tensor":
        if self.kl_estimator == "k3":
            # Past the clamp the value and the gradient stay at their limits, so the token is still pulled back.
            exponent = (-gap).detach().clamp(max=K3_MAX_EXPONENT) - (gap - gap.detach())
            return exponent.exp() - exponent - 1
        squared = gap.square() / 2
        # k1's own gradient has mean 0, and would hold nothing back. So it has that of k2, which is the KL's.
        return squared if self.kl_estimator == "k2" else gap.detach() + squared - squared.detach()


def by_episode(group: Group, credit: Callable[[np.ndarray], Any], without_steps: bool = False) -> list[float]:
    """Apply `credit` to the rewards of a group's scored episodes, and give each record its episode's result.

    Rewards that differ only by rounding are made equal first. If all are equal there is nothing to learn, and every
    record gets 0. With `without_steps`, `credit` gets the episodes' outcomes, which leave out their step rewards.
    """
    records, result = group.experiences, np.zeros(len(group.experiences))
    scored, rewards, slack = [], [], 0.0
    for positions in episode_positions(records):
        episode = [records[position] for position in positions]
        if (reward := step_rewards.outcome(episode) if without_steps else episode_reward(episode)) is not None:
            scored.append(positions)
            rewards.append(reward)
            slack = max(slack, step_rewards.rounding_error(episode)) if without_steps else 0.0
    rewards = merge_ties(rewards, slack)
    if len(set(rewards)) > 1:
        for positions, value in zip(scored, credit(np.array(rewards)), strict=True):
            result[positions] = value
    return list(result.tolist())
