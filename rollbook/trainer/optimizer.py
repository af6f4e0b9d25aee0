"""AdamW on float32 master weights, for a model that computes in a lower precision.

The model runs on the same rounded weights as the engine. Each micro-batch's gradient is added to the master's in
float32 as soon as it exists, so that a sum of many micro-batches loses nothing to rounding.
"""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

_ALIGNMENT = 128  # Elements. Each working weight starts where a separate allocation might.


def split_masters(parameters: Mapping[str, torch.nn.Parameter], dtype: torch.dtype) -> dict[str, torch.nn.Parameter]:
    """Round the parameters to `dtype` in place, and return float32 masters, which receive their gradients.

    The rounded weights lie in one allocation, so an explorer on the same GPU maps them with one CUDA IPC handle.
    """
    masters = {}
    for name, parameter in parameters.items():  # One at a time, so that the old weights are freed on the way.
        masters[name] = master = torch.nn.Parameter(parameter.data.float())
        parameter.data = master.data
    sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters.values()]
    flat = next(iter(masters.values())).data.new_empty(sum(sizes), dtype=dtype)
    for (name, parameter), start in zip(parameters.items(), itertools.accumulate([0, *sizes]), strict=False):
        parameter.data = flat[start : start + parameter.numel()].view(parameter.shape).copy_(parameter.data)
        parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, masters[name]))
    return masters


def _move_gradient(master: torch.Tensor, parameter: torch.Tensor) -> None:
    if parameter.grad is not None:
        master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        parameter.grad = None


class AdamW(torch.optim.AdamW):
    """With `offload`, the two moments live in the host's memory, and visit the GPU one parameter at a time."""

    def __init__(self, groups: Sequence[dict[str, Any]], weight_decay: float, offload: bool = False) -> None:
        super().__init__(groups, weight_decay=weight_decay, fused=True)
        self._offload = offload
        self._host_moments = _host_moments([p for group in groups for p in group["params"]]) if offload else {}

    def restore(self, parameter: torch.Tensor, kind: str, saved: torch.Tensor) -> None:
        """Set one part of a parameter's state from a checkpoint: `step`, `exp_avg` or `exp_avg_sq`. It is copied."""
        if self._offload and kind != "step":
            self.state[parameter][kind] = self._host_moments[parameter][kind].copy_(saved)
        else:
            self.state[parameter][kind] = saved.to(parameter.device, copy=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if not self._offload:
            super().step()
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_offloaded(parameter, group)
        if (first := self.param_groups[0]["params"][0]).is_cuda:  # A checkpoint may read the moments next.
            torch.cuda.synchronize(first.device)

    def _step_offloaded(self, parameter: Any, group: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), device=parameter.device)
            state.update(self._host_moments[parameter])
        stored = state["exp_avg"], state["exp_avg_sq"]
        first, second = (moment.to(parameter.device, non_blocking=True, copy=True) for moment in stored)
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused", "amsgrad", "maximize")}
        options["beta1"], options["beta2"] = group["betas"]
        adamw([parameter], [parameter.grad], [first], [second], [], [state["step"]], **options)
        for host, updated in zip(stored, (first, second), strict=True):
            host.copy_(updated, non_blocking=True)


def _host_moments(parameters: Sequence[torch.Tensor]) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
    """Return zeros in one pinned allocation. torch's own pinned memory rounds each tensor up to a power of two."""
    sizes = [2 * parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes))
    if parameters[0].is_cuda:
        runtime: Any = torch.cuda.cudart()
        torch.cuda.check_error(int(runtime.cudaHostRegister(flat.data_ptr(), flat.nbytes, 0)))
        weakref.finalize(flat, runtime.cudaHostUnregister, flat.data_ptr()).atexit = False
    return {
        parameter: dict(zip(("exp_avg", "exp_avg_sq"), both.view(2, *parameter.shape), strict=True))
        for parameter, both in zip(parameters, flat.split(sizes), strict=True)
    }
