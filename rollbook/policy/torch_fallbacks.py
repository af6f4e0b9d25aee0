"""Reach the plain torch functions that transformers replaces with flash-linear-attention's or causal-conv1d's kernels.

Those kernels run only on a GPU. The delta rule's refuses float32 in some releases, and rounds it to TF32 in others.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_REPLACEABLE = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)


def torch_fallback(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the torch implementation behind one of transformers' replaceable functions."""
    if isinstance(function, torch.nn.Module):  # Where it is installed, the `kernels` package wraps it once more.
        function = inspect.getclosurevars(function.forward).nonlocals["func"]
    fallback: Callable[..., Any] = inspect.unwrap(function)
    return fallback


@contextmanager
def without_kernels(model: torch.nn.Module) -> Iterator[None]:
    """Make the model's own forward pass use the torch implementations."""
    names = {type(module).__module__ for module in model.modules()}
    sources = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    originals = [
        (source, name, getattr(source, name)) for source in sources for name in _REPLACEABLE if hasattr(source, name)
    ]
    try:
        for source, name, function in originals:
            setattr(source, name, torch_fallback(function))
        yield
    finally:
        for source, name, function in originals:
            setattr(source, name, function)
