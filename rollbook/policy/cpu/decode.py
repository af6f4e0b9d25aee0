"""Decoding on a CPU, where each pass has a few rows and reads all the weights. No result changes beyond rounding.

Given the rows as the left operand, BLAS spends most of its time repacking the weights. As the left operand themselves
they are only streamed, so here a token is a column. Llama's family also stays in that layout from layer to layer, in a
third of the calls that its own forward pass makes.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from rollbook.policy import prefix_tree
from rollbook.policy.cpu import matmul

MOST_ROWS = 128
LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")


def speed_up(model: Any) -> None:
    """For a model in float32 that stays on the CPU."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = functools.partial(_linear, layer)  # type: ignore[method-assign]
    if (layers := llama_layers(model)) and all(map(_Layer.suits, layers)):
        decoder = prefix_tree.decoder_of(model)
        decoder.forward = functools.partial(_decode, decoder, decoder.forward, list(map(_Layer, layers)))


def llama_layers(model: Any) -> list[Any]:
    """The text decoder's layers if they are built as Llama's are, and otherwise none."""
    decoder = prefix_tree.decoder_of(model)
    return (
        list(decoder.layers) if decoder.config.model_type in LIKE_LLAMA and decoder.config.hidden_act == "silu" else []
    )


def is_bare(layer: Any) -> bool:
    """A product with a weight, and nothing more: no bias, and no adapter."""
    return type(layer) is torch.nn.Linear and layer.bias is None


def _linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    shape = inputs.shape[:-1]
    if not _are_few(shape.numel()):
        return functional.linear(inputs, layer.weight, layer.bias)
    product = _product(layer.weight, _padded(inputs.reshape(shape.numel(), -1)).T, layer.bias)
    return product[:, : shape.numel()].T.contiguous().view(*shape, -1)


def _decode(decoder: Any, own_forward: Any, layers: Sequence["_Layer"], *positional: Any, **given: Any) -> Any:
    if "tree" not in given or not _are_few(count := given["position_ids"].shape[-1]):
        return own_forward(*positional, **given)
    rows = given["inputs_embeds"] if "inputs_embeds" in given else decoder.embed_tokens(given["input_ids"])
    cos, sin = (each[0, :, None] for each in decoder.rotary_emb(rows, given["position_ids"]))
    sin[..., : sin.shape[-1] // 2] *= -1
    columns = _padded(rows[0]).T.contiguous()
    for layer in layers:
        columns = layer.feed_forward(layer.attend(columns, cos, sin, *given["tree"]))
    return SimpleNamespace(last_hidden_state=decoder.norm(columns[:, :count].T.contiguous())[None])


class _Layer:
    """Projections of one input become parts of one matrix, so new weights that are copied into them reach it."""

    @staticmethod
    def suits(layer: Any) -> bool:
        attention, mlp = layer.self_attn, layer.mlp
        unbiased = (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        is_plain = (type(each) is torch.nn.Linear for each in (attention.q_proj, attention.k_proj, attention.v_proj))
        return all(is_plain) and all(map(is_bare, unbiased))

    def __init__(self, layer: Any) -> None:
        self._layer, self._attention = layer, (attention := layer.self_attn)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self._qkv = _joined([each.weight for each in projections])
        self._bias = None if attention.q_proj.bias is None else _joined([each.bias for each in projections])
        self._gate_up = _joined([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight])
        self._heads = [each.out_features // attention.head_dim for each in projections]
        self._window = prefix_tree.window_of(attention)

    def attend(
        self, columns: torch.Tensor, cos: Any, sin: Any, attention: Any, keep: prefix_tree.Keep | None
    ) -> torch.Tensor:
        own, count = self._attention, len(cos)
        projected = _product(self._qkv, _normed(columns, self._layer.input_layernorm), self._bias)
        heads = projected[:, :count].T.contiguous().view(count, -1, own.head_dim)
        turned, values = heads.split([self._heads[0] + self._heads[1], self._heads[2]], 1)
        if hasattr(own, "q_norm"):
            queries, keys = turned.split(self._heads[:2], 1)
            turned = torch.cat((own.q_norm(queries), own.k_norm(keys)), 1)
        turned = torch.addcmul(turned * cos, turned.roll(own.head_dim // 2, -1), sin)
        queries, keys = turned.transpose(0, 1).split(self._heads[:2])
        slots = keep(own.layer_idx, keys, values.transpose(0, 1)) if keep else (keys, values.transpose(0, 1))
        seen = attention(queries, *slots, self._window, own.scaling).flatten(1)
        return columns.add_(_product(own.o_proj.weight, _padded(seen).T))

    def feed_forward(self, columns: torch.Tensor) -> torch.Tensor:
        gate, up = _product(self._gate_up, _normed(columns, self._layer.post_attention_layernorm)).chunk(2)
        return columns.add_(_product(self._layer.mlp.down_proj.weight, functional.silu(gate, inplace=True).mul_(up)))


def _are_few(rows: int) -> bool:
    return 1 < rows <= MOST_ROWS and not torch.is_grad_enabled()


def _padded(rows: torch.Tensor) -> torch.Tensor:
    """The kernels are slower on a ragged edge than on more rows."""
    spare = max(-len(rows) % 8, 16 - len(rows))
    return functional.pad(rows, (0, 0, 0, spare)) if spare else rows


def _product(weight: torch.Tensor, columns: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    product = matmul.linear_transposed(weight, columns)
    return product if bias is None else product.add_(bias[:, None])


def _normed(columns: torch.Tensor, norm: Any) -> torch.Tensor:
    scale = columns.square().mean(0).add_(norm.variance_epsilon).rsqrt_()
    return (columns * scale).mul_(norm.weight[:, None])


def _joined(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    whole = torch.cat([each.data for each in parameters])
    for parameter, part in zip(parameters, whole.split([len(each) for each in parameters]), strict=True):
        parameter.data = part
    return whole
