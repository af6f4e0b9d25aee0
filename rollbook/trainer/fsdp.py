"""FSDP2: each rank holds a share of every tensor's rows, and gathers a layer's when that layer runs.

All ranks must run the same units in the same order. So a unit is one of the text decoder's layers, or everything else
together: that is gathered for a whole call of `score`, however often a rank's own records need the vision tower.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor

from rollbook.policy.base import PolicyOutput
from rollbook.trainer.dist_context import DistContext


def shard_policy(policy: Any, ranks: DistContext) -> None:
    layers = policy.layers() if hasattr(policy, "layers") else []
    root, dtype = _Root(policy.module, layers), getattr(policy, "dtype", torch.float32)
    for unit in (*layers, root):
        shard(unit, ranks, dtype)
    score = policy.score

    def sharded_score(*arguments: Any, **options: Any) -> PolicyOutput:
        scores: PolicyOutput = root(functools.partial(score, *arguments, **options))
        if not torch.is_grad_enabled():  # else the backward pass does it
            root.reshard()  # type: ignore[operator]
        return scores

    policy.score = sharded_score


def shard(module: torch.nn.Module, ranks: DistContext, dtype: torch.dtype = torch.float32) -> None:
    """The ranks' gradients are added, not averaged: each token's weight already comes from the whole batch."""
    precision = MixedPrecisionPolicy(None if dtype == torch.float32 else dtype, torch.float32)
    unit = fully_shard(module, mesh=_mesh(ranks.device.type, ranks.size), mp_policy=precision)
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)


def split_like(whole: torch.Tensor, sharded: Any) -> torch.Tensor:
    """This rank's rows, from a tensor that every rank has."""
    return distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None)


class _Root(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, layers: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        self.module = module
        inside = {each for layer in layers for each in layer.modules()}
        self._own = [each for each in module.modules() if each not in inside]

    def forward(self, score: Callable[[], PolicyOutput]) -> PolicyOutput:
        """A rank that has not used a parameter must still take part in summing its gradient. So each adds a zero."""
        scores = score()
        trained = (each for module in self._own for each in module.parameters(recurse=False) if each.requires_grad)
        zero = sum(each.flatten()[:0].sum().float() for each in trained)
        return PolicyOutput(*(each if each is None else each + zero for each in scores))  # type: ignore[arg-type]


@functools.cache
def _mesh(device_type: str, size: int) -> DeviceMesh:
    return init_device_mesh(device_type, (size,))
