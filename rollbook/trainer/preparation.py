"""Make freshly loaded models ready to train: their precision, their sharding or their memory plan, and fast paths."""

import copy
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rollbook.config.schema import TrainerConfig
from rollbook.policy.base import Policy
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.memory import Budget, Footprint, MemoryPlan, plan_memory, with_activations
from rollbook.trainer.optimizer import split_masters

if TYPE_CHECKING:
    from rollbook.policy.causal_lm import LanguagePolicy

log = logging.getLogger(__name__)

Parameters = dict[str, torch.nn.Parameter]


class Prepared(NamedTuple):
    masters: Parameters  # What the optimizer updates, in float32. They may be the model's own parameters.
    plan: MemoryPlan


def reference_copy(policy: Policy) -> Policy:
    """Return a copy of the policy that shares the memory of its frozen weights."""
    frozen = {id(p): torch.nn.Parameter(p.data, False) for p in policy.module.parameters() if not p.requires_grad}
    return copy.deepcopy(policy, frozen)


def prepare(
    policy: Any, reference: Any, settings: TrainerConfig, ranks: DistContext, budget: Budget | None
) -> Prepared:
    """With a `budget`, the policy is a language model on one GPU."""
    plan = MemoryPlan.as_configured(settings)
    if ranks.size > 1:
        _checkpoint(policy, plan)
        _shard([policy, *filter(None, [reference])], ranks)
        return Prepared(trained_parameters(policy), plan)
    masters = _set_precision(policy, reference)
    if budget:
        return Prepared(masters, _fit_to_gpu(policy, reference, settings, budget))
    _checkpoint(policy, plan)
    if hasattr(policy, "apply_cpu_kernels"):
        policy.apply_cpu_kernels()
    return Prepared(masters, plan)


def trained_parameters(policy: Policy) -> Parameters:
    return {name: parameter for name, parameter in policy.module.named_parameters() if parameter.requires_grad}


def _set_precision(policy: Any, reference: Any) -> Parameters:
    if (dtype := getattr(policy, "dtype", torch.float32)) == torch.float32:
        return trained_parameters(policy)
    if reference:
        reference.round_weights()
    masters = split_masters(trained_parameters(policy), dtype)
    policy.round_weights()
    return masters


def _fit_to_gpu(
    policy: "LanguagePolicy", reference: "LanguagePolicy | None", settings: TrainerConfig, budget: Budget
) -> MemoryPlan:
    from rollbook.policy.cuda.training import FastTraining  # The compiler is slow to import.

    if reference:
        reference.module.requires_grad_(False)
    needs = Footprint.of(policy.module, policy.dtype, budget.reference_size)
    plan = plan_memory(with_activations(needs, policy), budget, settings)
    log.info("%s", plan)
    fast_paths = [FastTraining(model) for model in (policy, reference) if model and model.shares_prefixes]
    _checkpoint(policy, plan)
    for fast_path in fast_paths:
        fast_path.enable()
    return plan


def _checkpoint(policy: Any, plan: MemoryPlan) -> None:
    if plan.checkpoint_above is not None and hasattr(policy, "enable_gradient_checkpointing"):
        policy.enable_gradient_checkpointing(plan.checkpoint_above)


def _shard(policies: Sequence[Policy], ranks: DistContext) -> None:
    """FSDP keeps the float32 masters itself, and rounds a layer's weights when it gathers them."""
    from rollbook.trainer import fsdp  # FSDP is slow to import.

    for parameter in trained_parameters(policies[0]).values():
        parameter.data = parameter.data.float()
    for policy in policies:
        fsdp.shard_policy(policy, ranks)
