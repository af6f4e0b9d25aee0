"""The base of all algorithms: the inputs of a loss, its aggregation over tokens, the KL penalty and entropy bonus."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal, cast

import numpy as np
from pydantic import Field

from rollbook.config.schema import DataKind
from rollbook.experience import Group, episode_positions, episode_reward
from rollbook.operators import step_rewards
from rollbook.plugins import Options
from rollbook.utils.rounding import merge_ties

if TYPE_CHECKING:
    from torch import Tensor

Advantages = Sequence[float | np.ndarray]  # per record: one number, or one per token on its action mask
Metrics = dict[str, "Tensor"]  # per-token or scalar values, whose means are logged as `train/<name>`
Aggregate = Literal["episode_mean", "token_mean", "episode_sum"]

K3_MAX_EXPONENT = 5.0  # This limits one token's KL gradient to about 150 times `kl_coef`.
_UNSET = cast("Tensor", None)


@dataclass(frozen=True)
class Tokens:
    """The input of a loss. Every tensor except `rewards` has one entry per trained token."""

    logprobs: "Tensor"  # The logprobs under the current weights, with gradients.
    sampled: "Tensor"  # The sampler's logprobs, or `old_logprobs` for offline data.
    advantages: "Tensor"  # The results of `Algorithm.advantages`.
    reference: "Tensor | None" = None  # The logprobs under the reference weights, if the algorithm `needs_reference`.
    exact_kl: "Tensor | None" = None  # The KL to the reference over all legal actions, for a game policy only.
    entropy: "Tensor | None" = None  # The policy's entropy, if `entropy_coef` is above 0.
    values: "Tensor | None" = None  # The value head's estimates, if the algorithm `needs_values`.
    extras: Mapping[str, "Tensor"] = field(default_factory=dict)  # The results of `credit` other than the advantages.
    # The trainer always sets the remaining fields. Their defaults let a test of a loss leave them out.
    episodes: "Tensor" = _UNSET  # Each token's index into the update's episodes.
    rewards: "Tensor" = _UNSET  # The reward of each episode, including fully masked episodes.
    group_sizes: Sequence[int] = ()  # The number of episodes in each group.
    old_logprobs: "Tensor" = _UNSET  # The trainer's logprobs at the step's start. The default is `logprobs`, detached.

    def __post_init__(self) -> None:
        if self.old_logprobs is None:
            vars(self)["old_logprobs"] = self.logprobs.detach()

    def importance_weights(self, cap: float) -> "tuple[Tensor, Metrics]":
        """Return truncated importance weights and their metrics. They correct for sampler staleness and rounding."""
        ratio = (self.old_logprobs - self.sampled).exp()
        weights = ratio.clamp(max=cap)
        return weights, {"importance_weight": weights, "importance_capped": ratio > cap}

    def episode_sums(self, per_token: "Tensor") -> "Tensor":
        """Sum per-token values by episode. Only a `coupled` algorithm is sure to see all of an episode's tokens."""
        return per_token.new_zeros(len(self.rewards)).index_add(0, self.episodes, per_token)

    def by_group(self, per_episode: "Tensor") -> Sequence["Tensor"]:
        """Split per-episode values into one tensor per group."""
        return per_episode.split(list(self.group_sizes))


class Algorithm(Options):
    """The base class of algorithms. A subclass defines `advantages` and `loss`, and its fields are its options."""

    purpose: ClassVar[DataKind] = "rollouts"  # The kind of data in `tasks.path`.
    needs_reward: ClassVar[bool] = True  # If true, an episode without a reward is dropped.
    needs_values: ClassVar[bool] = False  # If true, the model gets a value head.
    needs_old_logprobs: ClassVar[bool] = True  # False saves a forward pass in a step of several updates.
    coupled: ClassVar[bool] = False  # Whether `loss` must see all the tokens of an update at once.

    aggregate: Aggregate = "episode_mean"  # How the tokens' losses are combined into one.
    kl_coef: float = Field(0.0, ge=0)  # The weight of the KL penalty. Above 0, the trainer holds reference weights.
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"  # The estimator of each token's KL to the reference.
    entropy_coef: float = Field(0.0, ge=0)  # The weight of the entropy bonus.

    @property
    def needs_reference(self) -> bool:
        """Whether the loss needs `Tokens.reference`. By default, it does if `kl_coef` is above 0."""
        return self.kl_coef > 0

    @property
    def coupled_in_first_update(self) -> bool:
        """Whether the loss is `coupled` in a step's first update, where `logprobs` still equal `old_logprobs`."""
        return self.coupled

    @abstractmethod
    def advantages(self, group: Group) -> Advantages:
        """Return the advantage of each record of a group, either as one number or as one per trained token."""

    @abstractmethod
    def loss(self, tokens: Tokens) -> "tuple[Tensor, Metrics]":
        """Return each token's loss, and metrics. A `coupled` algorithm may return the update's scalar loss instead."""

    def credit(self, groups: Sequence[Group], values: Sequence[Sequence[np.ndarray]]) -> list[dict[str, Advantages]]:
        """Return each group's advantages, and any `Tokens.extras`. This runs once per step, before the first update."""
        return [{"advantages": self.advantages(group)} for group in groups]

    def weights(self, groups: Sequence[Group]) -> list[float]:
        """Return, for each record, the factor by which its tokens' losses are multiplied before all are summed.

        The weights come from all the groups of an update, so its gradient does not depend on the micro-batches.
        """
        weights: list[float] = []
        episode_count = token_count = 0
        for group in groups:
            records = group.experiences
            group_weights = [1.0] * len(records)
            for positions in episode_positions(records):
                length = sum(int(np.count_nonzero(records[position].action_mask)) for position in positions)
                episode_count += 1
                token_count += length
                if self.aggregate == "episode_mean":
                    for position in positions:
                        group_weights[position] = 1 / max(1, length)
            weights += group_weights
        divisor = max(1, token_count if self.aggregate == "token_mean" else episode_count)
        return [weight / divisor for weight in weights]

    def total(self, tokens: Tokens, weights: "Tensor") -> "tuple[Tensor, Metrics]":
        """Return the weighted sum of `loss`, with the KL penalty and the entropy bonus."""
        loss, metrics = self.loss(tokens)
        total = (loss * weights).sum() if loss.dim() else loss
        if self.kl_coef and tokens.reference is not None:
            metrics["kl"] = self._kl(tokens.logprobs - tokens.reference) if tokens.exact_kl is None else tokens.exact_kl
            total = total + self.kl_coef * (metrics["kl"] * weights).sum()
        if tokens.entropy is not None:
            metrics["entropy"] = tokens.entropy
            total = total - self.entropy_coef * (tokens.entropy * weights).sum()
        return total, metrics

    def _kl(self, log_ratio: "Tensor") -> "Tensor":
        """Estimate the KL to the reference per token, from log(policy / reference)."""
        if self.kl_estimator == "k3":
            # Past the clamp the value and the gradient stay at their limits, so the token is still pulled back.
            exponent = (-log_ratio).detach().clamp(max=K3_MAX_EXPONENT) - (log_ratio - log_ratio.detach())
            return exponent.exp() - exponent - 1
        squared = log_ratio.square() / 2
        # k1's own gradient has mean 0 and would not regularize, so it takes k2's gradient, which is that of the KL.
        return squared if self.kl_estimator == "k2" else log_ratio.detach() + squared - squared.detach()


def by_episode(
    group: Group, credit: Callable[[np.ndarray], Iterable[float]], without_steps: bool = False
) -> list[float]:
    """Apply `credit` to the rewards of a group's scored episodes, and give each record its episode's result.

    Rewards that differ only by rounding are made equal first. If all are equal there is nothing to learn, and every
    record gets 0. With `without_steps`, `credit` gets the episodes' outcomes, which leave out their step rewards.
    """
    records, result = group.experiences, np.zeros(len(group.experiences))
    scored, rewards, tolerance = [], [], 0.0
    for positions in episode_positions(records):
        episode = [records[position] for position in positions]
        if (reward := step_rewards.outcome(episode) if without_steps else episode_reward(episode)) is not None:
            scored.append(positions)
            rewards.append(reward)
            tolerance = max(tolerance, step_rewards.rounding_error(episode)) if without_steps else 0.0
    rewards = merge_ties(rewards, tolerance)
    if len(set(rewards)) > 1:
        for positions, value in zip(scored, credit(np.array(rewards)), strict=True):
            result[positions] = value
    return result.tolist()
