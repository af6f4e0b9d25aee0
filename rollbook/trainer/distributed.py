"""The trainer's ranks as one learner. Rank 0 runs the training loop, and broadcasts each call on the model."""

import contextlib
import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar, cast

import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.config.schema import TrainerConfig
from rollbook.coordinator import base_weights
from rollbook.errors import ConfigError, RollbookError
from rollbook.experience import Group
from rollbook.policy import devices, sharded_loading
from rollbook.policy.base import Policy
from rollbook.policy.cpu.malloc import keep_freed_memory
from rollbook.policy.export import write_model
from rollbook.policy.loader import choose_device, load_policy, load_teacher
from rollbook.policy.state_dict import Tensors, trainable_state_dict
from rollbook.sync.colocation import TrainerGpuLock
from rollbook.sync.weights import NamedTensors
from rollbook.trainer import memory
from rollbook.trainer.algorithms.opd import OPD
from rollbook.trainer.dist_context import DistContext, full_tensor
from rollbook.trainer.learner import Learner, NonFiniteError, StepResult

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy

T = TypeVar("T")
Command = tuple[Callable[..., object], tuple[object, ...]]  # a function of a learner, and its other arguments


class Rank0Lost(RollbookError):
    exit_code = 1


class _KeptOnRank0(list[Group]):
    """A batch that reaches the other ranks as an empty list. The learner then sends each of them its share."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()


class DistributedLearner:
    """Rank 0's handle on the learners of all ranks. The other ranks run `worker_loop`."""

    def __init__(self, config: Config, alone: bool = False) -> None:
        """With `alone`, this process is the only rank, whatever the environment variables say."""
        self._config, self._gpu_lock = config, TrainerGpuLock(config)
        device = config.trainer.device
        self._dist = DistContext(device=choose_device(device)) if alone else DistContext.from_environment(device)
        self.device = self._dist.device
        self._engine_bytes = math.inf  # the memory that must be free when the trainer hands a shared GPU back
        budget = memory.checked_budget(config, self._dist)
        # Loading and compiling take long, so they overlap with the explorer's start if there is memory for both.
        both_fit = budget and budget.starts_beside_explorer and devices.available_bytes(self.device) >= budget.available
        with contextlib.nullcontext() if both_fit else self._gpu_lock.take():
            self._dist.broadcast_object(config)
            self._learner = make_learner(config, self._dist, budget)
            self.call_all(_free_memory, self._engine_bytes)
        if self._dist.is_sharded:
            self.call_all(_check_base_weights, config)
        self.policy = self._learner.policy
        self._parameter_count = memory.count_parameters(self.policy.module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not error_type:  # After an error the other ranks may be inside a call. They end when this process does.
            self._dist.broadcast_object(None)
            self._dist.close()

    def step(self, groups: Sequence[Group], step: int) -> StepResult:
        if self._gpu_lock.is_colocated and not self._dist.is_sharded:
            self._engine_bytes = memory.engine_bytes(self._config, self.policy, self._parameter_count, groups)
        return self.call_on_gpu(Learner.step, _KeptOnRank0(groups), step)

    def evaluate(self, groups: Sequence[Group]) -> dict[str, float]:
        return self.call_on_gpu(Learner.evaluate, _KeptOnRank0(groups))

    def reconfigure(self, trainer: TrainerConfig) -> None:
        """Train later steps with these settings, on every rank."""
        self.call_all(Learner.reconfigure, trainer)

    def call_all(self, function: Callable[..., T], *args: object) -> T:
        """Call `function(learner, *args)` on every rank, and return rank 0's result. The function must be picklable."""
        self._dist.broadcast_object((function, args))
        return function(self._learner, *args)

    def call_on_gpu(self, function: Callable[..., T], *args: object) -> T:
        """Run `call_all` while holding the GPU's lock. Afterwards, free the memory that a colocated explorer needs."""
        result: T | NonFiniteError
        with self._gpu_lock.take():
            try:
                result = self.call_all(function, *args)
            except NonFiniteError as error:  # All ranks raise it together, and the run goes on.
                result = error.with_traceback(None)
            if self._gpu_lock.is_colocated:
                self.call_all(_free_memory, self._engine_bytes)
        if isinstance(result, NonFiniteError):
            raise result
        return result

    def weights(self) -> Tensors:
        """Return the unsharded weights in the compute precision. With one rank, these are the model's live tensors."""
        return {name: tensor.cpu() if self._dist.is_sharded else tensor for name, tensor in self.stream_weights()}

    def stream_weights(self) -> NamedTensors:
        """Yield the same weights one at a time, on the device. Read all of them, since every rank takes part."""
        self._dist.broadcast_object((_help_gather_weights, ()))
        return _gather_weights(self._learner)

    def save(self, folder: Path) -> None:
        """Write the final model, in the compute precision. Saving may modify the policy, so it must come last."""
        if self._dist.is_sharded:
            write_model(self._config, self.policy.dtype, self.weights(), folder)
        else:
            self.policy.save(folder)


def worker_loop(config: Config) -> None:
    """Run rank 0's commands on another rank. Signals are ignored, because rank 0 decides when to stop."""
    dist = DistContext.from_environment(config.trainer.device)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    learner = make_learner(cast(Config, _next_message(dist)), dist)  # Rank 0 sends its config once the GPUs are free.
    while command := _next_message(dist):
        function, args = cast(Command, command)
        with contextlib.suppress(NonFiniteError):  # Rank 0 has raised it too, and handles it.
            function(learner, *args)
    dist.close()


def make_learner(config: Config, dist: DistContext, budget: memory.Budget | None = None) -> Learner:
    """Load this rank's models. Of a language model that will be sharded, it reads only its rows."""
    device = dist.device
    sharded = dist.is_sharded and plugins.split("policy", config.model.policy)[0] == "language"
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Compiled kernels are built for the current device.
    if budget:
        budget = replace(budget, available=min(budget.available, devices.available_bytes(device)))
    policy = load_policy(config, device, sharded)
    algorithm = plugins.build("algorithm", config.trainer.algorithm)
    reference: Policy | None = None
    if isinstance(algorithm, OPD):
        reference = load_teacher(config, algorithm.teacher, cast("LanguagePolicy", policy), sharded)
    elif sharded and algorithm.needs_reference:  # The learner cannot copy a policy that is spread over the ranks.
        reference = load_policy(config, device, sharded)
    if sharded and reference:
        for parameter in reference.module.requires_grad_(False).parameters():
            sharded_loading.cast(parameter, reference.dtype)
    learner = Learner(policy, algorithm, config.trainer, config.seed, reference, dist, budget)
    if dist.device.type == "cpu":
        keep_freed_memory()
    return learner


def _check_base_weights(learner: Learner, config: Config) -> None:
    """Check that all ranks have the same base weights, since each has loaded its own machine's copy of the model."""
    fingerprints = learner.dist.all_gather_object(base_weights.fingerprints_for(config, "trainer"))
    if any(fingerprint != fingerprints[0] for fingerprint in fingerprints):
        raise ConfigError(f"The trainer's ranks have loaded different weights for one model: {fingerprints}.")


def _next_message(dist: DistContext) -> Config | Command | None:
    with contextlib.suppress(RuntimeError):
        return dist.broadcast_object(None)
    raise Rank0Lost(f"The trainer's rank {dist.rank} is stopping, because another rank has ended.")


def _gather_weights(learner: Learner) -> NamedTensors:
    """Yield the unsharded trainable weights, rounded to the compute precision."""
    for name, tensor in trainable_state_dict(learner.policy.module).items():
        yield name, full_tensor(tensor.detach().to(learner.policy.dtype if tensor.requires_grad else tensor.dtype))


def _help_gather_weights(learner: Learner) -> None:
    for _ in _gather_weights(learner):
        pass


def _free_memory(learner: Learner, required_bytes: float) -> None:
    """Empty torch's cache if less than `required_bytes` of the GPU is free, then wait for all ranks."""
    device = learner.dist.device
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < required_bytes:
        torch.cuda.empty_cache()
    learner.dist.all_gather_object("freed")
