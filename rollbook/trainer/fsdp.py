"""Sharding with FSDP2: each rank holds some rows of every tensor, and gathers a layer's weights when the layer runs.

All ranks must run the same FSDP units in the same order. So each text decoder layer is a unit, and everything else is
one root unit, which stays gathered for a whole call of `score`, however often a rank's records need the vision tower.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rollbook.experience import Experience
from rollbook.policy import sharded_loading
from rollbook.policy.base import Policy, PolicyOutput, is_language_model
from rollbook.trainer.dist_context import DistContext


def shard_policy(policy: Policy, dist: DistContext) -> None:
    """Shard the policy's weights, and make its `score` run inside the root unit."""
    layers = policy.layers() if is_language_model(policy) else []
    root = _Root(policy.module, layers)
    for unit in (*layers, root):
        sharded_loading.fill(unit)  # FSDP shards whole weights, so one unit at a time is whole for a moment.
        shard(unit, dist, policy.dtype)
    score = policy.score

    def sharded_score(records: Sequence[Experience], entropy: bool = False, hidden: bool = False) -> PolicyOutput:
        scores = root(functools.partial(score, records, entropy=entropy, hidden=hidden))
        if not torch.is_grad_enabled():  # Otherwise, the backward pass reshards.
            root.reshard()  # type: ignore[operator]
        return scores

    policy.score = sharded_score  # type: ignore[method-assign]


def shard(module: torch.nn.Module, dist: DistContext, dtype: torch.dtype = torch.float32) -> None:
    """Make `module` an FSDP unit. Gradients are summed over ranks, as the loss is normalized over the whole batch."""
    precision = MixedPrecisionPolicy(None if dtype == torch.float32 else dtype, torch.float32)
    unit = fully_shard(module, mesh=_mesh(dist.device.type, dist.world_size), mp_policy=precision)
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)


def shard_like(rows: torch.Tensor, target: torch.Tensor) -> DTensor:
    """Return a tensor that is sharded like `target`, and of which this rank holds `rows`."""
    assert isinstance(target, DTensor)
    rows = rows.to(target.device)
    return DTensor.from_local(rows, target.device_mesh, target.placements, shape=target.shape, stride=target.stride())


class _Root(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, layers: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        self.module = module
        in_layers = {submodule for layer in layers for submodule in layer.modules()}
        self._outside_layers = [submodule for submodule in module.modules() if submodule not in in_layers]

    def forward(self, score: Callable[[], PolicyOutput]) -> PolicyOutput:
        """Add a zero from every parameter to the scores, so that each rank joins in reducing every gradient."""
        scores = score()
        parameters = (parameter for module in self._outside_layers for parameter in module.parameters(recurse=False))
        zero = sum(parameter.flatten()[:0].sum().float() for parameter in parameters if parameter.requires_grad)
        return PolicyOutput._make(None if tensor is None else tensor + zero for tensor in scores)


@functools.cache
def _mesh(device_type: str, world_size: int) -> DeviceMesh:
    return init_device_mesh(device_type, (world_size,))
