"""What makes a model faster on a CPU. None of it changes a result by more than rounding."""

import ctypes
import functools
import os
import platform
from typing import Any

import torch

FEW_ROWS = 128
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8  # glibc's names for `mallopt`


def keep_freed_memory() -> None:
    """Each step frees and allocates the same tensors. Given back to the kernel, their every page would fault again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, int(os.environ.get("X_MMAP", 2**25)))
        mallopt(_TRIM_THRESHOLD, int(os.environ.get("X_TRIM", 2**31 - 1)))


def speed_up_linear_layers(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = functools.partial(_linear, layer)  # type: ignore[method-assign]


def _linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """For a few rows, BLAS spends most of its time repacking the weights. As the left operand they are just streamed."""
    weight, rows = layer.weight, inputs.numel() // max(1, inputs.shape[-1])
    if not 1 < rows <= FEW_ROWS or torch.is_grad_enabled() or not weight.is_cpu or inputs.dtype != torch.float32:
        return torch.nn.functional.linear(inputs, weight, layer.bias)
    flat = inputs.reshape(rows, -1)
    if spare := -rows % (8 if rows <= 24 else 16):  # the kernels are slower on a ragged edge than on more rows
        flat = torch.cat((flat, flat.new_zeros(spare, flat.shape[1])))
    if len(weight) > 2 * flat.shape[1] and torch.backends.mkldnn.is_available():
        transposed = torch.ops.mkldnn._linear_pointwise(weight, flat, None, "none", [], "")
    else:
        transposed = weight @ flat.T
    outputs = transposed[:, :rows].T.contiguous()
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).view(*inputs.shape[:-1], -1)
