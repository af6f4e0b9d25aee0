"""Two savings in training an unsharded float32 model on a CPU. No result changes beyond rounding."""

import functools
from typing import Any

import torch


def speed_up(model: Any) -> None:
    embeddings = model.get_input_embeddings()
    if type(embeddings) is torch.nn.Embedding and embeddings.weight is model.get_output_embeddings().weight:
        embeddings.sparse = True  # its few rows are added to the head's dense gradient, with no second one
    for layer in model.modules() if torch.backends.mkldnn.is_available() else ():
        if type(layer) is torch.nn.Linear and layer.bias is None and layer.out_features > 2 * layer.in_features:
            layer.forward = functools.partial(_Widening.apply, layer.weight)  # type: ignore[method-assign]


class _Widening(torch.autograd.Function):
    """A linear layer with many more outputs than inputs. oneDNN has the faster forward pass, and BLAS the backward."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, inputs: torch.Tensor) -> Any:
        context.save_for_backward(weight, inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        (weight, inputs), [gradient], needed = context.saved_tensors, given, context.needs_input_grad
        of_weight = gradient.flatten(0, -2).T @ inputs.flatten(0, -2) if needed[0] else None
        return of_weight, gradient @ weight if needed[1] else None
