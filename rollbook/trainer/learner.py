"""One step on a batch of groups. It depends on the weights, the batch and the step's number alone."""

import gc
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from rollbook.config.schema import TrainerConfig
from rollbook.errors import ConfigError
from rollbook.experience import Group, is_expert_group
from rollbook.policy import devices
from rollbook.policy.base import Policy
from rollbook.policy.state_dict import trainable_state_dict
from rollbook.trainer.algorithms.base import Advantages, Algorithm
from rollbook.trainer.algorithms.sft_dpo import SFT
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.forward_backward import LESS_MEMORY_IN_A_NEW_RUN, ForwardBackward, OutOfMemory, by_group
from rollbook.trainer.memory import Budget
from rollbook.trainer.optimizer import AdamW
from rollbook.trainer.preparation import prepare, reference_copy, trained_parameters

log = logging.getLogger(__name__)

T = TypeVar("T")

SINGLE_PROCESS = DistContext()
_SENSITIVITY = "loss_sensitivity"  # it is averaged over updates with the metrics, but is not logged


class NonFiniteError(Exception):
    """The loss or the gradient is NaN or infinite. The weights and the optimizer are untouched."""


@dataclass(frozen=True)
class StepResult:
    advantages: list[float]  # for each record of the batch
    metrics: dict[str, float]
    logprob_gaps: dict[str, np.ndarray]  # by group id: |trainer - sampler| for each token, at the start of the step
    loss_sensitivity: float  # the most that the loss would change, to first order, if every logprob were off by 1


@dataclass(frozen=True)
class _Share:
    """The groups of a batch that one algorithm trains on."""

    algorithm: Algorithm
    scale: float
    prefix: str  # of its metrics
    # These three are by the group's position in the batch, and then by record.
    credit: Mapping[int, Mapping[str, Advantages]]
    old_logprobs: dict[int, list[np.ndarray]]  # at the start of the step, for the groups scored by then
    advantages: dict[int, list[float]] = field(default_factory=dict)  # as the last update had them


class Learner:
    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        settings: TrainerConfig,
        seed: int = 0,
        teacher: Policy | None = None,
        ranks: DistContext = SINGLE_PROCESS,
        budget: Budget | None = None,
    ) -> None:
        """`policy` must still have its first weights. Unless there is a teacher, the reference is a copy of them."""
        self.policy, self._algorithm, self._settings, self._seed = policy, algorithm, settings, seed
        reference = teacher or (reference_copy(policy) if algorithm.needs_reference else None)
        head = _value_head(policy, ranks) if algorithm.needs_values else None
        self._masters, plan = prepare(policy, reference, settings, ranks, budget)
        self._working = trained_parameters(policy)
        self.ranks, self._objective = ranks, ForwardBackward(policy, reference, head, plan.micro_batch_tokens, ranks)
        self.head = dict(head.named_parameters("value_head")) if head else {}  # which only the trainer has
        self.parameters = self._masters | self.head
        self._rates = [settings.learning_rate, getattr(algorithm, "value_learning_rate", settings.learning_rate)]
        parts = [{"params": list(part.values())} for part in (self._masters, self.head) if part]
        self.optimizer = AdamW(parts, settings.weight_decay, plan.offload_optimizer and ranks.size == 1)

    @property
    def has_masters(self) -> bool:
        """Whether the model runs on rounded copies of the weights that the optimizer updates."""
        return any(self._working[name] is not master for name, master in self._masters.items())

    def full_precision_weights(self) -> dict[str, torch.Tensor]:
        """Return what training can change, unrounded. After writing into these, call `round_masters`."""
        return {
            name: self._masters.get(name, tensor) for name, tensor in trainable_state_dict(self.policy.module).items()
        }

    @torch.no_grad()
    def round_masters(self) -> None:
        if self.has_masters:
            torch._foreach_copy_(list(self._working.values()), list(self._masters.values()))

    def step(self, groups: Sequence[Group], step: int) -> StepResult:
        # The schedule and the random state follow from the step's number, so a checkpoint need not hold them.
        torch.manual_seed(self._seed * 2**31 + step)
        began = time.monotonic()
        for part, rate in zip(self.optimizer.param_groups, self._rates, strict=False):
            part["lr"] = rate * _schedule(self._settings, step)
        shares = self._shares(groups)
        mini_batches = list(self._mini_batches(shares))
        self._score_later_mini_batches(groups, shares, mini_batches)
        updates: list[dict[str, float]] = []
        for chosen in mini_batches:
            try:
                updates.append(self._update(groups, shares, chosen, is_first=not updates))
            except NonFiniteError:
                if not updates:
                    raise
                # The batch has changed the weights by now, so it must stay in the log.
        names = dict.fromkeys(name for update in updates for name in update)
        metrics = {name: float(np.mean([update[name] for update in updates if name in update])) for name in names}
        sensitivity, skipped = metrics.pop(_SENSITIVITY), len(mini_batches) - len(updates)
        gaps = {groups[at].id: _logprob_gaps(groups[at], old) for at, old in shares[0].old_logprobs.items()}
        all_gaps = np.concatenate(list(gaps.values()))
        metrics["logprob_gap"] = float(all_gaps.sum()) / max(1, len(all_gaps))
        metrics["logprob_gap_max"] = float(all_gaps.max(initial=0))
        metrics["dtype_bits"] = torch.finfo(getattr(self.policy, "dtype", torch.float32)).bits
        metrics["tokens"] = sum(int(np.count_nonzero(r.action_mask)) for group in groups for r in group.experiences)
        metrics["learning_rate"] = self.optimizer.param_groups[0]["lr"]
        metrics |= {"skipped_updates": skipped} if skipped else {}
        named = {f"train/{name}": value for name, value in metrics.items()} | self._speed(began, metrics["tokens"])
        by_position = {at: advantages for share in shares for at, advantages in share.advantages.items()}
        return StepResult([*itertools.chain(*(by_position[at] for at in range(len(groups))))], named, gaps, sensitivity)

    def backward(self, groups: Sequence[Group]) -> dict[str, float]:
        """Add the groups' gradient to the parameters', and return the loss and its metrics."""
        metrics = self._run(groups, self._shares(groups), range(len(groups)), is_first=True)
        del metrics[_SENSITIVITY]
        return metrics

    @torch.no_grad()
    def measure(self, groups: Sequence[Group]) -> dict[str, float]:
        return self._within_memory(self.backward, groups)

    def _speed(self, began: float, tokens: float) -> dict[str, float]:
        metrics, device = {}, next(iter(self.parameters.values())).device
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # The optimizer's kernels are only queued so far.
            metrics["memory/trainer_peak_gb"] = devices.take_peak_bytes(device) / 1e9
        seconds = time.monotonic() - began
        return metrics | {"time/train": seconds, "time/trained_tokens_per_second": tokens / seconds}

    def _shares(self, groups: Sequence[Group]) -> list[_Share]:
        """Expert examples are imitated, whatever the algorithm."""
        expert = self._settings.expert
        imitated = [at for at, group in enumerate(groups) if expert and is_expert_group(group.id)]
        others = [at for at in range(len(groups)) if at not in imitated]
        mixed = (expert.weight, "expert_") if expert and others else (1.0, "")
        shares = []
        for algorithm, scale, prefix, positions in ((self._algorithm, 1.0, "", others), (SFT(), *mixed, imitated)):
            if own := [groups[at] for at in positions]:
                scores = self._within_memory(self._objective.score, own) if algorithm.needs_values else {}
                credit = dict(zip(positions, algorithm.credit(own, scores.get("values", [])), strict=True))
                old_logprobs = dict(zip(positions, scores.get("logprobs", []), strict=False))
                shares.append(_Share(algorithm, scale, prefix, credit, old_logprobs))
        return shares

    def _mini_batches(self, shares: list[_Share]) -> Iterator[list[int]]:
        """The positions of each update's groups, with some of each share. Epochs after the first are shuffled."""
        count = min(len(shares[0].credit), self._settings.mini_batches)
        for epoch in range(self._settings.epochs):
            orders = [torch.tensor(list(share.credit)) for share in shares]
            splits = [(own[torch.randperm(len(own))] if epoch else own).tensor_split(count) for own in orders]
            yield from (torch.cat(parts).tolist() for parts in zip(*splits, strict=True))

    def _score_later_mini_batches(
        self, groups: Sequence[Group], shares: list[_Share], mini_batches: list[list[int]]
    ) -> None:
        """Take the old logprobs that the first update will not yield. A step of one update has none to take.

        Each mini-batch is scored on its own, as it will be trained, so that rounding does not move its ratios.
        """
        first = set(mini_batches[0])
        for chosen, share in itertools.product(mini_batches[1:], shares):
            missing = [at for at in chosen if at in share.credit and at not in first and at not in share.old_logprobs]
            if missing and share.algorithm.needs_old_logprobs:
                scores = self._within_memory(self._objective.score, [groups[at] for at in missing])
                share.old_logprobs.update(zip(missing, scores["logprobs"], strict=True))

    def _update(
        self, groups: Sequence[Group], shares: list[_Share], chosen: list[int], is_first: bool
    ) -> dict[str, float]:
        try:
            metrics = self._within_memory(self._run, groups, shares, chosen, is_first)
            for parameter in self.parameters.values():  # one that was not used moves as with any gradient of zero
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            total: Any = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._settings.max_grad_norm)
            norm = (total.full_tensor() if self.ranks.size > 1 else total).item()
            if not np.isfinite([norm, metrics["loss"]]).all():
                raise NonFiniteError(f"the loss is {metrics['loss']} and the gradient's norm is {norm}")
            self.optimizer.step()
            self.round_masters()
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(
                "The trainer ran out of memory in the optimizer's step, which smaller micro-batches cannot help. Set "
                f"trainer.offload_optimizer, or use more ranks. {LESS_MEMORY_IN_A_NEW_RUN} ({error})"
            ) from error
        finally:
            self._discard_gradients()
        return metrics | {"grad_norm": norm}

    def _run(
        self, groups: Sequence[Group], shares: list[_Share], chosen: Sequence[int], is_first: bool
    ) -> dict[str, float]:
        """Run the chosen groups forward and backward. The step's first update also yields their old logprobs."""
        metrics: dict[str, float] = {}
        loss = sensitivity = 0.0
        for share in shares:
            if positions := [at for at in chosen if at in share.credit]:
                own, credit = [groups[at] for at in positions], [share.credit[at] for at in positions]
                needs_old = share.algorithm.needs_old_logprobs and not is_first
                old = [array for at in positions for array in share.old_logprobs[at]] if needs_old else None
                outcome = self._objective.run(share.algorithm, own, credit, share.scale, old)
                shown = {"loss": outcome.metrics["loss"]} if share.prefix else outcome.metrics
                metrics |= {share.prefix + name: value for name, value in shown.items()}
                loss, sensitivity = loss + share.scale * outcome.metrics["loss"], sensitivity + outcome.sensitivity
                share.advantages.update(zip(positions, by_group(outcome.advantages, own), strict=True))
                if is_first:
                    share.old_logprobs.update(zip(positions, by_group(outcome.logprobs, own), strict=True))
        return metrics | {"loss": loss, _SENSITIVITY: sensitivity}

    def _within_memory(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, and again with smaller micro-batches for as long as it runs out of memory.

        A backward pass that fails has added to some gradients and not to others, so each try starts from none.
        """
        while True:
            try:
                return function(*arguments)
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._save_memory(str(error))
            self._discard_gradients()  # outside the handler, whose traceback holds the failed try's activations
            gc.collect()
            torch.cuda.empty_cache()

    def _save_memory(self, cause: str) -> None:
        """Use smaller micro-batches, or gradient checkpointing once a single sequence does not fit."""
        try:
            self._objective.shrink_micro_batches(cause)
        except OutOfMemory:
            policy: Any = self.policy
            is_left_to_us = self._settings.gradient_checkpointing is None and self.ranks.size == 1
            if not is_left_to_us or getattr(policy, "checkpoint_above", 0) == 0:
                raise
            log.warning("The trainer ran out of memory on a single sequence. Retrying with gradient checkpointing.")
            policy.enable_gradient_checkpointing()

    def _discard_gradients(self) -> None:
        self.optimizer.zero_grad()
        for parameter in self._working.values():  # Memory may have run out while one was on its way to its master.
            parameter.grad = None


def _logprob_gaps(group: Group, logprobs: list[np.ndarray]) -> np.ndarray:
    """Offline records have no sampler, and so no gap."""
    pairs = zip(group.experiences, logprobs, strict=True)
    gaps = [np.abs(ours - record.logprobs[record.action_mask]) for record, ours in pairs if record.logprobs is not None]
    return np.concatenate([np.zeros(0), *gaps])


def _schedule(settings: TrainerConfig, step: int) -> float:
    """The share of the learning rate that a step gets. The decay reaches 0 just after `decay_steps`."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    done = min(1, (step - 1 - settings.warmup_steps) / max(1, (settings.decay_steps or 0) - settings.warmup_steps))
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]


def _value_head(policy: Policy, ranks: DistContext) -> torch.nn.Module:
    if (width := getattr(policy, "hidden_size", None)) is None:
        raise ConfigError("This algorithm puts a value head on a language model. For a game, use grpo's step_weight.")
    linear = torch.nn.Linear(width, 1, device=next(policy.module.parameters()).device)
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    head = torch.nn.Sequential(torch.nn.LayerNorm(width, elementwise_affine=False), linear)
    if ranks.size > 1:
        from rollbook.trainer import fsdp  # FSDP is slow to import

        fsdp.shard(head, ranks)
    return head
