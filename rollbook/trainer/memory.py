"""How much of its GPU the trainer may use, given what the explorer needs of the same one.

Fit the trainer into one GPU: choose the micro-batch size, gradient checkpointing and optimizer offload, or refuse.

None of the three changes the result beyond rounding. Each is chosen here only if the config leaves it null.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rollbook import plugins
from rollbook.config import Config
from rollbook.config.schema import TrainerConfig
from rollbook.errors import ConfigError
from rollbook.experience import Group
from rollbook.policy import devices
from rollbook.policy.devices import gigabytes
from rollbook.policy.loader import dtype_for
from rollbook.sync import colocation, methods
from rollbook.trainer.algorithms.opd import OPD

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy

DEFAULT_MICRO_BATCH = 2048  # Tokens, wherever memory is not planned. Below it, a GPU is no longer kept busy.
LARGEST_MICRO_BATCH = 16_384  # A larger one is no faster.
SMALLEST_MICRO_BATCH = 256
TRANSIENT_BYTES = 2_000_000_000  # A chunk of logits with its gradient, and what the allocator wastes.


@dataclass(frozen=True)
class Footprint:
    """What training a model takes. Weights are in parameters, and activations in bytes for each token."""

    trained: int
    frozen: int  # With those of a reference model or a teacher.
    largest: int  # Of the parameters that train. Its gradient and its offloaded moments come and go.
    element_size: int  # Of the working weights.
    activations: float = 0.0
    checkpointed_activations: float = 0.0

    @classmethod
    def of(cls, model: torch.nn.Module, dtype: torch.dtype, reference_size: int) -> "Footprint":
        trained = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
        frozen = sum(parameter.numel() for parameter in model.parameters()) - sum(trained)
        return cls(sum(trained), frozen + reference_size, max(trained, default=0), dtype.itemsize)

    @property
    def weight_bytes(self) -> int:
        """Working weights, float32 masters unless those are the same, and float32 gradients."""
        masters = 0 if self.element_size == 4 else 4
        return self.trained * (self.element_size + masters + 4) + self.frozen * self.element_size

    @property
    def moment_bytes(self) -> int:
        return 8 * self.trained


@dataclass(frozen=True)
class Budget:
    total: int  # The GPU's memory.
    available: int  # What is left for the trainer's tensors.
    longest_response: int  # A sequence of this many tokens must be trainable.
    longest_sequence: int = 0  # With its prompt, if the config bounds that.
    host: float = math.inf  # The host's memory.
    starts_beside_explorer: bool = False  # Whether the trainer is small enough to load while the explorer works.
    reference_size: int = 0  # Parameters that a reference model or a teacher adds.


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    checkpoint_above: int | None  # A micro-batch of more tokens uses gradient checkpointing. None: never.
    offload_optimizer: bool

    @classmethod
    def as_configured(cls, settings: TrainerConfig) -> "MemoryPlan":
        """This serves a CPU, a game's network, and a sharded model."""
        above = 0 if settings.gradient_checkpointing else None
        return cls(settings.micro_batch_tokens or DEFAULT_MICRO_BATCH, above, bool(settings.offload_optimizer))

    def __str__(self) -> str:
        above = self.checkpoint_above
        checkpointing = "never" if above is None else f"above {above} tokens" if above else "always"
        where = "the host's" if self.offload_optimizer else "the GPU's"
        return (
            f"Micro-batches have {self.micro_batch_tokens} tokens, gradient checkpointing is used {checkpointing}, "
            f"and the optimizer's state is in {where} memory."
        )


def plan_memory(needs: Footprint, budget: Budget, settings: TrainerConfig) -> MemoryPlan:
    """Give up speed in this order: large micro-batches, stored activations, and the optimizer's place on the GPU."""
    may_checkpoint = settings.gradient_checkpointing is not False
    least_per_token = needs.checkpointed_activations if may_checkpoint else needs.activations
    spare = budget.available - needs.weight_bytes - TRANSIENT_BYTES - 4 * needs.largest
    offload = settings.offload_optimizer
    if offload is None:
        comfortable_tokens = max(DEFAULT_MICRO_BATCH, 2 * budget.longest_response, budget.longest_sequence)
        is_tight = spare - needs.moment_bytes < comfortable_tokens * least_per_token
        offload = is_tight and needs.trained > needs.frozen / 10  # The moments of adapters are too small to matter.
    if offload and needs.moment_bytes > budget.host:
        raise ConfigError(
            f"The optimizer's state takes {gigabytes(needs.moment_bytes)}, and must go in the host's memory, which "
            f"has {gigabytes(budget.host)}. Train adapters with `model.lora: {{}}`, or use a larger machine."
        )
    spare -= 8 * needs.largest if offload else needs.moment_bytes
    if (least := budget.longest_response * least_per_token) > spare:
        raise ConfigError(_refusal(needs, budget, settings, budget.available - spare + least, offload))

    unchecked, checked = (int(spare / max(1, size)) for size in (needs.activations, needs.checkpointed_activations))
    always_checkpoints = settings.gradient_checkpointing or (may_checkpoint and unchecked < DEFAULT_MICRO_BATCH)
    fitting = max(SMALLEST_MICRO_BATCH, min(checked if always_checkpoints else unchecked, LARGEST_MICRO_BATCH))
    # A power of two keeps the split of a batch, and so its rounding, the same when the free memory differs a little.
    tokens = settings.micro_batch_tokens or 2 ** (fitting.bit_length() - 1)
    above = None if not may_checkpoint else 0 if settings.gradient_checkpointing else unchecked
    return MemoryPlan(tokens, above, offload)


def with_activations(needs: Footprint, policy: "LanguagePolicy") -> Footprint:
    """Count what autograd would keep in the plain layers, without keeping it. Compiled layers keep less."""
    from rollbook.policy import prefix_tree  # A game's trainer does not import transformers.

    tokens = policy.random_tokens(min(256, policy.max_model_len), 0)
    weights = {StorageWeakRef(parameter.untyped_storage()) for parameter in policy.module.parameters()}
    saved: dict[StorageWeakRef, int] = {}

    def count(tensor: torch.Tensor) -> None:
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in weights:
            saved[storage] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: None):  # type: ignore[arg-type,return-value]
        if policy.shares_prefixes:
            policy.hidden_states(prefix_tree.merge([tokens]), [[]])
        else:
            policy.module.base_model(**policy.arguments(tokens, ()), use_cache=False)
    in_layers, layers = sum(saved.values()) / len(tokens), max(1, len(policy.layers()))
    logits = policy.size * needs.element_size
    # The backward pass of a checkpointed layer holds its activations and their gradients, beside every layer's input.
    checkpointed = 2 * in_layers / layers + layers * policy.hidden_size * needs.element_size
    checkpointed += 0 if policy.shares_prefixes else 2 * logits
    return replace(needs, activations=in_layers + logits, checkpointed_activations=checkpointed)


def _refusal(needs: Footprint, budget: Budget, settings: TrainerConfig, needed: float, offload: bool) -> str:
    moments = 0 if offload else needs.moment_bytes
    fixes = {
        "remove trainer.offload_optimizer": settings.offload_optimizer is False,
        "remove trainer.gradient_checkpointing": settings.gradient_checkpointing is False,
        "train adapters with `model.lora: {}`": needs.trained > needs.frozen / 10,
        "lower model.max_response_tokens": needs.weight_bytes + moments + TRANSIENT_BYTES < budget.available,
        "shard the trainer over more GPUs with launcher.ranks": True,
    }
    return (
        f"This job does not fit the GPU. The trainer needs {gigabytes(needed)}: {gigabytes(needs.weight_bytes)} for "
        f"weights and gradients, {gigabytes(moments)} for the optimizer, and the rest to train one response of "
        f"{budget.longest_response} tokens. Of the GPU's {gigabytes(budget.total)}, the explorer and other processes "
        f"leave it {gigabytes(max(0, budget.available))}. To make it fit, "
        f"{', '.join(fix for fix, applies in fixes.items() if applies)}, or take a smaller model."
    )


PROCESS_BYTES = 1_000_000_000  # A process's CUDA context, library workspaces and graphs.
ENGINE_WORKING_BYTES = 4_000_000_000  # For the torch engine's logits and prefill, beside its KV cache.


def checked_budget(config: Config, device: torch.device, ranks: int) -> Budget | None:
    """Return the budget of a language model on one GPU, or refuse the job. No weights are loaded for this."""
    if device.type != "cuda" or ranks > 1 or plugins.split("policy", config.model.policy)[0] != "language":
        return None
    return budget_within(config, dtype_for(config.model, device), devices.total_bytes(device))


def budget_within(config: Config, dtype: torch.dtype, total: int) -> Budget:
    """This goes by the GPU's size and not by what is free, since the explorer may be anywhere in its own start."""
    from rollbook.policy.pretrained import load_skeleton

    model, algorithm = load_skeleton(config.model), plugins.build("algorithm", config.trainer.algorithm)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    reference_size = trained if algorithm.needs_reference else 0  # It shares the frozen weights.
    if isinstance(algorithm, OPD):
        reference_size = _size(load_skeleton(config.model.model_copy(update={"path": algorithm.teacher, "lora": None})))
    others = PROCESS_BYTES
    if config.purpose == "rollouts" and colocation.share_a_gpu(config):
        explorer = PROCESS_BYTES + (_size(model) * dtype.itemsize if methods.runs_torch_engine(config) else 0)
        working = 0 if colocation.is_colocated(config) else int(devices.CONCURRENT_ENGINE_SHARE * total)
        others += config.launcher.explorers * (explorer + working)
    staging = trained * dtype.itemsize if methods.needs_staging_copy(config) else 0
    longest = min(config.model.max_response_tokens, config.model.max_model_len or 2**31)
    needs = Footprint.of(model, dtype, reference_size)
    # The engine's cache leaves a quarter of the free memory. The trainer has no gradients yet while it starts.
    starting_bytes = needs.weight_bytes - 4 * trained + 2 * TRANSIENT_BYTES
    budget = Budget(
        total=total,
        available=total - others - staging,
        longest_response=longest,
        longest_sequence=config.model.max_model_len or longest + (config.model.max_prompt_tokens or 0),
        host=psutil.virtual_memory().total,
        starts_beside_explorer=starting_bytes < (total - others) / 5,
        reference_size=reference_size,
    )
    plan_memory(needs, budget, config.trainer)
    return budget


def engine_bytes(config: Config, policy: Any, groups: Sequence[Group]) -> float:
    """Return ample memory for the explorers to generate another batch like this one, even if they must restart first.

    While that much is free, the trainer keeps its activations' memory, which is slow to allocate again.
    """
    if not methods.runs_torch_engine(config) or not hasattr(policy, "vocabulary"):
        return float("inf")
    tokens = sum(len(record.tokens) for group in groups for record in group.experiences)
    cache = tokens * devices.kv_bytes_per_token(policy.module.config.get_text_config(), policy.dtype.itemsize)
    weights = _size(policy.module) * policy.dtype.itemsize
    return float(3 * cache + config.launcher.explorers * (weights + ENGINE_WORKING_BYTES))


def _size(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
