"""Multiply by a float32 weight on a CPU with whichever of torch's two libraries is faster, oneDNN or BLAS."""

import os

import torch

# oneDNN and torch's wrapper of it each cache 1,024 kernels, one for each shape, and hardly any batch repeats a shape.
# That would come to over a GB. Both read their limit at their first matmul.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "32")

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return `rows @ weight.T`. Autograd cannot differentiate it."""
    return _onednn_linear(rows, weight) if _suits_onednn(weight) else rows @ weight.T


def linear_transposed(weight: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return `weight @ columns`. Autograd cannot differentiate it."""
    return _onednn_linear(weight, columns.T) if _suits_onednn(weight) else weight @ columns


def _suits_onednn(weight: torch.Tensor) -> bool:
    """Return whether oneDNN beats BLAS. Without AVX-512, it does only for layers with far more outputs than inputs."""
    return _HAS_ONEDNN and (_HAS_AVX512 or weight.shape[0] > 2 * weight.shape[1])


def _onednn_linear(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return output.detach()  # The output may be a view, which autograd would not let a model change in place.
