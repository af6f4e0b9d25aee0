"""Two savings in training an unsharded float32 model on a CPU. No result changes beyond rounding."""

import functools
from typing import Any

import torch


def speed_up(model: Any) -> None:
    embeddings = model.get_input_embeddings()
    if type(embeddings) is torch.nn.Embedding:
        embeddings.register_forward_hook(_add_rows_in_place)
    for layer in model.modules() if torch.backends.mkldnn.is_available() else ():
        if type(layer) is torch.nn.Linear and layer.bias is None and layer.out_features > 2 * layer.in_features:
            layer.forward = functools.partial(_Widening.apply, layer.weight)


def _add_rows_in_place(embeddings: Any, given: tuple[torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    """Autograd would fill a gradient of the whole table for each pass, and add that to the one that there is."""
    if not rows.requires_grad:
        return rows
    weight, ids = embeddings.weight, given[0].flatten()
    trained = ids != (-1 if embeddings.padding_idx is None else embeddings.padding_idx)

    def add(gradient: torch.Tensor) -> None:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad.index_add_(0, ids[trained], gradient.flatten(0, -2)[trained])

    (leaf := rows.detach().requires_grad_()).register_hook(add)
    return leaf.clone()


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
