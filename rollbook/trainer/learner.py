"""One step on a batch of groups. It depends on the weights, the batch and the step's number alone."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rollbook.config.sections import Trainer
from rollbook.experience import Experience, Group
from rollbook.policy import Policy
from rollbook.trainer.algorithms.base import Algorithm, Credit, Tokens


class NonFinite(Exception):
    """The loss or the gradient is NaN or infinite. The weights and the optimizer are untouched."""


@dataclass(frozen=True)
class Update:
    advantages: list[float]  # for each record of the batch
    metrics: dict[str, float]


class Learner:
    def __init__(self, policy: Policy, algorithm: Algorithm, settings: Trainer, seed: int = 0) -> None:
        """`policy` must still have its first weights, of which the reference is a copy."""
        self.policy, self._algorithm, self._settings, self._seed = policy, algorithm, settings, seed
        self._reference = copy.deepcopy(policy) if algorithm.needs_reference else None
        self.parameters = {name: each for name, each in policy.module.named_parameters() if each.requires_grad}
        self.optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=settings.weight_decay, fused=True)

    def step(self, groups: Sequence[Group], step: int) -> Update:
        # The schedule and the random state follow from the step's number, so a checkpoint need not hold them.
        torch.manual_seed(self._seed * 2**31 + step)
        rate = self._settings.learning_rate * min(1, step / max(1, self._settings.warmup_steps))
        self.optimizer.param_groups[0]["lr"] = rate
        credit = [self._algorithm.advantages(group) for group in groups]
        updates: list[dict[str, float]] = []
        skipped = 0
        for chosen in self._mini_batches(len(groups)):
            try:
                updates.append(self._update([groups[at] for at in chosen], [credit[at] for at in chosen]))
            except NonFinite:
                if not updates:
                    raise
                skipped += 1  # the batch has changed the weights by now, so it must stay in the log
        metrics = {name: float(np.mean([each[name] for each in updates])) for name in updates[0]}
        metrics["train/logprob_gap"] = updates[0]["train/logprob_gap"]
        metrics["train/tokens"] = sum(int(np.count_nonzero(r.action_mask)) for g in groups for r in g.experiences)
        metrics |= {"train/learning_rate": rate} | ({"train/skipped_updates": skipped} if skipped else {})
        return Update([float(np.sum(own)) / max(1, np.size(own)) for each in credit for own in each], metrics)

    def backward(self, groups: Sequence[Group], credit: Sequence[Credit] | None = None) -> dict[str, float]:
        """Add the groups' gradient to the parameters', a micro-batch at a time."""
        records = [record for group in groups for record in group.experiences]
        advantages = list(itertools.chain(*credit or map(self._algorithm.advantages, groups)))
        weights = self._algorithm.weights(groups)
        trained = [position for position, record in enumerate(records) if record.action_mask.any()]
        sums: Counter[str] = Counter()
        loss, count = 0.0, 0
        for part in self.policy.micro_batches([records[p] for p in trained], self._settings.micro_batch_tokens):
            positions = [trained[index] for index in part]
            chosen = [records[position] for position in positions]
            tokens = self._tokens(chosen, [advantages[position] for position in positions])
            losses, figures = self._algorithm.regularised(tokens)
            total = (losses * _per_token(chosen, [weights[position] for position in positions], losses)).sum()
            total.backward()
            loss, count = loss + total.item(), count + len(losses)
            figures["logprob_gap"] = (tokens.logprobs - tokens.sampled).abs()
            sums.update({name: figure.sum().item() for name, figure in figures.items()})
        return {f"train/{name}": value / count for name, value in sums.items()} | {"train/loss": loss}

    def _mini_batches(self, count: int) -> Iterator[list[int]]:
        """The positions of each update's groups. Epochs after the first are shuffled."""
        for epoch in range(self._settings.epochs):
            order = torch.randperm(count) if epoch else torch.arange(count)
            yield from (part.tolist() for part in order.tensor_split(min(count, self._settings.mini_batches)))

    def _update(self, groups: Sequence[Group], credit: Sequence[Credit]) -> dict[str, float]:
        try:
            metrics = self.backward(groups, credit)
            norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._settings.max_grad_norm).item()
            if not np.isfinite([norm, metrics["train/loss"]]).all():
                raise NonFinite(f"the loss is {metrics['train/loss']} and the gradient's norm is {norm}")
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        return metrics | {"train/grad_norm": norm}

    def _tokens(self, records: list[Experience], advantages: Credit) -> Tokens:
        with torch.no_grad():
            reference = self._reference.score(records) if self._reference else None
        logprobs, entropy, every = self.policy.score(records, entropy=self._algorithm.entropy_coef > 0)
        stored = [np.nan if each.logprobs is None else each.logprobs[each.action_mask] for each in records]
        sampled = _per_token(records, stored, logprobs)
        exact_kl = None
        if reference and every is not None and reference.distribution is not None:
            exact_kl = (every.exp() * (every - reference.distribution)).sum(-1)
        return Tokens(
            logprobs=logprobs,
            sampled=sampled.where(~sampled.isnan(), logprobs.detach()),
            advantages=_per_token(records, advantages, logprobs),
            reference=reference.logprobs if reference else None,
            exact_kl=exact_kl,
            entropy=entropy,
        )


def _per_token(records: list[Experience], values: Credit, like: torch.Tensor) -> torch.Tensor:
    pairs = zip(records, values, strict=True)
    spread = [own if isinstance(own, np.ndarray) else [own] * np.count_nonzero(r.action_mask) for r, own in pairs]
    return torch.from_numpy(np.concatenate(spread)).to(like)
