"""AdamW on float32 master weights, for a model that computes in a lower precision.

The model runs on the same rounded weights as the engine. Each micro-batch's gradient is added to the master's in
float32 as soon as it exists, so that a sum of many micro-batches loses nothing to rounding.
"""

import functools
import itertools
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

    def restore(self, parameter: torch.Tensor, kind: str, saved: torch.Tensor) -> None:
        """Set one part of a parameter's state from a checkpoint: `step`, `exp_avg` or `exp_avg_sq`. It is copied."""
        on_host = self._offload and kind != "step"
        copy = _host_tensor_like(parameter).copy_(saved) if on_host else saved.to(parameter.device, copy=True)
        self.state[parameter][kind] = copy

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
            state.update({kind: _host_tensor_like(parameter).zero_() for kind in ("exp_avg", "exp_avg_sq")})
        stored = state["exp_avg"], state["exp_avg_sq"]
        first, second = (moment.to(parameter.device, non_blocking=True, copy=True) for moment in stored)
        (beta1, beta2), options = group["betas"], {name: group[name] for name in ("lr", "weight_decay", "eps")}
        tensors: Any = [parameter], [parameter.grad], [first], [second], [], [state["step"]]
        adamw(*tensors, fused=True, amsgrad=False, maximize=False, beta1=beta1, beta2=beta2, **options)
        for host, updated in zip(stored, (first, second), strict=True):
            host.copy_(updated, non_blocking=True)


def _host_tensor_like(parameter: torch.Tensor) -> torch.Tensor:
    return torch.empty(parameter.shape, dtype=parameter.dtype, pin_memory=parameter.is_cuda)
