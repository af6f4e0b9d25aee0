"""torch.compile, set up so that one compilation serves every layer and every number of tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config

BACKEND = "inductor"
_SETTINGS = {
    "specialize_float": True,  # An epsilon or a scale stays a constant, rather than becoming a tensor on the host.
    "recompile_limit": 32,  # Kinds of layer, with and without gradients, each need a variant.
}
# This fusion of a norm's backward pass depends on the number of tokens, so it would compile again as that changes.
_INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def compiled(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
    """Compile at the first call. The kernels are tuned for that call's sizes, so it should be a typical one."""
    options = _INDUCTOR_OPTIONS if BACKEND == "inductor" else None
    optimized = torch.compile(function, backend=BACKEND, dynamic=True, fullgraph=fullgraph, options=options)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        # With duck shapes, a token count that happens to equal the hidden size would be tied to it.
        with torch._dynamo.config.patch(_SETTINGS), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return optimized(*arguments, **options)

    return call


@functools.cache
def compiled_forward(layer_class: Any, fullgraph: bool) -> Callable[..., Any]:
    """The layer is an argument of the result, so its weights are inputs of the graph and all layers share it."""
    return compiled(layer_class.forward, fullgraph)
