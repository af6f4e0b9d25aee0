"""Attention in which each node of a prefix tree sees only the slots on its path. No mask spans the whole tree.

Every backend takes queries [heads, nodes, head_dim] and keys and values [kv_heads, slots, head_dim], and returns
[nodes, heads, head_dim]. `VarlenAttention` serves half precision on CUDA, and `BlockMaskAttention` serves the rest,
except for decoding steps that `BatchedDecodeAttention` can do faster. Only those two can apply soft caps and sinks.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rollbook.policy.devices import to_device

log = logging.getLogger(__name__)

MAX_BLOCK_QUERIES = 256
MAX_BLOCK_BRANCHES = 8
ENOUGH_QUERIES = 64  # A block of this size takes no more branches, whose keys most of its queries could not see.
MAX_PADDING_RATIO = 1.4  # Beyond this, padding blocks to one size costs more than the single kernel call saves.
VARLEN_TOLERANCE = 0.03  # the varlen kernel's allowed error, as a share of the norm; bfloat16 rounding gives under 0.01

# Stores a layer's new keys and values [kv_heads, nodes, head_dim] by the layer's index, and returns those of all slots.
KVCacheWrite = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
Backend = Callable[[Tensor, Tensor, Tensor, int | None, float | None], Tensor]


@dataclass(frozen=True)
class Branch:
    """One sequence in a prefix tree. Only its last `len(tokens)` nodes are new, and the others are shared or cached."""

    path: np.ndarray  # the slot of every node of the sequence, from the root on
    tokens: np.ndarray  # the tokens of the new nodes

    @property
    def prefix_length(self) -> int:
        return len(self.path) - len(self.tokens)

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.prefix_length, len(self.path))


class ScoreChanges(NamedTuple):
    """What a layer does to its attention scores that SDPA cannot do."""

    softcap: float | None  # Gemma 2 squashes the scores to this size with tanh.
    sinks: Tensor | None  # [heads]: gpt-oss gives each head one more score, which takes weight and has no value.


class TreeAttention:
    """Computes attention for one forward pass. Layers that can use the same backend share it."""

    def __init__(self, branches: Sequence[Branch], write_cache: KVCacheWrite | None, allow_varlen: bool) -> None:
        self._branches, self._write_cache, self._allow_varlen = _join_continuations(branches), write_cache, allow_varlen
        self._varlen: VarlenAttention | None = None
        self._masked: BlockMaskAttention | BatchedDecodeAttention | None = None

    def __call__(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float | None,
        changes: ScoreChanges | None = None,
    ) -> Tensor:
        """Attend with the new nodes' queries, keys and values. With a KV cache, the paths may include cached slots."""
        if self._write_cache:
            keys, values = self._write_cache(layer, keys, values)
        queries, keys = queries.to(values.dtype), keys.to(values.dtype)  # Under autocast, RoPE leaves them in float32.
        if self._allow_varlen and not changes and _suits_varlen(queries, values):
            self._varlen = self._varlen or VarlenAttention(self._branches, queries.device)
            return self._varlen(queries, keys, values, window, scale)
        self._masked = self._masked or _masked_backend(self._branches, queries.device)
        return self._masked(queries, keys, values, window, scale, changes)


class VarlenAttention:
    """Packs the branches end to end for FlashAttention's variable-length kernel, which needs no mask.

    Each branch gets a copy of the keys and values on its path. The kernel aligns its last query with its last key.
    """

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self._slots = to_device(np.concatenate([branch.path for branch in branches]), device)
        query_lengths = [len(branch.tokens) for branch in branches]
        key_lengths = [len(branch.path) for branch in branches]
        self._cu_seq_q = to_device(np.cumsum([0, *query_lengths], dtype=np.int32), device)
        self._cu_seq_k = to_device(np.cumsum([0, *key_lengths], dtype=np.int32), device)
        self._max_q, self._max_k = max(query_lengths), max(key_lengths)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float | None
    ) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        keys, values = _gather_slots(keys, self._slots), _gather_slots(values, self._slots)
        options = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}):  # torch 2.11 has no such flag.
            options["enable_gqa"] = True
        layout = (self._cu_seq_q, self._cu_seq_k, self._max_q, self._max_k)
        return varlen_attn(queries.transpose(0, 1).contiguous(), keys, values, *layout, **options)  # type: ignore


class BlockMaskAttention:
    """Calls SDPA for each small block of queries, with a mask over only the slots on the paths of those queries."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self.blocks = [_Block(block_branches, device) for block_branches in _split_into_blocks(branches)]

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float | None,
        changes: ScoreChanges | None = None,
    ) -> Tensor:
        heads, kv_heads = len(queries), len(keys)
        queries_by_block = queries.split([block.query_count for block in self.blocks], 1)
        outputs = []
        for block, block_queries in zip(self.blocks, queries_by_block, strict=True):
            # In a small block, the heads that share a KV head are folded into the query axis, for larger matmuls.
            folded_heads = heads // kv_heads if block.query_count < 2 * ENOUGH_QUERIES else 1
            output = _attend(
                block_queries.reshape(1, heads // folded_heads, folded_heads * block.query_count, -1),
                block.select(keys),
                block.select(values),
                block.mask(window, queries.dtype, folded_heads),
                scale,
                changes,
            )
            outputs.append(output.reshape(heads, block.query_count, -1).transpose(0, 1))
        return torch.cat(outputs)


class BatchedDecodeAttention:
    """Pads a decoding step's blocks to one size and calls SDPA once. One block is too small to share among threads."""

    def __init__(self, blocks: Sequence["_Block"]) -> None:
        self._blocks = blocks
        self._block_queries = blocks[0].query_count  # Only the last block can have fewer.
        self._block_slots = max(len(block.slots) for block in blocks)
        padded_slots = []
        for block in blocks:  # The padding repeats a slot that is in use, because a free slot may hold NaN.
            padded_slots += [block.slots, block.slots[:1].repeat(self._block_slots - len(block.slots))]
        self._slots = torch.cat(padded_slots)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float | None,
        changes: ScoreChanges | None = None,
    ) -> Tensor:
        heads, nodes, _ = queries.shape
        block_count, folded_heads = len(self._blocks), heads // len(keys)
        # All three become [blocks, kv_heads, length, head_dim]. Heads that share a KV head fold into the query axis.
        queries = functional.pad(queries, (0, 0, 0, -nodes % self._block_queries))
        queries = queries.unflatten(1, (block_count, -1)).transpose(0, 1)
        queries = queries.reshape(block_count, heads // folded_heads, folded_heads * self._block_queries, -1)
        keys = _gather_slots(keys, self._slots).unflatten(0, (block_count, -1)).transpose(1, 2)
        values = _gather_slots(values, self._slots).unflatten(0, (block_count, -1)).transpose(1, 2)
        if (window, folded_heads) not in self._masks:
            masks = [self._padded_mask(block, window, queries.dtype) for block in self._blocks]
            self._masks[window, folded_heads] = torch.stack(masks)[:, None].repeat(1, 1, folded_heads, 1)
        mask = self._masks[window, folded_heads]
        output = _attend(queries, keys, values, mask, scale, changes)
        return output.reshape(block_count, heads, self._block_queries, -1).transpose(1, 2).flatten(0, 1)[:nodes]

    def _padded_mask(self, block: "_Block", window: int | None, dtype: torch.dtype) -> Tensor:
        """Pad a block's mask so that no real query sees a padding slot. A padding query sees all, and is dropped."""
        mask = functional.pad(block.mask(window, dtype, 1), (0, self._block_slots - len(block.slots)), value=-np.inf)
        return functional.pad(mask, (0, 0, 0, self._block_queries - block.query_count))


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None, changes: ScoreChanges | None
) -> Tensor:
    """Attend within blocks, [blocks, heads, length, head_dim]. Heads may be folded into the queries' length."""
    if changes is None:
        is_grouped = queries.shape[1] != keys.shape[1]
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=is_grouped)
    arguments = (queries, keys, values, mask, scale or queries.shape[-1] ** -0.5, *changes)
    if torch.is_grad_enabled():  # Keeping every block's scores would take memory quadratic in the length.
        return checkpoint(_attend_explicitly, *arguments, use_reentrant=False)
    return _attend_explicitly(*arguments)


def _attend_explicitly(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    blocks, kv_heads, slots, head_dim = keys.shape
    scores = (queries.reshape(blocks, kv_heads, -1, head_dim) @ keys.mT).float() * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.view(*queries.shape[:-1], slots) + mask
    output = scores.softmax(-1).to(values.dtype).view(blocks, kv_heads, -1, slots) @ values
    if sinks is not None:  # The keys' share of the weight is exp(total) / (exp(total) + exp(sink)).
        totals = scores.logsumexp(-1).view(blocks, len(sinks), -1)
        output = output * (totals - sinks[:, None]).sigmoid().view(blocks, kv_heads, -1, 1).to(values.dtype)
    return output.view(*queries.shape[:-1], -1)


def _suits_varlen(queries: Tensor, values: Tensor) -> bool:
    return queries.is_cuda and varlen_supported(queries.device, values.dtype, queries.shape[-1], values.shape[-1])


def _masked_backend(branches: Sequence[Branch], device: torch.device) -> BlockMaskAttention | BatchedDecodeAttention:
    backend = BlockMaskAttention(branches, device)
    slot_counts = [len(block.slots) for block in backend.blocks]
    is_decoding = all(len(branch.tokens) == 1 for branch in branches)
    padded_slot_count = max(slot_counts) * len(slot_counts)
    if is_decoding and len(slot_counts) > 1 and padded_slot_count < MAX_PADDING_RATIO * sum(slot_counts):
        return BatchedDecodeAttention(backend.blocks)
    return backend


@functools.cache
def varlen_supported(device: torch.device, dtype: torch.dtype, head_dim: int, value_head_dim: int) -> bool:
    """Return whether `VarlenAttention` gives the outputs and gradients of `BlockMaskAttention` on a small tree.

    This has to be tried, because the kernel that torch picks depends on the GPU and on torch's release.
    """
    if dtype == torch.float32 or head_dim != value_head_dim:
        return False
    # The tree has a sequence longer than one of the kernel's tiles, a fork from it, and a single decoded token.
    paths = [range(140), [*range(40), *range(140, 210)], [0, 1, 2, 3, 210]]
    branches = [Branch(np.array(path), np.zeros(count)) for path, count in zip(paths, (140, 70, 1), strict=True)]
    generator = torch.Generator().manual_seed(0)
    # Hooks that change nothing keep this trial out of a gradient checkpoint that may be recording.
    outside_checkpoint = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), outside_checkpoint:
        queries, keys, values = (
            torch.randn(heads, 211, head_dim, generator=generator).to(device, dtype).requires_grad_()
            for heads in (4, 2, 2)
        )

        def output_and_gradients(backend: Backend, window: int | None) -> list[Tensor]:
            output = backend(queries, keys, values, window, 0.8 * head_dim**-0.5)
            return [output, *torch.autograd.grad(output.sin().sum(), (queries, keys, values))]

        try:
            for window in (None, 3):
                actual = output_and_gradients(VarlenAttention(branches, device), window)
                expected = output_and_gradients(BlockMaskAttention(branches, device), window)
                for result, reference in zip(actual, expected, strict=True):
                    if not (result - reference).norm() <= VARLEN_TOLERANCE * reference.norm():
                        raise ValueError("its outputs or gradients are wrong")
        except Exception as error:
            log.warning("Attention uses masked blocks, because torch's varlen kernel fails here: %.200s", error)
            return False
    return True


class _Block:
    """The queries of a few branches, the slots on their paths, and which query may see which slot."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        # `columns` gives the index in `slots` of each entry of the concatenated paths.
        slots, columns = np.unique(np.concatenate([branch.path for branch in branches]), return_inverse=True)
        on_path = np.zeros((len(branches), len(slots)), np.bool_)
        on_path[np.repeat(np.arange(len(branches)), [len(branch.path) for branch in branches]), columns] = True
        on_path = on_path.repeat([len(branch.tokens) for branch in branches], axis=0)  # [queries, slots]
        self._key_positions = np.empty(len(slots), np.int64)
        self._key_positions[columns] = np.concatenate([np.arange(len(branch.path)) for branch in branches])
        self._query_positions = np.concatenate([branch.positions for branch in branches])[:, None]
        self._visible = on_path & (self._key_positions <= self._query_positions)  # [queries, slots]
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self.slots, self.query_count = to_device(slots, device), len(self._query_positions)
        self._contiguous = slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] + 1 == len(slots) else None

    def select(self, states: Tensor) -> Tensor:
        """Return the keys or values of this block's slots, as [1, kv_heads, block slots, head_dim]."""
        if self._contiguous:
            return states[:, self._contiguous][None]
        return _gather_slots(states, self.slots).transpose(0, 1)[None]

    def mask(self, window: int | None, dtype: torch.dtype, folded_heads: int) -> Tensor:
        """Return the additive mask, [folded_heads * queries, slots], which all layers share.

        SDPA would convert a boolean mask at every layer, and autograd would keep each converted copy.
        """
        if (window, folded_heads) not in self._masks:
            visible = self._visible
            if window:
                visible = visible & (self._query_positions - self._key_positions < window)
            mask = to_device(np.where(visible, np.float32(0), -np.inf), self.slots.device).to(dtype)
            self._masks[window, folded_heads] = mask.repeat(folded_heads, 1)
        return self._masks[window, folded_heads]


def _gather_slots(states: Tensor, slots: Tensor) -> Tensor:
    """Select from [kv_heads, all slots, head_dim]. The result is [slots, kv_heads, head_dim], their order in memory."""
    return states.transpose(0, 1).index_select(0, slots)


def _join_continuations(branches: Sequence[Branch]) -> list[Branch]:
    """Drop branches with no new tokens. Join a branch to the one before it if it continues that, as a turn does."""
    joined: list[Branch] = []
    for branch in branches:
        if not len(branch.tokens):
            continue
        if joined and branch.prefix_length and branch.path[branch.prefix_length - 1] == joined[-1].path[-1]:
            joined[-1] = Branch(branch.path, np.concatenate((joined[-1].tokens, branch.tokens)))
        else:
            joined.append(branch)
    return joined


def _split_into_blocks(branches: Sequence[Branch]) -> Iterator[list[Branch]]:
    """Yield the branches of each block in order. Short branches share a block, and a long one is cut into several."""
    block: list[Branch] = []
    queries = 0
    for branch in branches:
        for start in range(0, len(branch.tokens), MAX_BLOCK_QUERIES):
            tokens = branch.tokens[start : start + MAX_BLOCK_QUERIES]
            if (
                queries + len(tokens) > MAX_BLOCK_QUERIES
                or len(block) == MAX_BLOCK_BRANCHES
                or queries >= ENOUGH_QUERIES
            ):
                yield block
                block, queries = [], 0
            block.append(Branch(branch.path[: branch.prefix_length + start + len(tokens)], tokens))
            queries += len(tokens)
    yield block
