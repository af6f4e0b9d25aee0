"""AdamW on float32 master weights, for a model that computes in a lower precision.

The model runs on the same rounded weights as the engine. Each micro-batch's gradient is added to the master's in
float32 as soon as it is computed, so that the sum over many micro-batches loses nothing to rounding.
"""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

from rollbook.policy.sharded_loading import rows_of_rank
from rollbook.trainer.dist_context import DistContext

_ALIGNMENT = 128  # in elements, so that each working weight is aligned as a separate allocation would be


def split_masters(parameters: Mapping[str, torch.nn.Parameter], dtype: torch.dtype) -> dict[str, torch.nn.Parameter]:
    """Round the parameters to `dtype` in place, and return float32 masters, which receive their gradients.

    The rounded weights lie in one allocation, so an explorer on the same GPU maps them with one CUDA IPC handle.
    """
    masters = {}
    for name, parameter in parameters.items():  # Each old weight is freed before the next is converted.
        masters[name] = master = torch.nn.Parameter(parameter.data.float())
        parameter.data = master.data
    sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters.values()]
    flat = next(iter(masters.values())).data.new_empty(sum(sizes), dtype=dtype)
    for (name, parameter), start in zip(parameters.items(), itertools.accumulate([0, *sizes]), strict=False):
        parameter.data = flat[start : start + parameter.numel()].view(parameter.shape).copy_(parameter.data)
        parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, masters[name]))
    return masters


@torch.no_grad()
def dither(masters: Mapping[str, torch.Tensor], dist: DistContext) -> None:
    """Move each master weight that is a bfloat16 number to a random point among those that round to that number.

    Otherwise every weight of a bfloat16 model would start as far as possible from rounding to another value, and no
    update would reach the model until it added up to 0.2% to 0.4% of the weight. Most of an RL run's updates never do.
    From a random start, rounding to the nearest keeps any update on average, wherever it is done: here, in FSDP, in an
    engine or in a saved model. The weights take their offsets in turn from one shuffled table, so that a step is redone
    alike on any device and with any number of ranks.
    """
    # A bfloat16 is the upper half of a float32, so adding these to the bits leaves the rounded value as it is.
    table = (torch.randperm(2**16 - 1, generator=torch.Generator().manual_seed(0)) - (2**15 - 1)).short()
    for master in masters.values():
        weights, first = master, 0
        if hasattr(master, "to_local"):
            weights = master.to_local()
            first = rows_of_rank(len(master), dist.rank, dist.world_size).start * master.shape[1:].numel()
        offsets = table.roll(-first).to(weights.device).repeat(weights.numel() // len(table) + 1)[: weights.numel()]
        is_exempt = (weights == 0) | weights.isinf() | (weights != weights.bfloat16())
        weights.view(torch.int32).add_(offsets.view(weights.shape).masked_fill_(is_exempt, 0))
        table = table.roll(-master.numel())


def _move_gradient(master: torch.Tensor, parameter: torch.Tensor) -> None:
    if parameter.grad is not None:
        master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        parameter.grad = None


class AdamW(torch.optim.AdamW):
    """Fused AdamW. With `offload`, the moments stay on the host, and are copied to the GPU one parameter at a time."""

    def __init__(self, param_groups: list[dict[str, Any]], weight_decay: float, offload: bool) -> None:
        super().__init__(param_groups, weight_decay=weight_decay, fused=True)
        self._offload = offload
        parameters = [parameter for group in param_groups for parameter in group["params"]]
        self._host_moments = _host_moments(parameters) if offload else {}

    def restore(self, parameter: torch.Tensor, key: str, saved: torch.Tensor) -> None:
        """Copy one entry of a parameter's state from a checkpoint: `step`, `exp_avg` or `exp_avg_sq`."""
        if self._offload and key != "step":
            self.state[parameter][key] = self._host_moments[parameter][key].copy_(saved)
        else:
            self.state[parameter][key] = saved.to(parameter.device, copy=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if not self._offload:
            super().step()
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_offloaded(parameter, parameter.grad, group)
        if (first := self.param_groups[0]["params"][0]).is_cuda:  # A checkpoint may read the moments next.
            torch.cuda.synchronize(first.device)

    def _step_offloaded(self, parameter: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), device=parameter.device)
            state.update(self._host_moments[parameter])
        on_host = state["exp_avg"], state["exp_avg_sq"]
        exp_avg, exp_avg_sq = (moment.to(parameter.device, non_blocking=True, copy=True) for moment in on_host)
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused", "amsgrad", "maximize")}
        options["beta1"], options["beta2"] = group["betas"]
        adamw([parameter], [grad], [exp_avg], [exp_avg_sq], [], [state["step"]], **options)
        for moment, updated in zip(on_host, (exp_avg, exp_avg_sq), strict=True):
            moment.copy_(updated, non_blocking=True)


def _host_moments(parameters: Sequence[torch.Tensor]) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
    """Return zeroed moments in one pinned allocation, since torch would round each pinned tensor up to a power of 2."""
    sizes = [2 * parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes))
    if parameters[0].is_cuda:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(int(runtime.cudaHostRegister(flat.data_ptr(), flat.nbytes, 0)))
        weakref.finalize(flat, runtime.cudaHostUnregister, flat.data_ptr()).atexit = False
    return {
        parameter: dict(zip(("exp_avg", "exp_avg_sq"), moments.view(2, *parameter.shape), strict=True))
        for parameter, moments in zip(parameters, flat.split(sizes), strict=True)
    }
