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

log = logging.getLogger(__name__)

BLOCK_QUERIES = 256
BLOCK_BRANCHES = 8
ENOUGH_QUERIES = 64  # another branch would only add keys that most of the block cannot see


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

    def __init__(self, branches: Sequence[Branch]) -> None:
        self._branches = _chained(branches)
        self._way: Packed | Blocked | None = None

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        """From [heads, nodes, width] and twice [heads, slots, width] to [nodes, heads, width]."""
        queries, keys = queries.to(values.dtype), keys.to(values.dtype)  # under autocast, RoPE leaves them in float32
        if self._way is None:
            packs = queries.is_cuda and can_pack(queries.device, values.dtype, queries.shape[-1], values.shape[-1])
            self._way = (Packed if packs else Blocked)(self._branches, queries.device)
        return self._way(queries, keys, values, window, scale)


class Packed:
    """Each branch's queries beside a copy of its path. The kernel aligns the causal mask at their ends."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self.slots = torch.from_numpy(np.concatenate([branch.path for branch in branches])).to(device)
        lengths = [len(branch.tokens) for branch in branches], [len(branch.path) for branch in branches]
        self.starts = [torch.tensor(np.cumsum([0, *own]), dtype=torch.int32, device=device) for own in lengths]
        self.longest = [max(own) for own in lengths]

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        from torch.nn.attention import varlen

        keys, values = (each.transpose(0, 1).index_select(0, self.slots) for each in (keys, values))
        flags = varlen.varlen_attn.__kwdefaults__ or {}
        grouped = {"enable_gqa": True} if "enable_gqa" in flags else {}  # torch 2.11 has no such flag
        arguments = (queries.transpose(0, 1).contiguous(), keys, values, *self.starts, *self.longest)
        reach = (window - 1 if window else -1, 0)
        output: torch.Tensor = varlen.varlen_attn(*arguments, scale=scale, window_size=reach, **grouped)  # type: ignore
        return output


class Blocked:
    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self._blocks = [_Block(block, device) for block in _blocks(branches)]

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        """In a small block, the heads that share their keys go in as one run of queries, for larger products."""
        outputs = []
        for block, own in zip(self._blocks, queries.split([block.size for block in self._blocks], 1), strict=True):
            sharing = len(queries) // len(keys) if block.size < 2 * ENOUGH_QUERIES else 1
            output = torch.nn.functional.scaled_dot_product_attention(
                own.reshape(1, len(queries) // sharing, sharing * block.size, -1),
                block.select(keys),
                block.select(values),
                attn_mask=block.mask(window, queries.dtype, sharing),
                scale=scale,
                enable_gqa=len(queries) != sharing * len(keys),
            )
            outputs.append(output.reshape(len(queries), block.size, -1).transpose(0, 1))
        return torch.cat(outputs)


@functools.cache
def can_pack(device: torch.device, dtype: torch.dtype, width: int, value_width: int) -> bool:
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
                outputs = (way(branches, device)(queries, keys, values, window, None) for way in (Packed, Blocked))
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
        self.slots, self.size = torch.from_numpy(slots).to(device), len(self._positions)
        self.span = slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] + 1 == len(slots) else None

    def select(self, states: torch.Tensor) -> torch.Tensor:
        by_slot = states.transpose(0, 1)  # as they lie in memory
        return (by_slot[self.span] if self.span else by_slot.index_select(0, self.slots)).transpose(0, 1)[None]

    def mask(self, window: int | None, dtype: torch.dtype, repeats: int) -> torch.Tensor:
        """Additive, and made once for all layers: autograd would keep a converted copy for each of them."""
        if (window, repeats) not in self._masks:
            visible = self._visible & (self._positions - self._key_positions < window) if window else self._visible
            mask = torch.from_numpy(np.where(visible, np.float32(0), -np.inf)).to(self.slots.device, dtype)
            self._masks[window, repeats] = mask.repeat(repeats, 1)
        return self._masks[window, repeats]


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
