"""Run a transformers model on a prefix tree, so that what sequences share is computed once.

Every distinct prefix is a node with a slot for its keys and values. The nodes go through the model as one flat row,
and attention lets each see only the slots on its own path. Queries are taken in small blocks, each against the slots
that its paths touch, so no mask is quadratic in the size of the batch. Training, prefill and decoding all use this.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rollbook.buffer.packing import shared_prefix

IMPLEMENTATION = "rollbook_tree"
BLOCK_QUERIES = 256
BLOCK_BRANCHES = 16

# Takes a layer's number and its new keys and values, and returns those of all slots. Shapes: [heads, slots, width].
Keep = Callable[[int, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Unsupported(Exception):
    """The model's attention does something that the tree does not reproduce."""


@dataclass(frozen=True)
class Branch:
    """The slots from the root to a node, of which the last `len(tokens)` are to be computed."""

    path: np.ndarray
    tokens: np.ndarray


def merge(sequences: Sequence[np.ndarray]) -> list[Branch]:
    """A branch for each sequence, whose slots are the nodes' places in the flat row. Sorted input shares most."""
    branches: list[Branch] = []
    nodes, path = 0, np.empty(0, np.int64)
    for index, sequence in enumerate(sequences):
        shared = shared_prefix(sequences[index - 1], sequence) if index else 0
        path = np.concatenate((path[:shared], np.arange(nodes, nodes + len(sequence) - shared)))
        branches.append(Branch(path, sequence[shared:]))
        nodes += len(sequence) - shared
    return branches


def decoder_of(model: Any) -> Any:
    """The part of a model between its embeddings and its output head."""
    return model.base_model if model.config.get_text_config() is model.config else model.get_decoder()


def hidden_states(
    model: Any, branches: Sequence[Branch], keep: Keep | None = None, inputs: dict[str, torch.Tensor] | None = None
) -> torch.Tensor:
    """The last hidden state of each node to be computed, one branch after another: [nodes, hidden].

    `inputs` are the decoder's arguments in place of the branches' tokens and positions.
    """
    device = model.device
    if inputs is None:
        arrays = {"input_ids": [each.tokens for each in branches], "position_ids": list(map(_positions, branches))}
        inputs = {name: torch.tensor(np.concatenate(own), device=device).long()[None] for name, own in arrays.items()}
    blocks = [_Block(block, device) for block in _blocks(branches)]
    output = decoder_of(model)(
        **inputs,
        attention_mask=torch.ones(1, 1, 1, 1, device=device),  # with four axes, the model builds no mask of its own
        use_cache=False,
        tree=(blocks, keep),
    )
    hidden: torch.Tensor = output.last_hidden_state[0]
    return hidden


class _Block:
    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        paths = np.concatenate([branch.path for branch in branches])
        slots, columns = np.unique(paths, return_inverse=True)
        on_path = np.zeros((len(branches), len(slots)), np.bool_)
        on_path[np.repeat(np.arange(len(branches)), [len(branch.path) for branch in branches]), columns] = True
        self._key_positions = np.empty(len(slots), np.int64)
        self._key_positions[columns] = np.concatenate([np.arange(len(branch.path)) for branch in branches])
        self._positions = np.concatenate([_positions(branch) for branch in branches])[:, None]
        on_path = on_path.repeat([len(branch.tokens) for branch in branches], axis=0)
        self._visible = on_path & (self._key_positions <= self._positions)
        self._masks: dict[int | None, torch.Tensor] = {}
        self.slots, self.size = torch.from_numpy(slots).to(device), len(self._positions)
        self.span = slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] + 1 == len(slots) else None

    def select(self, states: torch.Tensor) -> torch.Tensor:
        return (states[:, self.span] if self.span else states.index_select(1, self.slots))[None]

    def mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """Additive, and made once for all layers: autograd would keep a converted copy for each of them."""
        if window not in self._masks:
            visible = self._visible & (self._positions - self._key_positions < window) if window else self._visible
            self._masks[window] = torch.from_numpy(np.where(visible, 0, -np.inf)).to(self.slots.device, dtype)
        return self._masks[window]


def _positions(branch: Branch) -> np.ndarray:
    return np.arange(len(branch.path) - len(branch.tokens), len(branch.path))


def _blocks(branches: Sequence[Branch]) -> Iterator[list[Branch]]:
    block: list[Branch] = []
    size = 0
    for branch in branches:
        for start in range(0, len(branch.tokens), BLOCK_QUERIES):
            tokens = branch.tokens[start : start + BLOCK_QUERIES]
            if size + len(tokens) > BLOCK_QUERIES or len(block) == BLOCK_BRANCHES:
                yield block
                block, size = [], 0
            block.append(Branch(branch.path[: len(branch.path) - len(branch.tokens) + start + len(tokens)], tokens))
            size += len(tokens)
    yield block


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    tree: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    blocks, keep = tree
    window = _window(module, options)
    keys, values = keep(module.layer_idx, key[0], value[0]) if keep else (key[0], value[0])
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            queries,
            block.select(keys),
            block.select(values),
            attn_mask=block.mask(window, query.dtype),
            scale=options.get("scaling"),
            enable_gqa=query.shape[1] != key.shape[1],
        ).transpose(1, 2)
        for block, queries in zip(blocks, query.split([block.size for block in blocks], dim=2), strict=True)
    ]
    return torch.cat(outputs, dim=1), None


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """The layer's sliding window. A short probe cannot see one, so the layer and its config must agree on it."""
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise Unsupported(f"its attention uses {name}")
    config = module.config
    kinds = getattr(config, "layer_types", None)
    slides = kinds[module.layer_idx] == "sliding_attention" if kinds else True
    window: int | None = (getattr(config, "sliding_window", None) or None) if slides else None
    if (options.get("sliding_window") or None) != window:
        raise Unsupported("its layers do not report their sliding window")
    return window


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
