"""Paged attention for decoding. Each sequence has one query, which reads its keys and values in place in the KV pool.

A CUDA graph remembers the address of each tensor that it was captured with. So the kernels are not given the pool or
the page table, but a small fixed tensor that holds their addresses. The pool can then grow, or be freed for the
trainer and allocated again, while the graphs stay valid.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from rollbook.policy.devices import to_device
from rollbook.policy.prefix_tree import AttentionLayer, register_attention

IMPLEMENTATION = "rollbook_paged"
NO_WINDOW = 2**30


class PagedBatch(NamedTuple):
    """Locates a decoding batch in the page table, which lists every sequence's KV slots end to end, in int32."""

    addresses: torch.Tensor  # [1 + 2 * layers]: the page table's address, then each layer's keys' and values'
    starts: torch.Tensor  # [rows]: where each sequence begins in the page table
    lengths: torch.Tensor  # [rows]: lengths with the new token. A row of length 0 is padding, and touches no slot.


def register_layer_indices(decoder: PreTrainedModel) -> None:
    """Give each attention module its layer's index as a tensor. An int would be compiled in, once for each layer."""
    for module in decoder.modules():
        if isinstance(getattr(module, "layer_idx", None), int):
            index = torch.tensor([module.layer_idx], device=decoder.device)
            module.register_buffer("pool_layer", index, persistent=False)


def write_addresses(
    addresses: torch.Tensor, page_table: torch.Tensor, pools: Mapping[int, Sequence[torch.Tensor]]
) -> None:
    """Write the addresses of the page table and of each layer's pools, [slots, kv_heads, head_dim], to `addresses`.

    The caller must keep these tensors alive until the kernels have run.
    """
    pointers = np.zeros(len(addresses), np.int64)
    pointers[0] = page_table.data_ptr()
    for layer, (key_pool, value_pool) in pools.items():
        pointers[1 + 2 * layer : 3 + 2 * layer] = key_pool.data_ptr(), value_pool.data_ptr()
    addresses.copy_(to_device(pointers, addresses.device))


# The pool is written but is not declared as mutated, since it is not an argument. Nothing else in a layer reads it.
@torch.library.custom_op("rollbook::paged_attention", mutates_args=())
def paged_attention(
    query: torch.Tensor,  # [rows, heads, head_dim]
    key: torch.Tensor,  # [rows, kv_heads, head_dim]
    value: torch.Tensor,
    layer: torch.Tensor,
    addresses: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    window: int,
) -> torch.Tensor:
    """Store each row's new key and value in its last slot, and attend to its last `window` positions."""
    from rollbook.policy.cuda import paged_kernels  # Triton comes with CUDA builds of torch only.

    if key.shape != value.shape:
        raise NotImplementedError("the paged attention kernel needs keys and values of one size")
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    return paged_kernels.run(query, key, value, layer, (addresses, starts, lengths), scale, window)


@paged_attention.register_fake
def _output_like_query(query: torch.Tensor, *_: object) -> torch.Tensor:
    return query.new_empty(query.shape)


def _attend(
    module: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: object,
    paged: PagedBatch,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Compute one layer's attention for transformers. The batch arrives as one sequence: [1, heads, rows, head_dim]."""
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    window = kwargs.get("sliding_window") or NO_WINDOW
    return paged_attention(query, key, value, module.pool_layer, *paged, scale, window)[None], None


register_attention(IMPLEMENTATION, _attend)
