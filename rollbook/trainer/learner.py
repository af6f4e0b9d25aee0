"""One training step on a batch of groups. Its result depends only on the weights, the batch and the step's number."""

import gc
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import numpy as np
import torch

from rollbook import plugins
from rollbook.config.schema import TrainerConfig
from rollbook.experience import Group, WrittenGroup
from rollbook.policy import devices
from rollbook.policy.base import Policy, is_language_model
from rollbook.policy.state_dict import trainable_state_dict
from rollbook.trainer import batch_shares
from rollbook.trainer.algorithms.base import Algorithm
from rollbook.trainer.algorithms.sft_dpo import SFT
from rollbook.trainer.dist_context import SINGLE_PROCESS, DistContext, full_tensor
from rollbook.trainer.forward_backward import MEMORY_HINT, ForwardBackward, OutOfMemory
from rollbook.trainer.loss_accumulator import LossTerm, TokenArrays, trained_lengths
from rollbook.trainer.memory import Budget
from rollbook.trainer.optimizer import AdamW
from rollbook.trainer.preparation import make_value_head, prepare, reference_copy, trained_parameters
from rollbook.trainer.router_loss import RouterLoss

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class NonFiniteError(Exception):
    """The loss or the gradient is NaN or infinite. The weights and the optimizer's state are unchanged."""


@dataclass(frozen=True)
class StepResult:
    advantages: list[float]  # one per record of the batch
    metrics: dict[str, float]
    logprob_gaps: dict[str, np.ndarray]  # by group id: |trainer - sampler| per token, at the start of the step
    loss_sensitivity: float  # the mean of the updates' `LossOutput.sensitivity`


class Learner:
    """The policy, its reference model and its optimizer, on one rank."""

    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        config: TrainerConfig,
        seed: int = 0,
        teacher: Policy | None = None,
        dist: DistContext = SINGLE_PROCESS,
        budget: Budget | None = None,
    ) -> None:
        """`policy` must still have its initial weights, since they become the reference unless there is a teacher."""
        self.policy, self.dist = policy, dist
        self._algorithm, self._config, self._seed = algorithm, config, seed
        router_loss = RouterLoss.for_policy(policy, config.router_loss_coef)
        reference = teacher or (reference_copy(policy) if algorithm.needs_reference else None)
        value_head = make_value_head(policy, dist) if algorithm.needs_values else None
        self._masters, memory_plan = prepare(policy, reference, config, dist, budget)
        self._working_weights = trained_parameters(policy)
        self._forward_backward = ForwardBackward(
            policy, reference, value_head, memory_plan.micro_batch_tokens, dist, router_loss
        )
        self.value_parameters = dict(value_head.named_parameters("value_head")) if value_head else {}
        self.parameters = self._masters | self.value_parameters
        param_groups = [{"params": list(named.values())} for named in (self._masters, self.value_parameters) if named]
        self.optimizer = AdamW(param_groups, config.weight_decay, memory_plan.offload_optimizer and not dist.is_sharded)

    def reconfigure(self, config: TrainerConfig) -> None:
        """Train later steps with these settings. They must need no model or memory plan other than those prepared."""
        if config.algorithm != self._config.algorithm:
            self._algorithm = plugins.build("algorithm", config.algorithm)
        self._config = config
        for param_group in self.optimizer.param_groups:
            param_group["weight_decay"] = config.weight_decay

    def step(self, groups: Sequence[Group], step: int) -> StepResult:
        """Train on a batch, with one optimizer update for each mini-batch of each epoch.

        Only rank 0 needs to pass the groups, and only its result compares the logprobs with the sampler's.
        """
        # The random state and the learning rate follow from the step's number, so a checkpoint need not hold them.
        torch.manual_seed(self._seed * 2**31 + step)
        start_time = time.monotonic()
        policy_rate = self._config.learning_rate
        learning_rates = policy_rate, getattr(self._algorithm, "value_learning_rate", policy_rate)
        for param_group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=False):
            param_group["lr"] = learning_rate * _learning_rate_factor(self._config, step)
        groups = batch_shares.distribute(groups, self._algorithm, self.dist)
        terms, old_logprobs = self._loss_terms(groups)
        mini_batches = list(self._mini_batches(terms))
        old_logprobs |= self._score_later_mini_batches(mini_batches, old_logprobs)

        advantages: dict[int, list[float]] = {}
        update_metrics, sensitivities = [], []
        for index, mini_batch in enumerate(mini_batches):
            try:
                output = self._retry_on_oom(self._forward_backward.run, mini_batch, old_logprobs if index else None)
                advantages |= output.advantages
                if index == 0:
                    old_logprobs |= output.logprobs
                grad_norm = self._optimizer_step(output.metrics["loss"])
                update_metrics.append(output.metrics | {"grad_norm": grad_norm})
                sensitivities.append(output.sensitivity)
            except NonFiniteError:
                if index == 0:  # After the first update the batch has changed the weights, so it must stay in the log.
                    raise
            finally:
                self._zero_grad()

        gaps = _logprob_gaps(terms[0], old_logprobs)
        metrics = self._step_metrics(groups, update_metrics, gaps, start_time)
        if skipped_updates := len(mini_batches) - len(update_metrics):
            metrics["train/skipped_updates"] = skipped_updates
        record_advantages = [advantage for position in range(len(groups)) for advantage in advantages[position]]
        return StepResult(record_advantages, metrics, gaps, float(np.mean(sensitivities)))

    @torch.no_grad()
    def evaluate(self, groups: Sequence[Group]) -> dict[str, float]:
        """Return the loss and the algorithm's metrics on these groups, without training on them."""
        terms, _ = self._loss_terms(batch_shares.distribute(groups, self._algorithm, self.dist))
        return self._retry_on_oom(self._forward_backward.run, terms).metrics

    @property
    def has_masters(self) -> bool:
        """Whether the model runs on rounded copies of the float32 master weights that the optimizer updates."""
        return any(self._working_weights[name] is not master for name, master in self._masters.items())

    def full_precision_weights(self) -> dict[str, torch.Tensor]:
        """Return the trainable state dict, with the master weights in it. Call `round_masters` after writing to it."""
        state_dict = trainable_state_dict(self.policy.module)
        return {name: self._masters.get(name, tensor) for name, tensor in state_dict.items()}

    @torch.no_grad()
    def round_masters(self) -> None:
        """Copy the master weights into the model, which rounds them to the compute precision."""
        if self.has_masters:
            torch._foreach_copy_(list(self._working_weights.values()), list(self._masters.values()))

    def _loss_terms(self, groups: Sequence[Group]) -> tuple[list[LossTerm], TokenArrays]:
        """Split the batch between the algorithm and SFT, which trains the written examples, and compute advantages.

        An algorithm with a value head needs a forward pass for that, whose logprobs are returned too.
        """
        expert = self._config.expert
        examples: dict[int, Group] = {
            position: group for position, group in enumerate(groups) if isinstance(group, WrittenGroup)
        }
        rollouts = {position: group for position, group in enumerate(groups) if position not in examples}
        terms, scores = [], {}
        if rollouts:
            if self._algorithm.needs_values:
                scores = self._retry_on_oom(self._forward_backward.score, rollouts)
            terms.append(LossTerm.of(self._algorithm, rollouts, scores.get("values", {}), self.dist))
        if examples:
            scale, metric_prefix = (expert.weight if expert else 1.0, "expert_") if rollouts else (1.0, "")
            terms.append(LossTerm.of(SFT(), examples, {}, self.dist, scale, metric_prefix))
        return terms, scores.get("logprobs", {})

    def _mini_batches(self, terms: list[LossTerm]) -> Iterator[list[LossTerm]]:
        """Yield each update's share of the groups of every term. Epochs after the first are shuffled."""
        count = min(len(terms[0].groups), self._config.mini_batches)
        for epoch in range(self._config.epochs):
            splits = []
            for term in terms:
                positions = torch.tensor(list(term.groups))
                if epoch:  # The ranks' generators differ if the algorithm has drawn from rank 0's.
                    positions = self.dist.broadcast_object(positions[torch.randperm(len(positions))])
                splits.append([term.subset(chunk.tolist()) for chunk in positions.tensor_split(count)])
            for mini_batch in zip(*splits, strict=True):
                yield [term for term in mini_batch if term.groups]

    def _score_later_mini_batches(self, mini_batches: list[list[LossTerm]], known: TokenArrays) -> TokenArrays:
        """Return the old logprobs that are not `known` yet, and that the first update will not compute anyway.

        Each mini-batch is scored on its own, as it will be trained, so that rounding does not move its ratios.
        """
        covered = set(known).union(*(term.groups for term in mini_batches[0]))
        old_logprobs: TokenArrays = {}
        for term in itertools.chain(*mini_batches[1:]):
            missing = {position: group for position, group in term.groups.items() if position not in covered}
            if missing and term.algorithm.needs_old_logprobs:
                old_logprobs |= self._retry_on_oom(self._forward_backward.score, missing)["logprobs"]
                covered.update(missing)
        return old_logprobs

    def _optimizer_step(self, loss: float) -> float:
        """Clip and apply the accumulated gradient, and return its norm before clipping."""
        try:
            for parameter in self.parameters.values():
                if parameter.grad is None:  # The optimizer must treat an unused parameter like one with zero gradient.
                    parameter.grad = torch.zeros_like(parameter)
            norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._config.max_grad_norm)
            grad_norm = full_tensor(norm).item()
            if not np.isfinite([grad_norm, loss]).all():
                raise NonFiniteError(f"the loss is {loss} and the gradient's norm is {grad_norm}")
            self.optimizer.step()
            self.round_masters()
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(
                "The trainer ran out of memory in the optimizer's step, which smaller micro-batches cannot help. Set "
                f"trainer.offload_optimizer, or use more ranks. {MEMORY_HINT} ({error})"
            ) from error
        return grad_norm

    def _step_metrics(
        self, groups: Sequence[Group], updates: list[dict[str, float]], gaps: dict[str, np.ndarray], start_time: float
    ) -> dict[str, float]:
        """Average the metrics of a step's updates, and add those that describe the whole step."""
        metrics = {}
        for name in dict.fromkeys(itertools.chain(*updates)):
            metrics[f"train/{name}"] = float(np.mean([update[name] for update in updates if name in update]))
        all_gaps = np.concatenate(list(gaps.values()))
        metrics["train/logprob_gap"] = float(all_gaps.sum()) / max(1, len(all_gaps))
        metrics["train/logprob_gap_max"] = float(all_gaps.max(initial=0))
        metrics["train/dtype_bits"] = torch.finfo(self.policy.dtype).bits
        metrics["train/tokens"] = sum(sum(trained_lengths(group.experiences)) for group in groups)
        metrics["train/learning_rate"] = self.optimizer.param_groups[0]["lr"]
        device = next(iter(self.parameters.values())).device
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # The optimizer's kernels have only been queued so far.
            metrics["memory/trainer_peak_gb"] = devices.take_peak_bytes(device) / 1e9
        metrics["time/train"] = time.monotonic() - start_time
        metrics["time/trained_tokens_per_second"] = metrics["train/tokens"] / metrics["time/train"]
        return metrics

    def _retry_on_oom(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function`, and call it again with less memory use for as long as it runs out of memory."""
        while True:
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._reduce_memory_use(str(error))
            # Clean up outside the handler, because the traceback holds the activations of the failed attempt.
            self._zero_grad()  # A failed backward pass has added to some gradients and not to others.
            gc.collect()
            torch.cuda.empty_cache()

    def _reduce_memory_use(self, cause: str) -> None:
        """Use smaller micro-batches, or gradient checkpointing once a single sequence does not fit."""
        try:
            self._forward_backward.shrink_micro_batches(cause)
        except OutOfMemory:
            is_automatic = self._config.gradient_checkpointing is None and not self.dist.is_sharded
            if not is_automatic or not is_language_model(self.policy) or self.policy.checkpoint_above == 0:
                raise
            log.warning("The trainer ran out of memory on a single sequence. Retrying with gradient checkpointing.")
            self.policy.enable_gradient_checkpointing()

    def _zero_grad(self) -> None:
        self.optimizer.zero_grad()
        for parameter in self._working_weights.values():  # Memory may run out before a gradient reaches its master.
            parameter.grad = None


def _logprob_gaps(term: LossTerm, logprobs: TokenArrays) -> dict[str, np.ndarray]:
    """Return |trainer - sampler| per token for the term's scored groups. Offline records have no sampler to compare."""
    gaps = {}
    for position, group_logprobs in logprobs.items():
        if group := term.groups.get(position):
            arrays = [np.zeros(0)]
            for record, record_logprobs in zip(group.experiences, group_logprobs, strict=True):
                if record.logprobs is not None:
                    arrays.append(np.abs(record_logprobs - record.logprobs[record.action_mask]))
            gaps[group.id] = np.concatenate(arrays)
    return gaps


def _learning_rate_factor(config: TrainerConfig, step: int) -> float:
    """Return the schedule's multiplier of the learning rate. The decay reaches 0 just after `decay_steps`."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    progress = min(1, (step - 1 - config.warmup_steps) / max(1, (config.decay_steps or 0) - config.warmup_steps))
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]
