"""One step on a batch of groups. It depends on the weights, the batch and the step's number alone."""

import copy
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rollbook.config.sections import Trainer
from rollbook.errors import ConfigError
from rollbook.experience import EXPERT, Group
from rollbook.policy import Policy
from rollbook.trainer.algorithms.base import Algorithm, Credit
from rollbook.trainer.algorithms.offline import SFT
from rollbook.trainer.objective import Objective
from rollbook.trainer.ranks import Ranks

ALONE = Ranks()


class NonFinite(Exception):
    """The loss or the gradient is NaN or infinite. The weights and the optimizer are untouched."""


@dataclass(frozen=True)
class Update:
    advantages: list[float]  # for each record of the batch
    metrics: dict[str, float]


@dataclass(frozen=True)
class _Share:
    """The groups of a batch that one algorithm trains on."""

    algorithm: Algorithm
    scale: float
    prefix: str  # of its metrics
    credit: dict[int, Mapping[str, Credit]]  # by the group's position in the batch


class Learner:
    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        settings: Trainer,
        seed: int = 0,
        teacher: Policy | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        """`policy` must still have its first weights. Unless there is a teacher, the reference is a copy of them."""
        self.policy, self._algorithm, self._settings, self._seed = policy, algorithm, settings, seed
        frozen = {  # the reference shares their memory
            id(each): torch.nn.Parameter(each.data, False)
            for each in policy.module.parameters()
            if not each.requires_grad
        }
        reference = teacher or (copy.deepcopy(policy, frozen) if algorithm.needs_reference else None)
        if settings.gradient_checkpointing and hasattr(policy, "checkpoint_layers"):
            policy.checkpoint_layers()
        head = _value_head(policy) if algorithm.needs_values else None
        if ranks.size > 1:
            _shard([policy, *filter(None, [reference])], head, ranks)
        elif hasattr(policy, "train_unsharded"):
            policy.train_unsharded()
        budget = settings.micro_batch_tokens or 2048
        self.ranks, self._objective = ranks, Objective(policy, reference, head, budget, ranks)
        own = {name: each for name, each in policy.module.named_parameters() if each.requires_grad}
        self.head = dict(head.named_parameters("value_head")) if head else {}  # which only the trainer has
        self.parameters = own | self.head
        self._rates = [settings.learning_rate, getattr(algorithm, "value_learning_rate", settings.learning_rate)]
        parts = [{"params": list(part.values())} for part in (own, self.head) if part]
        self.optimizer = torch.optim.AdamW(parts, weight_decay=settings.weight_decay, fused=True)

    def step(self, groups: Sequence[Group], step: int) -> Update:
        # The schedule and the random state follow from the step's number, so a checkpoint need not hold them.
        torch.manual_seed(self._seed * 2**31 + step)
        began = time.monotonic()
        for part, rate in zip(self.optimizer.param_groups, self._rates, strict=False):
            part["lr"] = rate * _schedule(self._settings, step)
        shares, advantages = self._shares(groups), [[0.0] * len(group.experiences) for group in groups]
        updates: list[dict[str, float]] = []
        skipped = 0
        for chosen in self._mini_batches(shares):
            try:
                updates.append(self._update(groups, shares, chosen, advantages))
            except NonFinite:
                if not updates:
                    raise
                skipped += 1  # the batch has changed the weights by now, so it must stay in the log
        names = dict.fromkeys(name for each in updates for name in each)
        metrics = {name: float(np.mean([each[name] for each in updates if name in each])) for name in names}
        metrics["logprob_gap"] = updates[0].get("logprob_gap", 0.0)
        metrics["tokens"] = sum(int(np.count_nonzero(r.action_mask)) for group in groups for r in group.experiences)
        metrics["learning_rate"] = self.optimizer.param_groups[0]["lr"]
        metrics |= {"skipped_updates": skipped} if skipped else {}
        named = {f"train/{name}": value for name, value in metrics.items()}
        return Update([*itertools.chain(*advantages)], named | {"time/train": time.monotonic() - began})

    def backward(self, groups: Sequence[Group]) -> dict[str, float]:
        """Add the groups' gradient to the parameters', and return the loss and its figures."""
        return self._run(groups, self._shares(groups), range(len(groups)), [[] for _ in groups])

    @torch.no_grad()
    def measure(self, groups: Sequence[Group]) -> dict[str, float]:
        return self.backward(groups)

    def _shares(self, groups: Sequence[Group]) -> list[_Share]:
        """Expert examples are imitated, whatever the algorithm."""
        expert = self._settings.expert
        imitated = [at for at, group in enumerate(groups) if expert and group.id.startswith(f"{EXPERT}:")]
        others = [at for at in range(len(groups)) if at not in imitated]
        mixed = (expert.weight, "expert_") if expert and others else (1.0, "")
        shares = []
        for algorithm, scale, prefix, positions in ((self._algorithm, 1.0, "", others), (SFT(), *mixed, imitated)):
            if own := [groups[at] for at in positions]:
                credit = algorithm.credit(own, self._objective.values(own) if algorithm.needs_values else [])
                shares.append(_Share(algorithm, scale, prefix, dict(zip(positions, credit, strict=True))))
        return shares

    def _mini_batches(self, shares: list[_Share]) -> Iterator[list[int]]:
        """The positions of each update's groups, with some of each share. Epochs after the first are shuffled."""
        count = min(len(shares[0].credit), self._settings.mini_batches)
        for epoch in range(self._settings.epochs):
            orders = [torch.tensor(list(share.credit)) for share in shares]
            splits = [(own[torch.randperm(len(own))] if epoch else own).tensor_split(count) for own in orders]
            yield from (torch.cat(parts).tolist() for parts in zip(*splits, strict=True))

    def _update(
        self, groups: Sequence[Group], shares: list[_Share], chosen: list[int], advantages: list[list[float]]
    ) -> dict[str, float]:
        try:
            figures = self._run(groups, shares, chosen, advantages)
            for parameter in self.parameters.values():  # one that was not used moves as with any gradient of zero
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            total: Any = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._settings.max_grad_norm)
            norm = (total.full_tensor() if self.ranks.size > 1 else total).item()
            if not np.isfinite([norm, figures["loss"]]).all():
                raise NonFinite(f"the loss is {figures['loss']} and the gradient's norm is {norm}")
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        return figures | {"grad_norm": norm}

    def _run(
        self, groups: Sequence[Group], shares: list[_Share], chosen: Sequence[int], advantages: list[list[float]]
    ) -> dict[str, float]:
        """Fills in the `advantages` of the chosen groups."""
        figures: dict[str, float] = {}
        loss = 0.0
        for share in shares:
            if positions := [at for at in chosen if at in share.credit]:
                own, credit = [groups[at] for at in positions], [share.credit[at] for at in positions]
                outcome = self._objective.run(share.algorithm, own, credit, share.scale)
                shown = {"loss": outcome.figures["loss"]} if share.prefix else outcome.figures
                figures |= {share.prefix + name: value for name, value in shown.items()}
                loss, remaining = loss + share.scale * outcome.figures["loss"], iter(outcome.advantages)
                for at in positions:
                    advantages[at] = list(itertools.islice(remaining, len(groups[at].experiences)))
        return figures | {"loss": loss}


def _schedule(settings: Trainer, step: int) -> float:
    """The share of the learning rate that a step gets. The decay reaches 0 just after `decay_steps`."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    done = min(1, (step - 1 - settings.warmup_steps) / max(1, (settings.decay_steps or 0) - settings.warmup_steps))
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]


def _shard(policies: Sequence[Policy], head: torch.nn.Module | None, ranks: Ranks) -> None:
    from rollbook.trainer import sharding  # FSDP is slow to import

    for policy in policies:
        sharding.shard_policy(policy, ranks)
    if head:
        sharding.shard(head, ranks)


def _value_head(policy: Policy) -> torch.nn.Module:
    if (width := getattr(policy, "hidden_size", None)) is None:
        raise ConfigError("This algorithm puts a value head on a language model. For a game, use grpo's step_weight.")
    linear = torch.nn.Linear(width, 1, device=next(policy.module.parameters()).device)
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    return torch.nn.Sequential(torch.nn.LayerNorm(width, elementwise_affine=False), linear)
