"""Evaluate an algorithm's loss on the micro-batches of one update, and add up its metrics.

The host never waits for the device during a micro-batch: arrays are copied without blocking, and the sums stay on the
device until `LossAccumulator.totals` reads them all at once.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch

from rollbook.experience import Experience, Group, episode_positions, episode_reward
from rollbook.policy.devices import to_device
from rollbook.trainer.algorithms.base import Advantages, Algorithm, Metrics, Tokens
from rollbook.trainer.batch_shares import from_whole_batch
from rollbook.trainer.dist_context import DistContext
from rollbook.utils.rounding import merge_ties

T = TypeVar("T")
ModelOutputs = dict[str, torch.Tensor]  # one value per trained token, keyed by the field of `Tokens`
TokenArrays = dict[int, list[np.ndarray]]  # by a group's position in the batch: per record, a value per trained token


@dataclass(frozen=True)
class LossTerm:
    """The groups that one algorithm trains on, keyed by their position in the batch. Expert data is a second term."""

    algorithm: Algorithm
    groups: dict[int, Group]
    credit: dict[int, dict[str, Advantages]]  # the result of `Algorithm.credit`
    scale: float
    metric_prefix: str
    dist: DistContext

    @classmethod
    def of(
        cls,
        algorithm: Algorithm,
        groups: dict[int, Group],
        values: TokenArrays,
        dist: DistContext,
        scale: float = 1.0,
        prefix: str = "",
    ) -> Self:
        credit = from_whole_batch(
            lambda: algorithm.credit(list(groups.values()), list(values.values())), algorithm, dist
        )
        return cls(algorithm, groups, dict(zip(groups, credit, strict=True)), scale, prefix, dist)

    def subset(self, positions: list[int]) -> Self:
        return replace(self, groups={position: self.groups[position] for position in positions})


class LossOutput(NamedTuple):
    metrics: dict[str, float]  # `loss`, and means over tokens
    sensitivity: float  # the most that the loss would change, to first order, if every logprob were off by 1
    advantages: dict[int, list[float]]  # by a group's position in the batch: each record's mean
    logprobs: TokenArrays

    def plus(self, term: LossTerm, output: "LossOutput") -> "LossOutput":
        """Return this total with a term's output added. A term with a metric prefix reports only its loss."""
        loss = output.metrics["loss"]
        metrics = {f"{term.metric_prefix}loss": loss} if term.metric_prefix else output.metrics
        return LossOutput(
            self.metrics | metrics | {"loss": self.metrics["loss"] + term.scale * loss},
            self.sensitivity + output.sensitivity,
            self.advantages | output.advantages,
            self.logprobs | output.logprobs,
        )


class RankTotals(NamedTuple):
    """The sums over one rank's micro-batches. Records are keyed by their position in `LossAccumulator.records`."""

    loss: float
    sensitivity: float
    metric_sums: dict[str, float]
    logprobs: dict[int, np.ndarray]
    advantages: dict[int, float]  # each record's mean, if the loss computes advantages itself


class LossAccumulator:
    """Computes a term's loss for one micro-batch at a time, and keeps running sums of the results."""

    def __init__(self, term: LossTerm, old_logprobs: TokenArrays | None) -> None:
        self.term = term
        groups = list(term.groups.values())
        self.records = [record for group in groups for record in group.experiences]
        self.old_logprobs: list[np.ndarray] = []
        if old_logprobs is not None and term.algorithm.needs_old_logprobs:
            self.old_logprobs = [array for position in term.groups for array in old_logprobs[position]]
        self._weights = from_whole_batch(lambda: term.algorithm.weights(groups), term.algorithm, term.dist)
        self._lengths = trained_lengths(self.records)
        credits = [term.credit[position] for position in term.groups]
        self._credit = {name: [values for credit in credits for values in credit[name]] for name in credits[0]}
        self._episodes, self._rewards, self._group_sizes = _number_episodes(groups)
        self._positions: list[int] = []  # the records seen so far, in the order of the next two lists
        self._logprobs: list[torch.Tensor] = []
        self._advantages: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []  # each micro-batch's loss and sensitivity
        self._metric_sums: Metrics = {}

    def compute_loss(self, positions: list[int], outputs: ModelOutputs) -> tuple[torch.Tensor, Metrics]:
        """Return the weighted loss of the records at `positions`, and the algorithm's metrics for each token."""
        logprobs = outputs["logprobs"]

        def per_token(values: Advantages | Mapping[int, float | np.ndarray], dtype: type = np.float32) -> torch.Tensor:
            arrays = [np.broadcast_to(values[position], self._lengths[position]) for position in positions]
            return to_device(np.concatenate(arrays).astype(dtype), logprobs.device)

        extras = {name: per_token(values) for name, values in self._credit.items()}
        old_logprobs = per_token(self.old_logprobs) if self.old_logprobs else logprobs.detach()
        sampled = per_token({position: _sampler_logprobs(self.records[position]) for position in positions})
        tokens = Tokens(
            sampled=sampled.where(~sampled.isnan(), old_logprobs),
            old_logprobs=old_logprobs,
            advantages=extras.pop("advantages"),
            episodes=per_token(self._episodes, np.int64),
            rewards=to_device(np.array(self._rewards, np.float32), logprobs.device),
            group_sizes=self._group_sizes,
            extras=extras,
            **outputs,
        )
        loss, metrics = self.term.algorithm.total(tokens, per_token(self._weights))
        metrics = {name: values.detach().expand_as(logprobs) for name, values in metrics.items()}
        if self.term.algorithm.purpose == "rollouts":
            metrics["zero_advantage"] = metrics.get("advantage", tokens.advantages) == 0
        return loss, metrics

    def record(
        self,
        positions: list[int],
        loss: torch.Tensor,
        sensitivity: torch.Tensor,
        logprobs: torch.Tensor,
        metrics: Metrics,
    ) -> None:
        """Add a micro-batch's results to the running sums."""
        for name, values in metrics.items():
            self._metric_sums[name] = values.sum(dtype=torch.float64) + self._metric_sums.get(name, 0)
        self._positions += positions
        self._logprobs.append(logprobs.detach())
        if "advantage" in metrics:
            self._advantages.append(metrics["advantage"])
        self._losses.append(torch.stack([loss.detach().double().sum(), sensitivity.double()]))

    def totals(self) -> RankTotals:
        """Copy this rank's running sums to the host, in a single transfer."""
        if not self._positions:
            return RankTotals(0.0, 0.0, {}, {}, {})
        tensors = [sum(self._losses), *self._metric_sums.values(), *self._logprobs, *self._advantages]
        flat = torch.cat([torch.as_tensor(tensor).double().flatten() for tensor in tensors]).cpu().numpy()
        lengths = [self._lengths[position] for position in self._positions]
        (loss, sensitivity), sums, logprobs, advantages = split(flat, [2, len(self._metric_sums), sum(lengths), -1])
        means = [float(array.mean()) for array in split(advantages, lengths)] if self._advantages else []
        return RankTotals(
            float(loss),
            float(sensitivity),
            dict(zip(self._metric_sums, sums.tolist(), strict=True)),
            dict(zip(self._positions, split(logprobs.astype(np.float32), lengths), strict=True)),
            dict(zip(self._positions, means, strict=False)),
        )

    def reduce(self, rank_totals: Sequence[RankTotals]) -> LossOutput:
        """Combine the totals of all ranks into the term's output."""
        sums = Counter[str]()
        for totals in rank_totals:
            sums.update(totals.metric_sums)
        metrics = {name: value / sum(self._lengths) for name, value in sums.items()}
        metrics["loss"] = sum(totals.loss for totals in rank_totals)
        advantages = [float(np.sum(values)) / max(1, np.size(values)) for values in self._credit["advantages"]]
        logprobs = [np.zeros(0)] * len(self.records)
        for totals in rank_totals:
            for position, advantage in totals.advantages.items():
                advantages[position] = advantage
            for position, array in totals.logprobs.items():
                logprobs[position] = array
        sensitivity = sum(totals.sensitivity for totals in rank_totals)
        groups = self.term.groups
        return LossOutput(metrics, sensitivity, by_group(advantages, groups), by_group(logprobs, groups))


def trained_lengths(records: Sequence[Experience]) -> list[int]:
    return [int(np.count_nonzero(record.action_mask)) for record in records]


def split(values: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """Split an array into consecutive pieces of these lengths. The last piece takes whatever is left."""
    return np.split(values, list(itertools.accumulate(lengths[:-1])))


def by_group(per_record: Sequence[T], groups: Mapping[int, Group]) -> dict[int, list[T]]:
    """Split a flat list, which has one item for each record of `groups`, into one list per group."""
    items = iter(per_record)
    return {position: list(itertools.islice(items, len(group.experiences))) for position, group in groups.items()}


def _sampler_logprobs(record: Experience) -> float | np.ndarray:
    return np.nan if record.logprobs is None else record.logprobs[record.action_mask]


def _number_episodes(groups: Sequence[Group]) -> tuple[list[int], list[float], list[int]]:
    """Return each record's episode number, each episode's reward, and each group's number of episodes."""
    numbers: list[int] = []
    rewards: list[float] = []
    group_sizes: list[int] = []
    for group in groups:
        records, episodes = group.experiences, episode_positions(group.experiences)
        number_of = {position: number for number, turns in enumerate(episodes, len(rewards)) for position in turns}
        numbers += [number_of[position] for position in range(len(records))]
        rewards += merge_ties([episode_reward(records[position] for position in turns) or 0.0 for turns in episodes])
        group_sizes.append(len(episodes))
    return numbers, rewards, group_sizes
