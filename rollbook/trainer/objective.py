"""An algorithm's loss on some groups, and its gradient. Neither depends on how the work is split into passes."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollbook.experience import Experience, Group, episode_reward, episodes
from rollbook.policy import Policy
from rollbook.trainer.algorithms.base import Algorithm, Credit, Tokens

Outputs = dict[str, torch.Tensor]  # what the models say of each trained token, by the field of `Tokens`


class Outcome(NamedTuple):
    figures: dict[str, float]  # `loss`, and means over tokens
    advantages: list[float]  # for each record


class Objective:
    def __init__(self, policy: Policy, reference: Policy | None, head: torch.nn.Module | None, budget: int) -> None:
        self._policy, self._reference, self._head, self._budget = policy, reference, head, budget

    @torch.no_grad()
    def values(self, groups: Sequence[Group]) -> list[list[np.ndarray]]:
        """For each group and each of its records, the value before each trained token."""
        records = [record for group in groups for record in group.experiences]
        found = [np.zeros(0)] * len(records)
        for part in self._parts(records):
            values = self._outputs([records[p] for p in part], False, False)["values"]
            for position, own in zip(part, values.split(_lengths([records[p] for p in part])), strict=True):
                found[position] = own.double().cpu().numpy()
        remaining = iter(found)
        return [list(itertools.islice(remaining, len(group.experiences))) for group in groups]

    def run(
        self, algorithm: Algorithm, groups: Sequence[Group], credit: Sequence[Mapping[str, Credit]], scale: float
    ) -> Outcome:
        """Where gradients are on, add `scale` times the loss's to the parameters'."""
        batch = _Batch(algorithm, groups, credit)
        parts = self._parts(batch.records)

        def outputs(part: list[int], reference: bool = algorithm.needs_reference) -> Outputs:
            return self._outputs([batch.records[p] for p in part], algorithm.entropy_coef > 0, reference)

        if not algorithm.coupled or len(parts) == 1:
            for part in parts:
                batch.add(part, outputs(part), scale)
            return batch.outcome()
        # The loss ties tokens of different passes together. So they are all scored without a graph first, and each
        # pass is then run again to carry its share of the gradient back.
        with torch.no_grad():
            scored = [outputs(part) for part in parts]
        leaves = [{name: each.requires_grad_(name != "reference") for name, each in own.items()} for own in scored]
        batch.add(
            [*itertools.chain(*parts)], {name: torch.cat([own[name] for own in leaves]) for name in leaves[0]}, scale
        )
        for part, own in zip(parts, leaves, strict=True):
            if used := [name for name, leaf in own.items() if leaf.grad is not None]:
                again = outputs(part, "exact_kl" in used)
                torch.autograd.backward([again[name] for name in used], [own[name].grad for name in used])
        return batch.outcome()

    def _parts(self, records: Sequence[Experience]) -> list[list[int]]:
        trained = [position for position, record in enumerate(records) if record.action_mask.any()]
        parts = self._policy.micro_batches([records[position] for position in trained], self._budget)
        return [[trained[index] for index in part] for part in parts]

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
        self._sums: Counter[str] = Counter()
        self._loss, self._count = 0.0, 0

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
        self._loss, self._count = self._loss + loss.item(), self._count + len(logprobs)
        figures["logprob_gap"] = (logprobs - tokens.sampled).abs()
        self._sums.update({name: each.expand_as(logprobs).sum().item() for name, each in figures.items()})
        for position, own in zip(
            positions, figures["advantage"].split(lengths) if "advantage" in figures else (), strict=False
        ):
            self._advantages[position] = own.mean().item()

    def outcome(self) -> Outcome:
        return Outcome(
            {name: value / self._count for name, value in self._sums.items()} | {"loss": self._loss}, self._advantages
        )


def _lengths(records: Sequence[Experience]) -> list[int]:
    return [int(np.count_nonzero(record.action_mask)) for record in records]
