"""Run a transformers model on a prefix tree, so that a prefix that several sequences share is computed once.

Every distinct prefix is a node, which has a slot for the keys and values of its last token. The nodes go through the
model as one flat sequence, and attention lets each node see only the slots on its path from the root. Training, prefill
and decoding all work this way. For example, the sequences ABC and ABD become the flat sequence ABCD and two branches:

    Branch(path=[0, 1, 2], tokens=[A, B, C])
    Branch(path=[0, 1, 3], tokens=[D])

The functions at the end of this file split a batch into micro-batches, with or without the tree.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface, GradientCheckpointingLayer, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rollbook.experience import Experience
from rollbook.policy.devices import to_device
from rollbook.policy.tree_attention import Branch, KVCacheWrite, ScoreChanges, TreeAttention
from rollbook.policy.tree_recurrence import TreeRecurrence
from rollbook.utils.token_arrays import shared_prefix

IMPLEMENTATION = "rollbook_tree"  # the name under which transformers knows tree attention

AttentionLayer = Any  # A model's attention module. transformers has no base class for these.


class UnsupportedAttention(Exception):
    """The model's attention does something that tree attention does not reproduce."""


def merge(sequences: Sequence[np.ndarray]) -> list[Branch]:
    """Build the tree, and return one branch for each sequence. A node's slot is its index in the flat sequence.

    A sequence shares nodes only with the one before it, so the sequences should be in `tree_order`.
    """
    branches: list[Branch] = []
    node_count, path = 0, np.empty(0, np.int64)
    for index, sequence in enumerate(sequences):
        shared = shared_prefix(sequences[index - 1], sequence) if index else 0
        extends_previous = bool(branches) and shared == len(branches[-1].path)
        if not extends_previous or len(sequence) > len(path):
            # Spare capacity lets the paths of an episode's turns be views of one array.
            capacity = 2 * len(sequence) if extends_previous else len(sequence)
            path = np.concatenate((path[:shared], np.empty(capacity - shared, np.int64)))
        path[shared : len(sequence)] = np.arange(node_count, node_count + len(sequence) - shared)
        branches.append(Branch(path[: len(sequence)], sequence[shared:].copy()))
        node_count += len(sequence) - shared
    return branches


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the text decoder, which is the model without its output head and without a vision tower."""
    return model.base_model if model.config.get_text_config() is model.config else model.get_decoder()


def layers_of(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    """Return the text decoder's layers."""
    return [module for module in decoder_of(model).modules() if isinstance(module, GradientCheckpointingLayer)]


def hidden_states(
    model: PreTrainedModel,
    branches: Sequence[Branch],
    write_cache: KVCacheWrite | None = None,
    inputs: dict[str, torch.Tensor] | None = None,
    allow_varlen: bool = True,
    recurrence: TreeRecurrence | None = None,
) -> torch.Tensor:
    """Run the text decoder on the branches' tokens, and return their last hidden states in order: [nodes, hidden].

    With images, the caller passes embeddings and position ids as `inputs`, and they replace the tokens and positions.
    A model with recurrent layers needs a `recurrence` for the same branches.
    """
    if inputs is None:
        tokens = np.concatenate([branch.tokens for branch in branches])
        positions = np.concatenate([branch.positions for branch in branches])
        arrays = {"input_ids": tokens, "position_ids": positions}
        inputs = {name: to_device(array, model.device).long()[None] for name, array in arrays.items()}
    output = decoder_of(model)(
        **inputs,
        attention_mask=torch.ones(1, 1, 1, 1, device=model.device),  # Given a 4D mask, the model builds none itself.
        use_cache=False,
        tree=TreeAttention(branches, write_cache, allow_varlen),
        **({"recurrence": recurrence} if recurrence else {}),
    )
    return output.last_hidden_state[0]


def sliding_window_of(attention: AttentionLayer) -> int | None:
    """Return the sliding window that the model's config gives this attention layer, or None for full attention."""
    layer_types = getattr(attention.config, "layer_types", None)
    if layer_types and layer_types[attention.layer_idx] != "sliding_attention":
        return None
    return getattr(attention.config, "sliding_window", None) or None


def attend(
    module: AttentionLayer,
    query: torch.Tensor,  # [1, heads, nodes, head_dim]
    key: torch.Tensor,  # [1, kv_heads, nodes, head_dim]
    value: torch.Tensor,
    mask: torch.Tensor | None,
    tree: TreeAttention | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Compute one layer's attention when transformers calls for it. Without a `tree`, this is ordinary attention."""
    softcap, sinks = kwargs.get("softcap"), kwargs.get("s_aux")
    changes = None if softcap is None and sinks is None else ScoreChanges(softcap, sinks)
    if tree is None:
        return (_eager_attention if changes else sdpa_attention_forward)(module, query, key, value, mask, **kwargs)
    if kwargs.get("position_bias") is not None:
        raise UnsupportedAttention("its attention uses position_bias")
    # The start-up probe is too short to reveal a wrong window, so the layer and its config must agree on it.
    window = sliding_window_of(module)
    if (kwargs.get("sliding_window") or None) != window:
        raise UnsupportedAttention("its layers do not report their sliding window")
    layer = getattr(module, "layer_idx", 0)  # Only the KV cache needs it, and not every architecture has it.
    return tree(layer, query[0], key[0], value[0], window, kwargs.get("scaling"), changes)[None], None


def _eager_attention(
    module: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Call the model's own attention function, given SDPA's kind of mask. SDPA would ignore soft caps and sinks."""
    if mask is None:  # This stands for a causal mask.
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    additive_mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
    eager_attention = sys.modules[type(module).__module__].eager_attention_forward
    return eager_attention(module, query, key, value, additive_mask, **kwargs)[0], None


def register_attention(name: str, function: Callable[..., tuple[torch.Tensor, None]]) -> None:
    """Make `function` available to every transformers model as the attention implementation `name`."""
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, sdpa_mask)


register_attention(IMPLEMENTATION, attend)


def tree_order(contexts: Sequence[np.ndarray]) -> list[int]:
    """Return the contexts' indices in an order that puts contexts with a common prefix next to each other.

    Sorting by bytes does that. Pairs are compared, because sort keys would hold a copy of every context at once.
    """

    def compare(left: int, right: int) -> int:
        left_bytes, right_bytes = contexts[left].tobytes(), contexts[right].tobytes()
        return (left_bytes > right_bytes) - (left_bytes < right_bytes)

    return sorted(range(len(contexts)), key=functools.cmp_to_key(compare))


def split_by_tree_nodes(contexts: Sequence[np.ndarray], budget: int) -> list[list[int]]:
    """Split the contexts' indices into micro-batches whose prefix trees have at most `budget` nodes, where possible.

    A context that is a prefix of another adds no nodes, so it always goes with that one. All the turns of a long
    episode therefore share one micro-batch.
    """
    order = tree_order(contexts)
    batches: list[list[int]] = []
    chain: list[int] = []  # Each of these contexts is a prefix of the next one.
    node_count = 0
    for index, next_index in zip(order, [*order[1:], None], strict=True):
        context = contexts[index]
        chain.append(index)
        if next_index is not None and shared_prefix(context, contexts[next_index]) == len(context):
            continue
        node_count += len(context) - (shared_prefix(contexts[batches[-1][-1]], context) if batches else 0)
        if not batches or node_count > budget:
            batches.append([])
            node_count = len(context)
        batches[-1] += chain
        chain = []
    return batches


def split_by_padded_tokens(
    records: Sequence[Experience], contexts: Sequence[np.ndarray], budget: int
) -> list[list[int]]:
    """Split the records' indices into micro-batches of at most `budget` tokens with padding, where possible.

    Records of similar length go together. A record with images or video gets a micro-batch of its own.
    """
    text_only = [index for index, record in enumerate(records) if not record.inputs]
    batches: list[list[int]] = []
    for index in sorted(text_only, key=lambda index: len(contexts[index])):
        if not batches or len(contexts[index]) * (len(batches[-1]) + 1) > budget:
            batches.append([])
        batches[-1].append(index)
    return batches + [[index] for index, record in enumerate(records) if record.inputs]
