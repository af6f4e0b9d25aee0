"""Faster decoding on a CPU, where each forward pass has only a few tokens but reads all the weights.

With the activations as a matmul's left operand, BLAS spends most of its time repacking the weights. When the weights
are the left operand they are only streamed, so here activations are `columns`: [hidden, tokens]. Llama-like models also
stay in that layout from layer to layer, with a third of the calls that their own forward pass makes.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from transformers import PreTrainedModel

from rollbook.policy import prefix_tree
from rollbook.policy.cpu import matmul
from rollbook.policy.tree_attention import TreeAttention

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

MAX_TOKENS = 128  # A forward pass with more tokens than this keeps the usual layout.
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def patch_model(model: PreTrainedModel) -> None:
    """Replace the forward methods of a float32 model, which must then stay on the CPU."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = functools.partial(_linear_forward, layer)  # type: ignore[method-assign]
    layers = llama_layers(model)
    if layers and all(map(_FusedLayer.supports, layers)):
        decoder = prefix_tree.decoder_of(model)
        decoder.forward = functools.partial(_decoder_forward, decoder, decoder.forward, list(map(_FusedLayer, layers)))


def llama_layers(model: PreTrainedModel) -> list["LlamaDecoderLayer"]:
    """Return the text decoder's layers if they are built like Llama's, and otherwise an empty list."""
    decoder = prefix_tree.decoder_of(model)
    is_llama_like = decoder.config.model_type in LLAMA_LIKE and decoder.config.hidden_act == "silu"
    return list(decoder.layers) if is_llama_like else []


def is_plain_matmul(layer: torch.nn.Module) -> bool:
    """Return whether the module is a linear layer with no bias and no LoRA adapter."""
    return type(layer) is torch.nn.Linear and layer.bias is None


def _linear_forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    token_count = inputs.shape[:-1].numel()
    if not _suits_columns(token_count):
        return functional.linear(inputs, layer.weight, layer.bias)
    columns = _project(layer.weight, _pad_tokens(inputs.reshape(token_count, -1)).T, layer.bias)
    return columns[:, :token_count].T.contiguous().view(*inputs.shape[:-1], -1)


def _decoder_forward(
    decoder: PreTrainedModel, hf_forward: Callable[..., object], layers: list["_FusedLayer"], *args: Any, **kwargs: Any
) -> object:
    if "tree" not in kwargs or not _suits_columns(token_count := kwargs["position_ids"].shape[-1]):
        return hf_forward(*args, **kwargs)
    embeddings = kwargs["inputs_embeds"] if "inputs_embeds" in kwargs else decoder.embed_tokens(kwargs["input_ids"])
    cos, sin = decoder.rotary_emb(embeddings, kwargs["position_ids"])
    cos, sin = cos[0, :, None], sin[0, :, None]  # [tokens, 1, head_dim]
    sin[..., : sin.shape[-1] // 2] *= -1  # With the sign here, RoPE's `rotate_half` becomes a roll.
    columns = _pad_tokens(embeddings[0]).T.contiguous()
    for layer in layers:
        columns = layer.mlp(layer.attend(columns, cos, sin, kwargs["tree"]))
    return SimpleNamespace(last_hidden_state=decoder.norm(columns[:, :token_count].T.contiguous())[None])


class _FusedLayer:
    """Runs a Llama-like decoder layer on columns, with one matmul for Q, K and V and one for gate and up."""

    @staticmethod
    def supports(layer: "LlamaDecoderLayer") -> bool:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        others = (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        return all(type(projection) is torch.nn.Linear for projection in qkv) and all(map(is_plain_matmul, others))

    def __init__(self, layer: "LlamaDecoderLayer") -> None:
        self._layer, attention = layer, layer.self_attn
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        self._qkv_weight = _fuse([projection.weight for projection in qkv])
        self._qkv_bias = None if attention.q_proj.bias is None else _fuse([projection.bias for projection in qkv])
        self._gate_up_weight = _fuse([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight])
        self._heads = attention.q_proj.out_features // attention.head_dim
        self._kv_heads = attention.k_proj.out_features // attention.head_dim
        self._window = prefix_tree.sliding_window_of(attention)

    def attend(self, columns: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, tree: TreeAttention) -> torch.Tensor:
        attention, token_count = self._layer.self_attn, len(cos)
        qkv = _project(self._qkv_weight, _rms_norm(columns, self._layer.input_layernorm), self._qkv_bias)
        qkv = qkv[:, :token_count].T.contiguous().view(token_count, -1, attention.head_dim)  # [tokens, heads, head_dim]
        qk, values = qkv.split([self._heads + self._kv_heads, self._kv_heads], 1)
        if hasattr(attention, "q_norm"):
            queries, keys = qk.split([self._heads, self._kv_heads], 1)
            qk = torch.cat((attention.q_norm(queries), attention.k_norm(keys)), 1)
        qk = torch.addcmul(qk * cos, qk.roll(attention.head_dim // 2, -1), sin)  # RoPE
        queries, keys = qk.transpose(0, 1).split([self._heads, self._kv_heads])
        output = tree(attention.layer_idx, queries, keys, values.transpose(0, 1), self._window, attention.scaling)
        return columns.add_(_project(attention.o_proj.weight, _pad_tokens(output.flatten(1)).T))

    def mlp(self, columns: torch.Tensor) -> torch.Tensor:
        gate, up = _project(self._gate_up_weight, _rms_norm(columns, self._layer.post_attention_layernorm)).chunk(2)
        return columns.add_(_project(self._layer.mlp.down_proj.weight, functional.silu(gate, inplace=True).mul_(up)))


def _suits_columns(token_count: int) -> bool:
    return 1 < token_count <= MAX_TOKENS and not torch.is_grad_enabled()


def _pad_tokens(rows: torch.Tensor) -> torch.Tensor:
    """Pad [tokens, hidden] to a multiple of 8 tokens, and to 16 at least. The kernels are slower on other sizes."""
    padding = max(-len(rows) % 8, 16 - len(rows))
    return functional.pad(rows, (0, 0, 0, padding)) if padding else rows


def _project(weight: torch.Tensor, columns: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    output = matmul.linear_transposed(weight, columns)
    return output if bias is None else output.add_(bias[:, None])


def _rms_norm(columns: torch.Tensor, norm: "LlamaRMSNorm") -> torch.Tensor:
    scale = columns.square().mean(0).add_(norm.variance_epsilon).rsqrt_()
    return (columns * scale).mul_(norm.weight[:, None])


def _fuse(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate the parameters and make each a view of the result, so that a weight sync updates the result too."""
    fused = torch.cat([parameter.data for parameter in parameters])
    for parameter, view in zip(parameters, fused.split(list(map(len, parameters))), strict=True):
        parameter.data = view
    return fused
