"""Set up torch.compile so that one compilation serves every layer and every number of tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config

BACKEND = "inductor"
_DYNAMO_SETTINGS = {
    "specialize_float": True,  # An epsilon or a scale stays a constant, rather than becoming a tensor on the host.
    "recompile_limit": 32,  # Each kind of layer needs a variant with gradients and one without.
}
# This fusion of a norm's backward pass depends on the number of tokens, so it would compile again as that changes.
_INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def compiled(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
    """Wrap a function to compile at its first call. Kernels are tuned for that call's sizes, so make it typical."""
    options = _INDUCTOR_OPTIONS if BACKEND == "inductor" else None
    optimized = torch.compile(function, backend=BACKEND, dynamic=True, fullgraph=fullgraph, options=options)

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        # With duck shapes, a token count that happens to equal the hidden size would be tied to it.
        with torch._dynamo.config.patch(_DYNAMO_SETTINGS), shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return optimized(*args, **kwargs)

    return call


@functools.cache
def compiled_forward(layer_class: type[torch.nn.Module], fullgraph: bool) -> Callable[..., Any]:
    """Return the class's compiled `forward`. It takes the layer as an argument, so all layers share one graph."""
    return compiled(layer_class.forward, fullgraph)
