"""Attention for decoding: one query for each sequence, which reads its keys and values where they lie in the KV pool.

A CUDA graph remembers the address of each tensor that it was captured with. So the kernels are not given the pool or
the page table, but a small fixed tensor that holds their addresses. The pool can then grow, or be freed for the
trainer and allocated again, while the graphs stay valid.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from rollbook.policy.devices import to_device

IMPLEMENTATION = "rollbook_paged"
NO_WINDOW = 2**30


class PagedBatch(NamedTuple):
    """The page table lists the slot of each position of each sequence, one sequence after another, in int32."""

    addresses: torch.Tensor  # [1 + 2 * layers]: of the page table, and then of each layer's keys and values
    starts: torch.Tensor  # [rows]: where each sequence begins in the page table
    lengths: torch.Tensor  # [rows]: with the new token. A row of length 0 is padding, and touches no slot.


def number_layers(decoder: Any) -> None:
    """Give each attention module its layer's index as a tensor. An int would be compiled in, once for each layer."""
    for module in decoder.modules():
        if isinstance(getattr(module, "layer_idx", None), int):
            module.register_buffer("pool_layer", torch.tensor([module.layer_idx], device=decoder.device), False)


def point_to(addresses: torch.Tensor, page_table: torch.Tensor, pools: Mapping[int, Sequence[torch.Tensor]]) -> None:
    """The caller must keep these tensors alive until the kernels have run. A pool is [slots, kv heads, head dim]."""
    values = np.zeros(len(addresses), np.int64)
    values[0] = page_table.data_ptr()
    for layer, (key_pool, value_pool) in pools.items():
        values[1 + 2 * layer : 3 + 2 * layer] = key_pool.data_ptr(), value_pool.data_ptr()
    addresses.copy_(to_device(values, addresses.device))


# The pool is written but is not declared as mutated, since it is no argument. Nothing else in a layer reads it.
@torch.library.custom_op("rollbook::paged_attention", mutates_args=())
def paged_attention(
    query: torch.Tensor,  # [rows, heads, head dim]
    key: torch.Tensor,  # [rows, kv heads, head dim]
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
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: object,
    paged: PagedBatch,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The batch passes through the model as one sequence, so each tensor is [1, heads, rows, head dim]."""
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window = options.get("sliding_window") or NO_WINDOW
    return paged_attention(query, key, value, module.pool_layer, *paged, scale, window)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
