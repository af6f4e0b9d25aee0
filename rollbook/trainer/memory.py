"""Fit the trainer into one GPU, which it may share with the explorer, or reject the job before loading any weights.

The plan sets the micro-batch size, gradient checkpointing and optimizer offload, wherever the config leaves them null.
None of the three changes the result beyond rounding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rollbook import plugins
from rollbook.config import Config
from rollbook.config.schema import TrainerConfig
from rollbook.errors import ConfigError
from rollbook.experience import Group
from rollbook.policy import devices
from rollbook.policy.base import Policy, is_language_model
from rollbook.policy.devices import gigabytes
from rollbook.policy.loader import compute_dtype
from rollbook.sync import colocation, methods
from rollbook.trainer.algorithms.opd import OPD
from rollbook.trainer.dist_context import DistContext
from rollbook.utils import host_memory

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy

DEFAULT_MICRO_BATCH = 2048  # in tokens, where memory is not planned; a smaller one does not keep a GPU busy
LARGEST_MICRO_BATCH = 16_384  # A larger one is no faster.
SMALLEST_MICRO_BATCH = 256
TRANSIENT_BYTES = 2_000_000_000  # a chunk of logits with its gradient, and the allocator's waste
PROCESS_BYTES = 1_000_000_000  # a process's CUDA context, library workspaces and CUDA graphs
ENGINE_WORKING_BYTES = 4_000_000_000  # the torch engine's logits and prefill, apart from its KV cache


@dataclass(frozen=True)
class Footprint:
    """The sizes that decide how much memory training a model takes."""

    trained: int  # the number of trainable parameters
    frozen: int  # the number of frozen parameters, including a reference model's or a teacher's
    largest: int  # the size of the largest trainable tensor, whose gradient and offloaded moments are temporary
    element_size: int  # bytes per working weight
    activations: float = 0.0  # bytes per token
    checkpointed_activations: float = 0.0  # bytes per token, with gradient checkpointing
    # These two are bytes per micro-batch of any size. LoRA on experts, for example, keeps a merged copy of them.
    fixed_activations: float = 0.0
    checkpointed_fixed_activations: float = 0.0

    @classmethod
    def of(cls, model: torch.nn.Module, dtype: torch.dtype, reference_size: int) -> Self:
        trained = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
        frozen = count_parameters(model) - sum(trained)
        return cls(sum(trained), frozen + reference_size, max(trained, default=0), dtype.itemsize)

    @property
    def weight_bytes(self) -> int:
        """The memory of the working weights, their float32 masters if those are separate, and float32 gradients."""
        master_size = 0 if self.element_size == 4 else 4
        return self.trained * (self.element_size + master_size + 4) + self.frozen * self.element_size

    @property
    def moment_bytes(self) -> int:
        return 8 * self.trained

    @property
    def is_full_finetune(self) -> bool:
        return self.trained > self.frozen / 10


@dataclass(frozen=True)
class Budget:
    """The memory that the trainer has, in bytes, and the sequences that it must be able to train, in tokens."""

    total: int  # the GPU's memory
    available: int  # the part that is left for the trainer's tensors
    longest_response: int
    longest_sequence: int = 0  # including the prompt, if the config limits its length
    host: float = math.inf  # the host's memory, or the limit of the container or the Slurm job
    between_steps: float = math.inf  # what a colocated vLLM engine, which takes a fixed share, leaves when it is awake
    starts_beside_explorer: bool = False  # whether the trainer is small enough to load while the explorer works
    reference_size: int = 0  # the number of parameters that a reference model or a teacher adds


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    checkpoint_above: int | None  # A micro-batch with more tokens uses gradient checkpointing. None disables it.
    offload_optimizer: bool

    @classmethod
    def as_configured(cls, config: TrainerConfig) -> Self:
        """Return the config's own settings, for a CPU, a game network or a sharded model, which are not planned."""
        checkpoint_above = 0 if config.gradient_checkpointing else None
        return cls(config.micro_batch_tokens or DEFAULT_MICRO_BATCH, checkpoint_above, bool(config.offload_optimizer))

    def __str__(self) -> str:
        checkpointing = {None: "never", 0: "always"}.get(self.checkpoint_above, f"above {self.checkpoint_above} tokens")
        return (
            f"Micro-batches have {self.micro_batch_tokens} tokens, gradient checkpointing is used {checkpointing}, "
            f"and the optimizer's state is in the {'host' if self.offload_optimizer else 'GPU'}'s memory."
        )


def checked_budget(config: Config, dist: DistContext) -> Budget | None:
    """Return the budget of a language model on one GPU, or None for any other job. Raise if the job cannot fit."""
    if dist.device.type != "cuda" or dist.is_sharded or plugins.split("policy", config.model.policy)[0] != "language":
        return None
    return budget_within(config, compute_dtype(config.model, dist.device), devices.total_bytes(dist.device))


def reference_parameters(config: Config, model: torch.nn.Module) -> int:
    """Return the number of parameters that a teacher or a reference model adds. A reference shares frozen weights."""
    from rollbook.policy.pretrained import load_skeleton  # A game's trainer does not import transformers.

    algorithm = plugins.build("algorithm", config.trainer.algorithm)
    if isinstance(algorithm, OPD):
        teacher = config.model.model_copy(update={"path": algorithm.teacher, "lora": None})
        return count_parameters(load_skeleton(teacher))
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return trained if algorithm.needs_reference else 0


def budget_within(config: Config, dtype: torch.dtype, total: int) -> Budget:
    """Divide a GPU of `total` bytes. Its free memory is no guide, since the explorer may still be starting."""
    from rollbook.policy.pretrained import load_skeleton

    model = load_skeleton(config.model)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    reference_size = reference_parameters(config, model)
    reserved = PROCESS_BYTES
    if config.purpose == "rollouts" and colocation.share_a_gpu(config):
        reserved += config.launcher.explorers * PROCESS_BYTES
        if methods.runs_torch_engine(config):
            engine_cache = 0 if colocation.is_colocated(config) else int(devices.CONCURRENT_ENGINE_SHARE * total)
            reserved += config.launcher.explorers * (count_parameters(model) * dtype.itemsize + engine_cache)
    vllm_bytes = int(total * colocation.vllm_share_beside_trainer(config))
    if not colocation.is_colocated(config):
        reserved += vllm_bytes
    staging = trained * dtype.itemsize if methods.needs_staging_copy(config) else 0
    longest_response = min(config.model.max_response_tokens, config.model.max_model_len or 2**31)
    footprint = Footprint.of(model, dtype, reference_size)
    # The engine's cache leaves a quarter of the free memory. The trainer has no gradients yet while it starts.
    starting_bytes = footprint.weight_bytes - 4 * trained + 2 * TRANSIENT_BYTES
    budget = Budget(
        total=total,
        available=total - reserved - staging,
        longest_response=longest_response,
        longest_sequence=config.model.max_model_len or longest_response + (config.model.max_prompt_tokens or 0),
        host=host_memory.total_bytes(),
        between_steps=total - reserved - staging - vllm_bytes if colocation.is_colocated(config) else math.inf,
        # A starting vLLM engine would count the trainer's allocations as its own.
        starts_beside_explorer=methods.runs_torch_engine(config) and starting_bytes < (total - reserved) / 5,
        reference_size=reference_size,
    )
    plan_memory(footprint, budget, config.trainer)  # This raises if even the weights do not fit.
    return budget


def plan_memory(footprint: Footprint, budget: Budget, config: TrainerConfig) -> MemoryPlan:
    """Return the fastest plan that fits. It first shrinks micro-batches, then checkpoints, then offloads AdamW."""
    may_checkpoint = config.gradient_checkpointing is not False
    min_token_bytes = footprint.checkpointed_activations if may_checkpoint else footprint.activations
    spare: float = budget.available - footprint.weight_bytes - TRANSIENT_BYTES - 4 * footprint.largest
    min_fixed_bytes = footprint.checkpointed_fixed_activations if may_checkpoint else footprint.fixed_activations
    spare -= min_fixed_bytes
    resident_spare = budget.between_steps - (footprint.weight_bytes - 4 * footprint.trained)  # Gradients are freed.
    offload = config.offload_optimizer
    if offload is None:
        comfortable_tokens = max(DEFAULT_MICRO_BATCH, 2 * budget.longest_response, budget.longest_sequence)
        is_tight = spare - footprint.moment_bytes < comfortable_tokens * min_token_bytes
        is_tight = is_tight or footprint.moment_bytes > resident_spare
        offload = is_tight and footprint.is_full_finetune  # The moments of LoRA adapters are too small to matter.
    if offload and footprint.moment_bytes > budget.host:
        raise ConfigError(
            f"The optimizer's state takes {gigabytes(footprint.moment_bytes)}, and must go in the host's memory, which "
            f"has {gigabytes(budget.host)}. Train adapters with `model.lora: {{}}`, or use a larger machine."
        )
    spare -= 8 * footprint.largest if offload else footprint.moment_bytes
    if (response_bytes := budget.longest_response * min_token_bytes) > spare:
        raise _does_not_fit(footprint, budget, config, budget.available - spare + response_bytes, offload)
    if (excess := (0 if offload else footprint.moment_bytes) - resident_spare) > 0:
        raise ConfigError(
            f"Between steps, the trainer keeps {gigabytes(excess)} more on the GPU than vLLM leaves it. Lower "
            "explorer.engine.gpu_memory_utilization, or train adapters with `model.lora: {}`."
        )

    plain_spare = max(0, spare + min_fixed_bytes - footprint.fixed_activations)
    plain_tokens = int(plain_spare / max(1, footprint.activations))
    max_tokens = plain_tokens
    if config.gradient_checkpointing or (may_checkpoint and plain_tokens < DEFAULT_MICRO_BATCH):
        max_tokens = int(spare / max(1, footprint.checkpointed_activations))
    max_tokens = max(SMALLEST_MICRO_BATCH, min(max_tokens, LARGEST_MICRO_BATCH))
    # A power of two keeps the split of a batch, and so its rounding, the same when the free memory differs a little.
    micro_batch_tokens = config.micro_batch_tokens or 2 ** (max_tokens.bit_length() - 1)
    checkpoint_above = 0 if config.gradient_checkpointing else plain_tokens
    return MemoryPlan(micro_batch_tokens, checkpoint_above if may_checkpoint else None, offload)


def with_activations(footprint: Footprint, policy: "LanguagePolicy") -> Footprint:
    """Measure the activations that autograd would save, without keeping them. Compiled layers save less.

    Two lengths are measured, to tell the part that grows with the tokens from the part that does not.
    """
    length = max(1, min(256, policy.max_model_len) // 2)
    short_bytes, long_bytes = _saved_bytes(policy, length), _saved_bytes(policy, 2 * length)
    decoder_bytes, fixed_bytes = (long_bytes - short_bytes) / length, max(0, 2 * short_bytes - long_bytes)
    layer_count = max(1, len(policy.layers()))
    logit_bytes = policy.vocab_size * footprint.element_size
    # The backward pass of a checkpointed layer holds its activations and their gradients, beside every layer's input.
    checkpointed = 2 * decoder_bytes / layer_count + layer_count * policy.hidden_size * footprint.element_size
    return replace(
        footprint,
        activations=decoder_bytes + logit_bytes,
        checkpointed_activations=checkpointed,
        fixed_activations=fixed_bytes,
        checkpointed_fixed_activations=min(fixed_bytes, 2 * fixed_bytes / layer_count),
    )


def _saved_bytes(policy: "LanguagePolicy", length: int) -> int:
    """Return the size of what the decoder saves for the backward pass of one sequence, apart from its weights."""
    from rollbook.policy import prefix_tree  # A game's trainer does not import transformers.

    tokens = policy.random_tokens(length, 0)
    weights = {StorageWeakRef(parameter.untyped_storage()) for parameter in policy.module.parameters()}
    saved_bytes: dict[StorageWeakRef, int] = {}

    def count(tensor: torch.Tensor) -> None:
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in weights:
            saved_bytes[storage] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: None):  # type: ignore[arg-type,return-value]
        if policy.shares_prefixes:
            policy.hidden_states(prefix_tree.merge([tokens]), [[]])
        else:
            policy.module.base_model(**policy.forward_kwargs(tokens, ()), use_cache=False)
    return sum(saved_bytes.values())


def _does_not_fit(
    footprint: Footprint, budget: Budget, config: TrainerConfig, needed: float, offload: bool
) -> Exception:
    weights, moments = footprint.weight_bytes, 0 if offload else footprint.moment_bytes
    fixes = {
        "remove trainer.offload_optimizer": config.offload_optimizer is False,
        "remove trainer.gradient_checkpointing": config.gradient_checkpointing is False,
        "train adapters with `model.lora: {}`": footprint.is_full_finetune,
        "lower model.max_response_tokens": weights + moments + TRANSIENT_BYTES < budget.available,
        "shard the trainer over more GPUs with launcher.ranks": True,
    }
    return ConfigError(
        f"This job does not fit the GPU. The trainer needs {gigabytes(needed)}: {gigabytes(weights)} for "
        f"weights and gradients, {gigabytes(moments)} for the optimizer, and the rest to train one response of "
        f"{budget.longest_response} tokens. Of the GPU's {gigabytes(budget.total)}, the explorer and other processes "
        f"leave it {gigabytes(max(0, budget.available))}. To make it fit, "
        f"{', '.join(fix for fix, applies in fixes.items() if applies)}, or take a smaller model."
    )


def engine_bytes(config: Config, policy: Policy, parameter_count: int, groups: Sequence[Group]) -> float:
    """Return ample memory for colocated explorers to generate another batch like this one, even after a restart.

    While that much is free, the trainer keeps the cached memory of its activations, which is slow to allocate again.
    """
    if not methods.runs_torch_engine(config) or not is_language_model(policy):
        return math.inf
    text_config, element_size = policy.module.config.get_text_config(), policy.dtype.itemsize
    lengths = [len(record.tokens) for group in groups for record in group.experiences]
    cache = sum(lengths) * devices.kv_bytes_per_token(text_config, element_size)
    # The engine keeps two recurrent states for each sequence, and the factor below covers its pools' growth.
    cache += 2 * len(lengths) * devices.state_bytes_per_sequence(text_config, element_size)
    return 3 * cache + config.launcher.explorers * (parameter_count * element_size + ENGINE_WORKING_BYTES)


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
