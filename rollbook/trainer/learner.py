"""One optimizer step on a batch of groups. It depends on the weights, the batch and the step's number alone."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rollbook.config.sections import Trainer
from rollbook.experience import Experience, Group
from rollbook.policy import Policy
from rollbook.trainer.algorithms import Algorithm, Tokens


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
        try:
            update = self.backward(groups)
            norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._settings.max_grad_norm).item()
            if not np.isfinite([norm, update.metrics["train/loss"]]).all():
                raise NonFinite(f"the loss is {update.metrics['train/loss']} and the gradient's norm is {norm}")
            self.optimizer.param_groups[0]["lr"] = rate
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        return Update(update.advantages, update.metrics | {"train/grad_norm": norm, "train/learning_rate": rate})

    def backward(self, groups: Sequence[Group]) -> Update:
        """Add the batch's gradient to the parameters', a micro-batch at a time."""
        records = [record for group in groups for record in group.experiences]
        advantages = [advantage for group in groups for advantage in self._algorithm.advantages(group)]
        weights = self._algorithm.weights(groups)
        trained = [position for position, record in enumerate(records) if record.action_mask.any()]
        sums: Counter[str] = Counter()
        loss = 0.0
        for part in self.policy.micro_batches([records[p] for p in trained], self._settings.micro_batch_tokens):
            positions = [trained[index] for index in part]
            chosen = [records[position] for position in positions]
            tokens = self._tokens(chosen, [advantages[position] for position in positions])
            losses, figures = self._algorithm.loss(tokens)
            total = (losses * _per_token(chosen, [weights[position] for position in positions], losses)).sum()
            total.backward()
            loss += total.item()
            figures["logprob_gap"] = (tokens.logprobs - tokens.sampled).abs()
            sums.update({name: figure.sum().item() for name, figure in figures.items()})
        count = sum(int(records[position].action_mask.sum()) for position in trained)
        metrics = {f"train/{name}": value / count for name, value in sums.items()}
        means = [float(np.mean(advantage)) if np.size(advantage) else 0.0 for advantage in advantages]
        return Update(means, metrics | {"train/loss": loss, "train/tokens": count})

    def _tokens(self, records: list[Experience], advantages: list[float | np.ndarray]) -> Tokens:
        with torch.no_grad():
            reference = self._reference.logprobs(records) if self._reference else None
        logprobs = self.policy.logprobs(records)
        stored = [np.nan if each.logprobs is None else each.logprobs[each.action_mask] for each in records]
        sampled = _per_token(records, stored, logprobs)
        sampled = sampled.where(~sampled.isnan(), logprobs.detach())
        return Tokens(logprobs, sampled, reference, _per_token(records, advantages, logprobs))


def _per_token(records: list[Experience], values: Sequence[float | np.ndarray], like: torch.Tensor) -> torch.Tensor:
    spread = [np.broadcast_to(value, record.action_mask.sum()) for record, value in zip(records, values, strict=True)]
    return torch.from_numpy(np.concatenate(spread)).to(like)
