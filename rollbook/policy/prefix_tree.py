"""Split a batch's sequences into passes of about so many computed tokens.

Run a transformers model on a prefix tree, so that what sequences share is computed once.

Every distinct prefix is a node with a slot for its keys and values. The nodes go through the model as one flat row,
and attention lets each see only the slots on its own path. Training, prefill and decoding all use this.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface, GradientCheckpointingLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rollbook.experience import Experience
from rollbook.policy.devices import to_device
from rollbook.policy.tree_attention import Attention, Branch
from rollbook.utils.token_arrays import shared_prefix

IMPLEMENTATION = "rollbook_tree"

# Takes a layer's number and its new keys and values, and returns those of all slots. Shapes: [heads, slots, width].
Keep = Callable[[int, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Unsupported(Exception):
    """The model's attention does something that the tree does not reproduce."""


def merge(sequences: Sequence[np.ndarray]) -> list[Branch]:
    """A branch for each sequence, whose slots are the nodes' places in the flat row. Sorted input shares most."""
    branches: list[Branch] = []
    nodes, path = 0, np.empty(0, np.int64)
    for index, sequence in enumerate(sequences):
        shared = shared_prefix(sequences[index - 1], sequence) if index else 0
        continues = bool(branches) and shared == len(branches[-1].path)
        if not continues or len(sequence) > len(path):  # Spare capacity lets an episode's turns share one array.
            path = np.concatenate((path[:shared], np.empty((1 + continues) * len(sequence) - shared, np.int64)))
        path[shared : len(sequence)] = np.arange(nodes, nodes + len(sequence) - shared)
        branches.append(Branch(path[: len(sequence)], sequence[shared:].copy()))
        nodes += len(sequence) - shared
    return branches


def decoder_of(model: Any) -> Any:
    """The part of a model between its embeddings and its output head."""
    return model.base_model if model.config.get_text_config() is model.config else model.get_decoder()


def layers_of(model: Any) -> list[Any]:
    """Return the text decoder's layers."""
    return [module for module in decoder_of(model).modules() if isinstance(module, GradientCheckpointingLayer)]


def hidden_states(
    model: Any,
    branches: Sequence[Branch],
    keep: Keep | None = None,
    inputs: dict[str, torch.Tensor] | None = None,
    may_pack: bool = True,
) -> torch.Tensor:
    """The last hidden state of each node to be computed, one branch after another: [nodes, hidden].

    `inputs` are the decoder's arguments in place of the branches' tokens and positions.
    """
    device = model.device
    if inputs is None:
        arrays = {"input_ids": [each.tokens for each in branches], "position_ids": [b.positions for b in branches]}
        inputs = {name: to_device(np.concatenate(ids), device).long()[None] for name, ids in arrays.items()}
    output = decoder_of(model)(
        **inputs,
        attention_mask=torch.ones(1, 1, 1, 1, device=device),  # with four axes, the model builds no mask of its own
        use_cache=False,
        tree=(Attention(branches, may_pack), keep),
    )
    hidden: torch.Tensor = output.last_hidden_state[0]
    return hidden


def window_of(attention: Any) -> int | None:
    """A layer's sliding window, by its config."""
    kinds = getattr(attention.config, "layer_types", None)
    slides = kinds[attention.layer_idx] == "sliding_attention" if kinds else True
    return (getattr(attention.config, "sliding_window", None) or None) if slides else None


def attend(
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
    attention, keep = tree
    window = _window(module, options)
    keys, values = keep(module.layer_idx, key[0], value[0]) if keep else (key[0], value[0])
    return attention(query[0], keys, values, window, options.get("scaling"))[None], None


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """The layer's sliding window. A short probe cannot see one, so the layer and its config must agree on it."""
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise Unsupported(f"its attention uses {name}")
    if (options.get("sliding_window") or None) != (window := window_of(module)):
        raise Unsupported("its layers do not report their sliding window")
    return window


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def tree_order(contexts: Sequence[np.ndarray]) -> list[int]:
    """Any order of the bytes puts sequences with a common prefix side by side.

    They are compared in pairs, because sort keys would hold a copy of every turn's context at once.
    """

    def compare(left: int, right: int) -> int:
        first, second = contexts[left].tobytes(), contexts[right].tobytes()
        return (first > second) - (first < second)

    return sorted(range(len(contexts)), key=functools.cmp_to_key(compare))


def split_by_tree_nodes(contexts: Sequence[np.ndarray], budget: int) -> list[list[int]]:
    """A sequence goes with the one that extends it, at no cost. So a long episode is one pass, not one a turn."""
    order = tree_order(contexts)
    batches: list[list[int]] = []
    riders: list[int] = []
    cost = 0
    for position, following in zip(order, [*order[1:], None], strict=True):
        context = contexts[position]
        riders.append(position)
        if following is not None and shared_prefix(context, contexts[following]) == len(context):
            continue
        cost += len(context) - (shared_prefix(contexts[batches[-1][-1]], context) if batches else 0)
        if not batches or cost > budget:
            batches.append([])
            cost = len(context)
        batches[-1] += riders
        riders = []
    return batches


def split_by_padded_tokens(
    records: Sequence[Experience], contexts: Sequence[np.ndarray], budget: int
) -> list[list[int]]:
    """Sequences of like length go together. One with images or video goes alone."""
    texts = sorted((p for p, record in enumerate(records) if not record.inputs), key=lambda p: len(contexts[p]))
    batches: list[list[int]] = []
    for position in texts:
        if not batches or len(contexts[position]) * (len(batches[-1]) + 1) > budget:
            batches.append([])
        batches[-1].append(position)
    return batches + [[position] for position, record in enumerate(records) if record.inputs]
