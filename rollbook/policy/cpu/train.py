"""Hand-written forward and backward passes that save time and memory when an unsharded float32 model trains on CPU."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from transformers import PreTrainedModel

from rollbook.policy.cpu import matmul
from rollbook.policy.cpu.decode import is_plain_matmul, llama_layers

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaMLP

Gradients = tuple[torch.Tensor | None, ...]


def patch_model(model: PreTrainedModel) -> None:
    embeddings = model.get_input_embeddings()
    if type(embeddings) is torch.nn.Embedding:
        embeddings.register_forward_hook(_accumulate_in_place)
    for linear in filter(is_plain_matmul, model.modules()):
        linear.forward = functools.partial(_Linear.apply, linear.weight)
    for layer in llama_layers(model):
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.forward = functools.partial(_RMSNorm.apply, norm.weight, norm.variance_epsilon)
        if is_plain_matmul(layer.mlp.down_proj):
            layer.mlp.forward = functools.partial(_mlp_forward, layer.mlp)


def _accumulate_in_place(embeddings: torch.nn.Embedding, args: tuple[torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    """Make the backward pass add the gradients of the embedded rows directly to the embedding table's gradient.

    Autograd would fill a new gradient for the whole table in each micro-batch, and then add it to the existing one.
    """
    if not rows.requires_grad:
        return rows
    weight, token_ids = embeddings.weight, args[0].flatten()
    is_trained = token_ids != (-1 if embeddings.padding_idx is None else embeddings.padding_idx)

    def accumulate(grad_rows: torch.Tensor) -> None:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad.index_add_(0, token_ids[is_trained], grad_rows.flatten(0, -2)[is_trained])

    leaf = rows.detach().requires_grad_()
    leaf.register_hook(accumulate)
    return leaf.clone()


def _mlp_forward(mlp: "LlamaMLP", inputs: torch.Tensor) -> torch.Tensor:
    return _SwiGLU.apply(mlp.down_proj.weight, mlp.gate_proj(inputs), mlp.up_proj(inputs))


def _weight_gradient(grad_output: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    return grad_output.reshape(-1, grad_output.shape[-1]).T @ inputs.reshape(-1, inputs.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(weight, inputs if ctx.needs_input_grad[0] else None)
        return matmul.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> Gradients:
        weight, inputs = ctx.saved_tensors
        grad_inputs = matmul.linear(grad_output, weight.T) if ctx.needs_input_grad[1] else None
        return _weight_gradient(grad_output, inputs) if ctx.needs_input_grad[0] else None, grad_inputs


class _SwiGLU(torch.autograd.Function):
    """Computes `(silu(gate) * up) @ weight.T`. It saves two tensors of the MLP's width, where autograd saves four."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(weight, gate, up)
        return matmul.linear(functional.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> Gradients:
        weight, gate, up = ctx.saved_tensors
        activation = functional.silu(gate)
        grad_weight = _weight_gradient(grad_output, activation * up) if ctx.needs_input_grad[0] else None
        grad_gated = matmul.linear(grad_output, weight.T)
        grad_up = activation.mul_(grad_gated)
        return grad_weight, torch.ops.aten.silu_backward(grad_gated.mul_(up), gate), grad_up


class _RMSNorm(torch.autograd.Function):
    """Computes RMSNorm. Its backward pass uses LayerNorm's fused kernel, and undoes the term for LayerNorm's mean."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, epsilon: float, inputs: torch.Tensor) -> torch.Tensor:
        scale = (torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(weight, inputs, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> Gradients:
        weight, inputs, scale = ctx.saved_tensors
        needs_grad = (True, ctx.needs_input_grad[0], False)  # for the inputs, the weight and the bias
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, needs_grad
        )
        return grad_weight, None, grad_inputs.add_((grad_output @ weight)[..., None] * scale / len(weight))
