"""An algorithm's loss on some groups, and its gradient. Neither depends on how the work is split into passes."""

import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from rollbook.experience import Experience, Group, episode_reward, episodes
from rollbook.policy import Policy
from rollbook.trainer.algorithms.base import Algorithm, Credit, Tokens
from rollbook.trainer.ranks import Parts, Ranks

Outputs = dict[str, torch.Tensor]  # what the models say of each trained token, by the field of `Tokens`


class Outcome(NamedTuple):
    figures: dict[str, float]  # `loss`, and means over tokens
    advantages: list[float]  # for each record


class Objective:
    """Every rank gets the same groups and returns the same results, but runs only its own passes.

    A rank that has none left in a round must still run the model with the others. It does so on a spare record.
    """

    def __init__(
        self, policy: Policy, reference: Policy | None, head: torch.nn.Module | None, budget: int, ranks: Ranks
    ) -> None:
        self._policy, self._reference, self._head, self._budget, self._ranks = policy, reference, head, budget, ranks

    @torch.no_grad()
    def values(self, groups: Sequence[Group]) -> list[list[np.ndarray]]:
        """For each group and each of its records, the value before each trained token."""
        records = [record for group in groups for record in group.experiences]
        own: dict[int, np.ndarray] = {}
        for part in self._parts(records):
            chosen = _chosen(records, part)
            values = self._outputs(chosen, False, False)["values"].double().cpu().split(_lengths(chosen))
            own |= {position: each.numpy() for position, each in zip(part, values, strict=False)}
        found = ChainMap(*self._ranks.gather(own))
        remaining = (found.get(position, np.zeros(0)) for position in range(len(records)))
        return [list(itertools.islice(remaining, len(group.experiences))) for group in groups]

    def run(
        self, algorithm: Algorithm, groups: Sequence[Group], credit: Sequence[Mapping[str, Credit]], scale: float
    ) -> Outcome:
        """Where gradients are on, add `scale` times the loss's to the parameters'."""
        batch = _Batch(algorithm, groups, credit)
        parts = self._parts(batch.records)

        def outputs(part: list[int], reference: bool = algorithm.needs_reference) -> Outputs:
            return self._outputs(_chosen(batch.records, part), algorithm.entropy_coef > 0, reference)

        if algorithm.coupled and len(parts) * self._ranks.size > 1:
            self._run_coupled(batch, parts, outputs, scale)
            return batch.outcome([batch.sums])
        for part in parts:
            if part:
                batch.add(part, outputs(part), scale)
            elif unused := [each for each in outputs(part).values() if each.requires_grad]:
                torch.autograd.backward(unused, list(map(torch.zeros_like, unused)))
        return batch.outcome(self._ranks.gather(batch.sums))

    def _run_coupled(self, batch: "_Batch", parts: Parts, outputs: Callable[..., Outputs], scale: float) -> None:
        """The loss ties tokens of different passes together.

        So all are scored without a graph first, and each pass is run again to carry its share of the gradient back.
        """
        with torch.no_grad():
            scored = [outputs(part) for part in parts]
        own = [(part, {name: t.cpu() for name, t in each.items()}) for part, each in zip(parts, scored, strict=True)]
        passes = [(part, each) for theirs in self._ranks.gather(own) for part, each in theirs if part]
        leaves = {
            name: torch.cat([each[name] for _, each in passes]).to(first.device).requires_grad_(name != "reference")
            for name, first in scored[0].items()
        }
        batch.add([position for part, _ in passes for position in part], leaves, scale)
        sizes, places = [len(each["logprobs"]) for _, each in passes], [part for part, _ in passes]
        gradients = {name: leaf.grad.split(sizes) for name, leaf in leaves.items() if leaf.grad is not None}
        for part in parts if gradients else ():
            again = outputs(part, "exact_kl" in gradients)
            shares = [each[places.index(part)] if part else torch.zeros_like(again[n]) for n, each in gradients.items()]
            torch.autograd.backward([again[name] for name in gradients], shares)

    def _parts(self, records: Sequence[Experience]) -> Parts:
        """This rank's passes."""
        positions = [position for position, record in enumerate(records) if record.action_mask.any()]
        trained = [records[position] for position in positions]
        parts = self._ranks.balance(lambda budget: self._policy.micro_batches(trained, budget), self._budget)
        if self._ranks.size > 1:  # so that sequences beyond the budget run side by side
            parts.sort(key=lambda part: -max(len(trained[index].tokens) for index in part))
        return self._ranks.deal([[positions[index] for index in part] for part in parts])

    def _outputs(self, records: list[Experience], entropy: bool, with_reference: bool) -> Outputs:
        with torch.no_grad():
            reference = self._reference.score(records) if self._reference and with_reference else None
        scores = self._policy.score(records, entropy=entropy, **({"hidden": True} if self._head else {}))
        outputs = {
            "logprobs": scores.logprobs,
            "entropy": scores.entropy,
            "reference": reference and reference.logprobs,
        }
        if self._head:
            outputs["values"] = self._head(scores.hidden)[:, 0]
        if reference and scores.distribution is not None and reference.distribution is not None:
            outputs["exact_kl"] = (scores.distribution.exp() * (scores.distribution - reference.distribution)).sum(-1)
        return {name: each for name, each in outputs.items() if isinstance(each, torch.Tensor)}


@dataclass
class _Sums:
    """Over one rank's passes."""

    loss: float = 0.0
    tokens: int = 0
    figures: Counter[str] = field(default_factory=Counter)
    advantages: dict[int, float] = field(default_factory=dict)  # of records, where the loss has made them


class _Batch:
    """The groups of one update as flat lists of records and of episodes, and the sums over its passes so far."""

    def __init__(self, algorithm: Algorithm, groups: Sequence[Group], credit: Sequence[Mapping[str, Credit]]) -> None:
        self.records = [record for group in groups for record in group.experiences]
        self._algorithm, self._weights = algorithm, algorithm.weights(groups)
        self._credit = {name: [each for own in credit for each in own[name]] for name in credit[0]}
        self._advantages = [float(np.sum(own)) / max(1, np.size(own)) for own in self._credit["advantages"]]
        self._episodes: list[float] = []  # of each record
        self._rewards: list[float] = []  # of each episode
        self._sizes: list[int] = []  # episodes in each group
        for group in groups:
            members, own = episodes(group.experiences), [0] * len(group.experiences)
            for positions in members:
                for position in positions:
                    own[position] = len(self._rewards)
                self._rewards.append(episode_reward(group.experiences[p] for p in positions) or 0.0)
            self._episodes += own
            self._sizes.append(len(members))
        self.sums = _Sums()

    def add(self, positions: list[int], outputs: Outputs, scale: float) -> None:
        records, logprobs = [self.records[position] for position in positions], outputs["logprobs"]
        lengths = _lengths(records)

        def spread(values: Credit, dtype: torch.dtype = logprobs.dtype) -> torch.Tensor:
            pairs = zip(values, lengths, strict=True)
            flat = np.concatenate([own if isinstance(own, np.ndarray) else [own] * length for own, length in pairs])
            return torch.from_numpy(flat).to(logprobs.device, dtype)

        sampled = spread([np.nan if each.logprobs is None else each.logprobs[each.action_mask] for each in records])
        extras = {name: spread([own[position] for position in positions]) for name, own in self._credit.items()}
        tokens = Tokens(
            sampled=sampled.where(~sampled.isnan(), logprobs.detach()),
            advantages=extras.pop("advantages"),
            episodes=spread([self._episodes[position] for position in positions], torch.int64),
            rewards=logprobs.new_tensor(self._rewards),
            group_sizes=self._sizes,
            extras=extras,
            **outputs,
        )
        loss, figures = self._algorithm.total(tokens, spread([self._weights[position] for position in positions]))
        if loss.requires_grad and torch.is_grad_enabled():
            (scale * loss).backward()
        self.sums.loss += loss.item()
        self.sums.tokens += len(logprobs)
        figures["logprob_gap"] = (logprobs - tokens.sampled).abs()
        self.sums.figures.update({name: each.expand_as(logprobs).sum().item() for name, each in figures.items()})
        if "advantage" in figures:
            means = (own.mean().item() for own in figures["advantage"].split(lengths))
            self.sums.advantages.update(zip(positions, means, strict=True))

    def outcome(self, sums: Sequence[_Sums]) -> Outcome:
        tokens, figures = sum(each.tokens for each in sums), Counter[str]()
        for each in sums:
            figures.update(each.figures)
        means = {name: value / tokens for name, value in figures.items()} | {"loss": sum(each.loss for each in sums)}
        found = ChainMap(*(each.advantages for each in sums))
        return Outcome(means, [found.get(position, given) for position, given in enumerate(self._advantages)])


def _chosen(records: Sequence[Experience], part: list[int]) -> list[Experience]:
    """For an empty part, the spare record."""
    if part:
        return [records[position] for position in part]
    return [min((each for each in records if each.action_mask.any()), key=lambda record: len(record.tokens))]


def _lengths(records: Sequence[Experience]) -> list[int]:
    return [int(np.count_nonzero(record.action_mask)) for record in records]
