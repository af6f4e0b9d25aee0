"""Which of torch's two libraries multiplies by a float32 weight on a CPU."""

import os

import torch

# oneDNN and torch's wrapper of it each keep 1,024 kernels, one for each shape, and hardly any batch repeats a shape.
# That would come to over a GB. Each reads its limit at its first product.
for _limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_limit, "32")

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`rows @ weight.T`, with no gradient."""
    return _by_onednn(rows, weight) if _suits_onednn(weight) else rows @ weight.T


def linear_transposed(weight: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """`weight @ columns`, with no gradient."""
    return _by_onednn(weight, columns.T) if _suits_onednn(weight) else weight @ columns


def _suits_onednn(weight: torch.Tensor) -> bool:
    """With AVX2 alone, it beats BLAS only on a layer with many more outputs than inputs."""
    return _HAS_ONEDNN and (_HAS_AVX512 or weight.shape[0] > 2 * weight.shape[1])


def _by_onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return product.detach()  # it may be a view, which autograd would let no model change in place
