"""Evaluate an algorithm's loss on the micro-batches of one update, and add up its metrics.

The host never waits for the device in a micro-batch: arrays are copied without blocking, and the sums stay on the
device until `UpdateLoss.totals` reads them all at once.
"""

import itertools
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollbook.experience import Experience, Group, episode_positions, episode_reward
from rollbook.policy.devices import to_device
from rollbook.trainer.algorithms.base import Advantages, Algorithm, Tokens
from rollbook.utils.rounding import merge_ties

Outputs = dict[str, torch.Tensor]  # the models' results for each trained token, by the field of `Tokens`


class Totals(NamedTuple):
    """One rank's part of an update. Records are identified by their position in the update."""

    loss: float
    sensitivity: float
    metrics: dict[str, float]  # sums over tokens
    logprobs: dict[int, np.ndarray]
    advantages: dict[int, float]  # each record's mean, if the loss computes its own


class LossOutput(NamedTuple):
    metrics: dict[str, float]  # `loss`, and means over tokens
    sensitivity: float  # the most that the loss would change, to first order, if every logprob were off by 1
    advantages: list[float]  # for each record
    logprobs: list[np.ndarray]  # for each record, of its trained tokens


class UpdateLoss:
    def __init__(
        self,
        algorithm: Algorithm,
        groups: Sequence[Group],
        credit: Sequence[Mapping[str, Advantages]],
        old_logprobs: Sequence[np.ndarray] | None,
        scale: float,
    ) -> None:
        """`old_logprobs` has an array for each record. It is None while the weights are those that began the step."""
        self.records = [record for group in groups for record in group.experiences]
        self._algorithm, self._old_logprobs, self._scale = algorithm, old_logprobs, scale
        self._weights, self._lengths = algorithm.weights(groups), trained_lengths(self.records)
        self._credit = {name: [values for of_group in credit for values in of_group[name]] for name in credit[0]}
        self._sampled = [np.nan if r.logprobs is None else r.logprobs[r.action_mask] for r in self.records]
        self._episodes, self._rewards, self._group_sizes = _number_episodes(groups)
        self._positions: list[int] = []  # of the records seen so far, in the order of the next two lists
        self._logprobs: list[torch.Tensor] = []
        self._advantages: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []  # the loss and its sensitivity, for each micro-batch
        self._sums: dict[str, torch.Tensor] = {}

    def add(self, positions: list[int], outputs: Outputs) -> None:
        """Add one micro-batch. Where gradients are on, this also runs its backward pass."""
        logprobs = outputs["logprobs"]
        tokens = self._tokens(positions, outputs)
        loss, metrics = self._algorithm.total(tokens, self._per_token(self._weights, positions, logprobs))
        sensitivity = logprobs.new_zeros(())
        if loss.requires_grad and torch.is_grad_enabled():
            logprobs.retain_grad()
            (self._scale * loss).backward()
            sensitivity = sensitivity if logprobs.grad is None else logprobs.grad.abs().sum()
        metrics = {name: values.detach().expand_as(logprobs) for name, values in metrics.items()}
        if self._algorithm.purpose == "rollouts":
            metrics["zero_advantage"] = metrics.get("advantage", tokens.advantages) == 0
        for name, values in metrics.items():
            self._sums[name] = values.sum(dtype=torch.float64) + self._sums.get(name, 0)
        self._positions += positions
        self._logprobs.append(logprobs.detach())
        self._advantages += [metrics["advantage"]] if "advantage" in metrics else []
        self._losses.append(torch.stack([loss.detach().double().sum(), sensitivity.double()]))

    def totals(self) -> Totals:
        if not self._positions:
            return Totals(0.0, 0.0, {}, {}, {})
        on_device = [sum(self._losses), *self._sums.values(), *self._logprobs, *self._advantages]
        values = torch.cat([torch.as_tensor(tensor).double().flatten() for tensor in on_device]).cpu().numpy()
        lengths = [self._lengths[position] for position in self._positions]
        (loss, sensitivity), sums, logprobs, advantages = split(values, [2, len(self._sums), sum(lengths), -1])
        means = [float(part.mean()) for part in split(advantages, lengths)] if self._advantages else []
        return Totals(
            float(loss),
            float(sensitivity),
            dict(zip(self._sums, sums.tolist(), strict=True)),
            dict(zip(self._positions, split(logprobs.astype(np.float32), lengths), strict=True)),
            dict(zip(self._positions, means, strict=False)),
        )

    def outcome(self, totals: Sequence[Totals]) -> LossOutput:
        """Combine the ranks' totals."""
        sums = Counter[str]()
        for total in totals:
            sums.update(total.metrics)
        metrics = {name: value / sum(self._lengths) for name, value in sums.items()}
        logprobs = ChainMap(*(total.logprobs for total in totals))
        computed = ChainMap(*(total.advantages for total in totals))
        credited = [float(np.sum(values)) / max(1, np.size(values)) for values in self._credit["advantages"]]
        return LossOutput(
            metrics | {"loss": sum(total.loss for total in totals)},
            sum(total.sensitivity for total in totals),
            [computed.get(position, advantage) for position, advantage in enumerate(credited)],
            [logprobs.get(position, np.zeros(0)) for position in range(len(self.records))],
        )

    def _tokens(self, positions: list[int], outputs: Outputs) -> Tokens:
        logprobs = outputs["logprobs"]
        extras = {name: self._per_token(values, positions, logprobs) for name, values in self._credit.items()}
        old = self._per_token(self._old_logprobs, positions, logprobs) if self._old_logprobs else logprobs.detach()
        sampled = self._per_token(self._sampled, positions, logprobs)
        return Tokens(
            sampled=sampled.where(~sampled.isnan(), old),
            old_logprobs=old,
            advantages=extras.pop("advantages"),
            episodes=self._per_token(self._episodes, positions, logprobs, np.int64),
            rewards=to_device(np.array(self._rewards, np.float32), logprobs.device),
            group_sizes=self._group_sizes,
            extras=extras,
            **outputs,
        )

    def _per_token(
        self, values: Advantages, positions: list[int], like: torch.Tensor, dtype: type = np.float32
    ) -> torch.Tensor:
        """One tensor for the records at `positions`, from a number or an array for each record of the update."""
        arrays = [np.broadcast_to(values[position], self._lengths[position]) for position in positions]
        return to_device(np.concatenate(arrays).astype(dtype), like.device)


def trained_lengths(records: Sequence[Experience]) -> list[int]:
    return [int(np.count_nonzero(record.action_mask)) for record in records]


def split(values: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """Consecutive pieces of the given lengths. The last piece takes whatever is left."""
    return np.split(values, list(itertools.accumulate(lengths[:-1])))


def _number_episodes(groups: Sequence[Group]) -> tuple[list[int], list[float], list[int]]:
    """Each record's episode, each episode's reward, and each group's number of episodes."""
    numbers: list[int] = []
    rewards: list[float] = []
    sizes: list[int] = []
    for group in groups:
        records, members = group.experiences, episode_positions(group.experiences)
        number_of = {position: number for number, turns in enumerate(members, len(rewards)) for position in turns}
        numbers += [number_of[position] for position in range(len(records))]
        rewards += merge_ties([episode_reward(records[position] for position in turns) or 0.0 for turns in members])
        sizes.append(len(members))
    return numbers, rewards, sizes
