"""Prepare freshly loaded models for training: set their precision, shard them or plan their memory, add fast paths."""

import copy
import logging
from typing import TYPE_CHECKING

import torch

from rollbook.config.schema import TrainerConfig
from rollbook.errors import ConfigError
from rollbook.policy.base import Policy, is_language_model
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.memory import Budget, Footprint, MemoryPlan, plan_memory, with_activations
from rollbook.trainer.optimizer import dither, split_masters

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy

log = logging.getLogger(__name__)

Parameters = dict[str, torch.nn.Parameter]


def prepare(
    policy: Policy, reference: Policy | None, config: TrainerConfig, dist: DistContext, budget: Budget | None
) -> tuple[Parameters, MemoryPlan]:
    """Return the float32 master weights for the optimizer, which may be the model's own, and the memory plan.

    A `budget` is passed only for a language model on one GPU.
    """
    memory_plan = MemoryPlan.as_configured(config)
    models = [policy, reference] if reference else [policy]
    if dist.is_sharded:  # FSDP keeps the float32 masters itself, and rounds a layer's weights when it gathers them.
        from rollbook.trainer import fsdp  # FSDP is slow to import.

        _apply_checkpointing(policy, memory_plan)
        for parameter in trained_parameters(policy).values():
            parameter.data = parameter.data.float()
        for model in models:
            fsdp.shard_policy(model, dist)
        if policy.dtype != torch.float32:
            dither(trained_parameters(policy), dist)
        return trained_parameters(policy), memory_plan
    masters = trained_parameters(policy)
    if not is_language_model(policy):
        return masters, memory_plan
    assert reference is None or is_language_model(reference)
    if policy.dtype != torch.float32:
        if reference:
            reference.cast_weights()
        masters = split_masters(masters, policy.dtype)
        dither(masters, dist)
        policy.cast_weights()
    if budget:
        return masters, _fit_to_gpu(policy, reference, config, budget)
    _apply_checkpointing(policy, memory_plan)
    policy.apply_cpu_kernels()
    return masters, memory_plan


def trained_parameters(policy: Policy) -> Parameters:
    return {name: parameter for name, parameter in policy.module.named_parameters() if parameter.requires_grad}


def reference_copy(policy: Policy) -> Policy:
    """Return a deep copy of the policy that shares the memory of its frozen weights."""
    frozen = [parameter for parameter in policy.module.parameters() if not parameter.requires_grad]
    return copy.deepcopy(policy, {id(parameter): torch.nn.Parameter(parameter.data, False) for parameter in frozen})


def make_value_head(policy: Policy, dist: DistContext) -> torch.nn.Module:
    """Return a zero-initialized value head for the policy's last hidden state. It is never synced to the explorers."""
    if not is_language_model(policy):
        raise ConfigError("This algorithm puts a value head on a language model. For a game, use grpo's step_weight.")
    linear = torch.nn.Linear(policy.hidden_size, 1, device=next(policy.module.parameters()).device)
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    value_head = torch.nn.Sequential(torch.nn.LayerNorm(policy.hidden_size, elementwise_affine=False), linear)
    if dist.is_sharded:
        from rollbook.trainer import fsdp  # FSDP is slow to import.

        fsdp.shard(value_head, dist)
    return value_head


def _fit_to_gpu(
    policy: "LanguagePolicy", reference: "LanguagePolicy | None", config: TrainerConfig, budget: Budget
) -> MemoryPlan:
    """Plan the memory from the model's measured activations, and enable the compiled fast paths."""
    from rollbook.policy.cuda.training import FastTraining  # The compiler is slow to import.

    if reference:
        reference.module.requires_grad_(False)
    footprint = Footprint.of(policy.module, policy.dtype, budget.reference_size)
    memory_plan = plan_memory(with_activations(footprint, policy), budget, config)
    log.info("%s", memory_plan)
    # The router loss reads the routers' outputs through hooks, which a compiled layer would not call.
    models = [] if config.router_loss_coef else [policy, reference]
    fast_paths = [FastTraining(model) for model in models if model and model.shares_prefixes]
    _apply_checkpointing(policy, memory_plan)
    for fast_path in fast_paths:
        fast_path.enable()
    return memory_plan


def _apply_checkpointing(policy: Policy, memory_plan: MemoryPlan) -> None:
    if memory_plan.checkpoint_above is not None and is_language_model(policy):
        policy.enable_gradient_checkpointing(memory_plan.checkpoint_above)
