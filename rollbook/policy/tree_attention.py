"""Attention in which each node of a prefix tree sees the slots on its own path. Neither way has a quadratic mask.

In half precision on CUDA, the branches are packed end to end for FlashAttention, which needs no mask at all. Elsewhere
queries go in small blocks, each with a mask over the slots that its paths touch.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from rollbook.policy.devices import to_device

log = logging.getLogger(__name__)

BLOCK_QUERIES = 256
BLOCK_BRANCHES = 8
ENOUGH_QUERIES = 64  # another branch would only add keys that most of the block cannot see
MOST_PADDED = 1.4  # beyond it, the padding of a stack costs more than its one call saves


@dataclass(frozen=True)
class Branch:
    """The slots from the root to a node, of which the last `len(tokens)` are to be computed."""

    path: np.ndarray
    tokens: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.path) - len(self.tokens), len(self.path))


class Attention:
    """For one pass through the model. What it works out for the first layer serves them all."""

    def __init__(self, branches: Sequence[Branch], may_pack: bool = True) -> None:
        self._branches, self._may_pack = _chained(branches), may_pack
        self._way: VarlenAttention | BlockMaskAttention | BatchedDecodeAttention | None = None

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        """From [heads, nodes, width] and twice [heads, slots, width] to [nodes, heads, width]."""
        queries, keys = queries.to(values.dtype), keys.to(values.dtype)  # under autocast, RoPE leaves them in float32
        if self._way is None:
            packs = self._may_pack and _suits_packing(queries, values)
            self._way = (VarlenAttention if packs else _masked)(self._branches, queries.device)
        return self._way(queries, keys, values, window, scale)


class VarlenAttention:
    """Each branch's queries beside a copy of its path. The kernel aligns the causal mask at their ends."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self.slots = to_device(np.concatenate([branch.path for branch in branches]), device)
        lengths = [len(branch.tokens) for branch in branches], [len(branch.path) for branch in branches]
        self.starts = [to_device(np.cumsum([0, *own], dtype=np.int32), device) for own in lengths]
        self.longest = [max(own) for own in lengths]

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        from torch.nn.attention import varlen

        keys, values = (_gathered(each, self.slots) for each in (keys, values))
        flags = varlen.varlen_attn.__kwdefaults__ or {}
        grouped = {"enable_gqa": True} if "enable_gqa" in flags else {}  # torch 2.11 has no such flag
        arguments = (queries.transpose(0, 1).contiguous(), keys, values, *self.starts, *self.longest)
        reach = (window - 1 if window else -1, 0)
        output: torch.Tensor = varlen.varlen_attn(*arguments, scale=scale, window_size=reach, **grouped)  # type: ignore
        return output


class BlockMaskAttention:
    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self.blocks = [_Block(block, device) for block in _blocks(branches)]

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        """In a small block, the heads that share their keys go in as one run of queries, for larger products."""
        outputs = []
        for block, own in zip(self.blocks, queries.split([block.size for block in self.blocks], 1), strict=True):
            sharing = len(queries) // len(keys) if block.size < 2 * ENOUGH_QUERIES else 1
            output = functional.scaled_dot_product_attention(
                own.reshape(1, len(queries) // sharing, sharing * block.size, -1),
                block.select(keys),
                block.select(values),
                attn_mask=block.mask(window, queries.dtype, sharing),
                scale=scale,
                enable_gqa=len(queries) != sharing * len(keys),
            )
            outputs.append(output.reshape(len(queries), block.size, -1).transpose(0, 1))
        return torch.cat(outputs)


class BatchedDecodeAttention:
    """Blocks padded to one size, for one call of the kernel. In decoding, each is too small to share among threads."""

    def __init__(self, blocks: Sequence["_Block"]) -> None:
        self._blocks, self._size = blocks, blocks[0].size
        self._width = max(len(block.slots) for block in blocks)
        self._slots = torch.cat([each for b in blocks for each in (b.slots, b.slots[:1].repeat(self._spare(b)))])
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        (heads, count, _), blocks, sharing = queries.shape, len(self._blocks), len(queries) // len(keys)
        by_block = functional.pad(queries, (0, 0, 0, -count % self._size)).unflatten(1, (blocks, -1)).transpose(0, 1)
        gathered = (_gathered(each, self._slots) for each in (keys, values))
        keys, values = (each.unflatten(0, (blocks, -1)).transpose(1, 2) for each in gathered)
        if (window, sharing) not in self._masks:
            masks = [self._mask(block, window, queries.dtype) for block in self._blocks]
            self._masks[window, sharing] = torch.stack(masks)[:, None].repeat(1, 1, sharing, 1)
        own = by_block.reshape(blocks, heads // sharing, sharing * self._size, -1)
        output = functional.scaled_dot_product_attention(own, keys, values, self._masks[window, sharing], scale=scale)
        return output.reshape(blocks, heads, self._size, -1).transpose(1, 2).flatten(0, 1)[:count]

    def _spare(self, block: "_Block") -> int:
        return self._width - len(block.slots)

    def _mask(self, block: "_Block", window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """No query sees a spare slot. A spare query sees all, and is dropped."""
        wide = functional.pad(block.mask(window, dtype, 1), (0, self._spare(block)), value=-np.inf)
        return functional.pad(wide, (0, 0, 0, self._size - block.size))


def _suits_packing(queries: torch.Tensor, values: torch.Tensor) -> bool:
    return queries.is_cuda and varlen_supported(queries.device, values.dtype, queries.shape[-1], values.shape[-1])


def _masked(branches: Sequence[Branch], device: torch.device) -> BlockMaskAttention | BatchedDecodeAttention:
    blocked = BlockMaskAttention(branches, device)
    widths = [len(block.slots) for block in blocked.blocks]
    is_decoding = all(len(branch.tokens) == 1 for branch in branches)
    stacks = is_decoding and len(widths) > 1 and max(widths) * len(widths) < MOST_PADDED * sum(widths)
    return BatchedDecodeAttention(blocked.blocks) if stacks else blocked


@functools.cache
def varlen_supported(device: torch.device, dtype: torch.dtype, width: int, value_width: int) -> bool:
    """Which kernel serves a call depends on the GPU and on torch's release, so it is tried against the blocks."""
    if dtype == torch.float32 or width != value_width:
        return False
    paths = [range(9), [0, 1, 2, 9, 10, 11], [0, 1, 2, 9, 12]]
    branches = [Branch(np.array(path), np.zeros(count)) for path, count in zip(paths, (9, 3, 1), strict=True)]
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
        made = (torch.randn(heads, 13, width, generator=generator).to(device, dtype) for heads in (4, 2, 2))
        queries, keys, values = given = [each.requires_grad_() for each in made]
        try:
            for window in (None, 3):
                outputs = (
                    way(branches, device)(queries, keys, values, window, None)
                    for way in (VarlenAttention, BlockMaskAttention)
                )
                found, expected = ([each, *torch.autograd.grad(each.sin().sum(), given)] for each in outputs)
                torch.testing.assert_close(found, expected, atol=0.1, rtol=0.1)
        except Exception as error:
            log.warning("attention goes in masked blocks, since torch's packed kernel fails here: %.200s", error)
            return False
    return True


class _Block:
    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        paths = np.concatenate([branch.path for branch in branches])
        slots, columns = np.unique(paths, return_inverse=True)
        on_path = np.zeros((len(branches), len(slots)), np.bool_)
        on_path[np.repeat(np.arange(len(branches)), [len(branch.path) for branch in branches]), columns] = True
        self._key_positions = np.empty(len(slots), np.int64)
        self._key_positions[columns] = np.concatenate([np.arange(len(branch.path)) for branch in branches])
        self._positions = np.concatenate([branch.positions for branch in branches])[:, None]
        on_path = on_path.repeat([len(branch.tokens) for branch in branches], axis=0)
        self._visible = on_path & (self._key_positions <= self._positions)
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}
        self.slots, self.size = to_device(slots, device), len(self._positions)
        self.span = slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] + 1 == len(slots) else None

    def select(self, states: torch.Tensor) -> torch.Tensor:
        return (states[:, self.span] if self.span else _gathered(states, self.slots).transpose(0, 1))[None]

    def mask(self, window: int | None, dtype: torch.dtype, repeats: int) -> torch.Tensor:
        """Additive, and made once for all layers: autograd would keep a converted copy for each of them."""
        if (window, repeats) not in self._masks:
            visible = self._visible & (self._positions - self._key_positions < window) if window else self._visible
            mask = to_device(np.where(visible, np.float32(0), -np.inf), self.slots.device).to(dtype)
            self._masks[window, repeats] = mask.repeat(repeats, 1)
        return self._masks[window, repeats]


def _gathered(states: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """From [heads, all slots, width] to [slots, heads, width], which is how they lie in memory."""
    return states.transpose(0, 1).index_select(0, slots)


def _chained(branches: Sequence[Branch]) -> list[Branch]:
    """Without those that have nothing to compute. One that carries on from the one before, as a turn does, joins it."""
    chained: list[Branch] = []
    for branch in (each for each in branches if len(each.tokens)):
        known = len(branch.path) - len(branch.tokens)
        if chained and known and branch.path[known - 1] == chained[-1].path[-1]:
            chained[-1] = Branch(branch.path, np.concatenate((chained[-1].tokens, branch.tokens)))
        else:
            chained.append(branch)
    return chained


def _blocks(branches: Sequence[Branch]) -> Iterator[list[Branch]]:
    block: list[Branch] = []
    size = 0
    for branch in branches:
        for start in range(0, len(branch.tokens), BLOCK_QUERIES):
            tokens = branch.tokens[start : start + BLOCK_QUERIES]
            if size + len(tokens) > BLOCK_QUERIES or len(block) == BLOCK_BRANCHES or size >= ENOUGH_QUERIES:
                yield block
                block, size = [], 0
            block.append(Branch(branch.path[: len(branch.path) - len(branch.tokens) + start + len(tokens)], tokens))
            size += len(tokens)
    yield block


def _same(tensor: torch.Tensor) -> torch.Tensor:
    """As a hook, it keeps the trial out of a gradient checkpoint that may be recording."""
    return tensor
