"""Savings of time and memory in training an unsharded float32 model on a CPU. No result changes beyond rounding."""

import functools
from typing import Any

import torch
from torch.nn import functional

from rollbook.policy.cpu import matmul
from rollbook.policy.cpu.decode import is_bare, llama_layers

Gradients = tuple[torch.Tensor | None, ...]


def speed_up(model: Any) -> None:
    embeddings = model.get_input_embeddings()
    if type(embeddings) is torch.nn.Embedding:
        embeddings.register_forward_hook(_add_rows_in_place)
    for linear in filter(is_bare, model.modules()):
        linear.forward = functools.partial(_Linear.apply, linear.weight)
    for layer in llama_layers(model):
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.forward = functools.partial(_Norm.apply, norm.weight, norm.variance_epsilon)
        if is_bare(layer.mlp.down_proj):
            layer.mlp.forward = functools.partial(_feed_forward, layer.mlp)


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


def _feed_forward(mlp: Any, inputs: torch.Tensor) -> Any:
    return _Gated.apply(mlp.down_proj.weight, mlp.gate_proj(inputs), mlp.up_proj(inputs))


def _of_weight(gradient: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    return gradient.reshape(-1, gradient.shape[-1]).T @ inputs.reshape(-1, inputs.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(weight, inputs if context.needs_input_grad[0] else None)
        return matmul.linear(inputs, weight)

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> Gradients:
        (weight, inputs), [gradient], needed = context.saved_tensors, given, context.needs_input_grad
        of_inputs = matmul.linear(gradient, weight.T) if needed[1] else None
        return _of_weight(gradient, inputs) if needed[0] else None, of_inputs


class _Gated(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`. It keeps two tensors of the layer's greatest width, where autograd keeps four."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(weight, gate, up)
        return matmul.linear(functional.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> Gradients:
        (weight, gate, up), [gradient] = context.saved_tensors, given
        opened = functional.silu(gate)
        of_weight = _of_weight(gradient, opened * up) if context.needs_input_grad[0] else None
        of_product = matmul.linear(gradient, weight.T)
        of_up = opened.mul_(of_product)
        return of_weight, torch.ops.aten.silu_backward(of_product.mul_(up), gate), of_up


class _Norm(torch.autograd.Function):
    """RMSNorm. Its gradient is LayerNorm's, which has a fused kernel, but for the term that comes from the mean."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, epsilon: float, inputs: torch.Tensor) -> torch.Tensor:
        scale = (torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        context.save_for_backward(weight, inputs, scale)
        normed: torch.Tensor = (inputs * scale).mul_(weight)
        return normed

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> Gradients:
        (weight, inputs, scale), [gradient] = context.saved_tensors, given
        needed = True, context.needs_input_grad[0], False  # of the inputs, the weight and a bias
        of_inputs, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, needed
        )
        return of_weight, None, of_inputs.add_((gradient @ weight)[..., None] * scale / len(weight))
