"""The trainer's ranks as one learner. Rank 0 runs the loop, and has the others run each call on the model with it."""

import contextlib
import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.coordinator import base_weights
from rollbook.errors import ConfigError, RollbookError
from rollbook.experience import Group
from rollbook.policy import devices
from rollbook.policy.cpu.malloc import keep_freed_memory
from rollbook.policy.loader import choose_device, dtype_for, load_policy, load_teacher
from rollbook.policy.state_dict import Tensors, copy_into, trainable_state_dict
from rollbook.sync.colocation import TrainerGpuLock
from rollbook.sync.weights import CPU
from rollbook.trainer import memory
from rollbook.trainer.algorithms.opd import OPD
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.learner import Learner, NonFiniteError, StepResult
from rollbook.trainer.memory import Budget

T = TypeVar("T")


class Rank0Lost(RollbookError):
    exit_code = 1


class DistributedLearner:
    def __init__(self, config: Config, alone: bool = False) -> None:
        self._config, self._turns, device = config, TrainerGpuLock(config), config.trainer.device
        self._ranks = DistContext(device=choose_device(device)) if alone else DistContext.join(device)
        self.device = self._ranks.device
        self._engine_bytes = math.inf  # So much of a shared GPU must be free when the trainer gives up its turn.
        budget = memory.checked_budget(config, self._ranks.device, self._ranks.size)
        # Loading and compiling take long, so they need not wait for the explorer's if there is memory for both.
        is_roomy = budget and budget.starts_beside_explorer and devices.available_bytes(self.device) >= budget.available
        with contextlib.nullcontext() if is_roomy else self._turns.take():
            self._ranks.share("load")
            self._learner = make_learner(config, self._ranks, budget)
            self.run(_free_memory, self._engine_bytes)  # which also waits for every rank
        if self._ranks.size > 1:
            self.run(_check_base_weights, config)
        self.policy = self._learner.policy

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if not failure:  # else the others may be amid a call, and end when this process does
            self._ranks.share(None)
            self._ranks.leave()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a module-level function with each rank's learner, and return rank 0's result."""
        self._ranks.share((function, arguments))
        return function(self._learner, *arguments)

    def work(self, function: Callable[..., T], *arguments: Any) -> T:
        """The same, for one that needs the GPU's memory."""
        with self._turns.take():
            result = self.run(function, *arguments)
            if self._turns.are_taken:
                self.run(_free_memory, self._engine_bytes)
        return result

    def step(self, groups: Sequence[Group], step: int) -> StepResult:
        if self._turns.are_taken and self._ranks.size == 1:
            self._engine_bytes = memory.engine_bytes(self._config, self.policy, groups)
        if isinstance(update := self.work(_step, groups, step), NonFiniteError):
            raise update
        return update

    def measure(self, groups: Sequence[Group]) -> dict[str, float]:
        return self.work(Learner.measure, groups)

    def weights(self) -> Tensors:
        """Return them whole and in the compute precision. With one rank they are the live ones, on its device."""
        return self.run(_whole_weights, getattr(self.policy, "dtype", None))

    def save(self, folder: Path) -> None:
        """This may change the policy, so it comes last."""
        policy = self.policy
        if self._ranks.size > 1 or self._learner.has_masters:
            policy = load_policy(_with_dtype(self._config, torch.float32), CPU)
            copy_into(policy.module, self.run(_whole_weights, None))
        policy.save(folder)


def worker_loop(config: Config) -> None:
    """The life of every rank but 0. It is rank 0 that decides when to stop, so signals are left to it."""
    ranks = DistContext.join(config.trainer.device)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _next_order(ranks)
    learner = make_learner(config, ranks)
    while order := _next_order(ranks):
        function, arguments = order
        function(learner, *arguments)
    ranks.leave()


def make_learner(config: Config, ranks: DistContext, budget: Budget | None = None) -> Learner:
    """A language model that is to be sharded may not fit on one GPU, so it gets there only as its shards."""
    device = ranks.device
    if ranks.size > 1 and plugins.split("policy", config.model.policy)[0] == "language":
        config, device = _with_dtype(config, dtype_for(config.model, device)), CPU
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Compiled kernels are built for the current device.
    if budget:
        budget = replace(budget, available=min(budget.available, devices.available_bytes(device)))
    policy, algorithm = load_policy(config, device), plugins.build("algorithm", config.trainer.algorithm)
    teacher = load_teacher(config, algorithm.teacher, policy) if isinstance(algorithm, OPD) else None
    learner = Learner(policy, algorithm, config.trainer, config.seed, teacher, ranks, budget)
    if ranks.device.type == "cpu":
        keep_freed_memory()
    return learner


def _with_dtype(config: Config, dtype: torch.dtype) -> Config:
    model = config.model.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
    return config.model_copy(update={"model": model})


def _check_base_weights(learner: Learner, config: Config) -> None:
    """Each rank has loaded its own machine's copy of the model."""
    fingerprints = learner.ranks.gather(base_weights.fingerprints_for(config, "trainer"))
    if any(other != fingerprints[0] for other in fingerprints):
        raise ConfigError(f"The trainer's ranks have loaded different weights for one model: {fingerprints}.")


def _next_order(ranks: DistContext) -> Any:
    with contextlib.suppress(RuntimeError):
        return ranks.share(None)
    raise Rank0Lost(f"The trainer's rank {ranks.rank} stops, since another has ended.")


def _step(learner: Learner, groups: Sequence[Group], step: int) -> StepResult | NonFiniteError:
    """Every rank meets a non-finite loss at once, and is then ready for the next order."""
    try:
        return learner.step(groups, step)
    except NonFiniteError as error:
        return error.with_traceback(None)


def _whole_weights(learner: Learner, dtype: torch.dtype | None) -> Tensors:
    """Return the weights in `dtype`, or with None the unrounded ones."""
    found = {}
    for name, tensor in (
        trainable_state_dict(learner.policy.module) if dtype else learner.full_precision_weights()
    ).items():
        rounded: Any = tensor.detach().to(dtype if dtype and tensor.requires_grad else tensor.dtype)
        whole = rounded.full_tensor() if hasattr(rounded, "full_tensor") else rounded
        if learner.ranks.rank == 0:
            found[name] = whole.cpu() if learner.ranks.size > 1 else whole
    return found


def _free_memory(learner: Learner, wanted_bytes: float) -> None:
    device = learner.ranks.device
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < wanted_bytes:
        torch.cuda.empty_cache()
    learner.ranks.gather("freed")
