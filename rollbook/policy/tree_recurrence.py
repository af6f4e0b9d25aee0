"""Run Gated DeltaNet layers on a prefix tree. They carry a state from token to token, and cannot follow a mask.

The tree is cut into segments at its forks. A segment starts from the state in which its parent ended, so every node is
still computed once. The sequences ABC and ABDE give the segment AB, and then C and DE side by side in one batch.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollbook.policy.devices import to_device
from rollbook.policy.torch_fallbacks import torch_fallback
from rollbook.policy.tree_attention import Branch

START = -1  # the parent of a segment that starts a sequence
SMALLEST_CHUNK, LARGEST_CHUNK = 16, 64  # The delta rule works on chunks of tokens, and pads the last one.

DeltaNet = Any  # A model's Gated DeltaNet module. transformers has no base class for these.


class State(NamedTuple):
    """What one layer remembers of each of several sequences."""

    window: Tensor  # the convolution's last inputs: [sequences, kernel size - 1, channels]
    memory: Tensor  # the delta rule's matrices, in float32: [sequences, value heads, key_dim, value_dim]


class StateStore(Protocol):
    def read(self, layer: int, rows: Tensor) -> State:
        """Return a copy of these rows of a layer's states."""

    def write(self, layer: int, rows: Tensor, state: State) -> None: ...


class StateCache(NamedTuple):
    """The states that a forward pass resumes from and leaves behind. Each is the state after a slot's token."""

    store: StateStore
    reads: Mapping[int, int]  # from a slot to its row in the store
    writes: Mapping[int, int]  # A layer reads all its rows before it writes any, so a row may be in both.


@dataclass
class _Segment:
    parent: int  # the slot before its first node
    last_slot: int
    nodes: range  # its place in the flat sequence


class TreeRecurrence:
    """Computes the convolution and the delta rule of every recurrent layer in one forward pass."""

    def __init__(self, branches: Sequence[Branch], cache: StateCache | None, device: torch.device) -> None:
        self._cache = cache
        reads, writes = (cache.reads, cache.writes) if cache else ({}, {})
        segments = _cut_into_segments([branch for branch in branches if len(branch.tokens)], set(writes))
        self._is_decoding = len(segments) == len(writes) and all(
            len(segment.nodes) == 1 and segment.parent in reads and segment.last_slot in writes for segment in segments
        )
        read_slots = [segment.parent for segment in segments] if self._is_decoding else reads
        written_slots = [segment.last_slot for segment in segments] if self._is_decoding else writes
        self._read_rows = to_device(np.array([reads[slot] for slot in read_slots], np.int64), device)
        self._written_rows = to_device(np.array([writes[slot] for slot in written_slots], np.int64), device)

        self._batches = _batch_segments(segments, set(reads))
        node_count = segments[-1].nodes.stop
        grids = [_node_grid(batch, padding=node_count) for batch in self._batches]
        self._shapes = [grid.shape for grid in grids]
        self._lengths = [to_device((grid < node_count).sum(1), device) for grid in grids]
        padded_nodes = np.concatenate([grid.ravel() for grid in grids])
        self._padded_nodes = to_device(padded_nodes, device)
        self._node_order = to_device(np.argsort(padded_nodes)[:node_count], device)

    def __call__(self, module: DeltaNet, qkv: Tensor, gates: Tensor) -> Tensor:
        """Take the nodes' inputs [nodes, channels] and gates [nodes, 2, heads]. Return [nodes, heads, value_dim]."""
        cache, layer = self._cache, module.layer_idx
        if cache and self._is_decoding:  # This spares several copies of the states, which are large.
            state = cache.store.read(layer, self._read_rows)
            output, state = _advance(module, qkv[:, None], gates[:, None], None, state)
            cache.store.write(layer, self._written_rows, state)
            return output[:, 0]

        states = {START: _empty_state(module, qkv)}
        if cache and cache.reads:
            states.update(zip(cache.reads, _split(cache.store.read(layer, self._read_rows)), strict=True))
        outputs = []
        inputs = zip(self._pad_batches(qkv), self._pad_batches(gates), self._lengths, strict=True)
        for batch, batch_inputs in zip(self._batches, inputs, strict=True):
            output, state = _advance(module, *batch_inputs, _join([states[segment.parent] for segment in batch]))
            states.update(zip((segment.last_slot for segment in batch), _split(state), strict=True))
            outputs.append(output.flatten(0, 1))
        if cache and cache.writes:
            cache.store.write(layer, self._written_rows, _join([states[slot] for slot in cache.writes]))
        return torch.cat(outputs).index_select(0, self._node_order)

    def _pad_batches(self, by_node: Tensor) -> list[Tensor]:
        """Return each batch's rows as [segments, length, ...]. Gates of zero keep the padding out of the memory."""
        padded = torch.cat((by_node, torch.zeros_like(by_node[:1]))).index_select(0, self._padded_nodes)
        parts = padded.split([segments * length for segments, length in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]


def patch_module(module: DeltaNet) -> None:
    """Make the module follow the tree in a forward pass that has one. Other forward passes are not affected."""
    module.forward = functools.partial(_forward, module)


def _forward(
    module: DeltaNet, hidden_states: Tensor, *args: object, recurrence: TreeRecurrence | None = None, **kwargs: object
) -> object:
    if recurrence is None:
        return type(module).forward(module, hidden_states, *args, **kwargs)
    qkv, output_gate, strength, step_size = (tensor[0] for tensor in _project(module, hidden_states))
    log_decay = -module.A_log.float().exp() * functional.softplus(step_size.float() + module.dt_bias)
    with torch.autocast(qkv.device.type, enabled=False):  # Rounding errors would add up in the state.
        output = recurrence(module, qkv, torch.stack((log_decay, strength.float().sigmoid()), 1))
    output = module.norm(output.reshape(-1, module.head_v_dim), output_gate.reshape(-1, module.head_v_dim))
    return module.out_proj(output.view(1, len(qkv), -1))


def _project(module: DeltaNet, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the convolution's inputs, and the inputs of the output gate, the write strength and the decay."""
    if hasattr(module, "in_proj_qkv"):
        return module.in_proj_qkv(hidden), module.in_proj_z(hidden), module.in_proj_b(hidden), module.in_proj_a(hidden)
    # Qwen3-Next fuses the projections, and interleaves their heads.
    *qkv, z, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(hidden), module.in_proj_ba(hidden))
    return torch.cat([tensor.flatten(2) for tensor in qkv], -1), z, b, a


def _advance(
    module: DeltaNet, qkv: Tensor, gates: Tensor, lengths: Tensor | None, state: State
) -> tuple[Tensor, State]:
    """Run right-padded segments from `state`, which may be overwritten. Return their outputs and their last states."""
    convolved, window = _convolve(module, qkv, lengths, state.window)
    queries, keys, values = convolved.split([module.key_dim, module.key_dim, module.value_dim], -1)
    repeats = module.num_v_heads // module.num_k_heads
    queries, keys = (x.unflatten(-1, (module.num_k_heads, -1)).repeat_interleave(repeats, 2) for x in (queries, keys))
    values = values.unflatten(-1, (module.num_v_heads, -1))
    delta_rule = _delta_rule_step if qkv.shape[1] == 1 else _delta_rule_in_chunks
    output, memory = delta_rule(queries, keys, values, gates[:, :, 0], gates[:, :, 1], state.memory)
    return output, State(window, memory)


def _convolve(module: DeltaNet, qkv: Tensor, lengths: Tensor | None, window: Tensor) -> tuple[Tensor, Tensor]:
    """Return the causal convolution's activations, and the window after each segment. No `lengths` means no padding."""
    length, inputs = qkv.shape[1], torch.cat((window, qkv), 1)
    taps = module.conv1d.weight[:, 0].T.float().contiguous()  # [kernel size, channels]
    output = inputs[:, :length] * taps[0]
    for shift in range(1, len(taps)):
        output = output.addcmul(inputs[:, shift : shift + length], taps[shift])
    if lengths is None:
        window = inputs[:, length:]
    else:
        places = lengths[:, None] + torch.arange(window.shape[1], device=qkv.device)
        window = inputs.gather(1, places[:, :, None].expand_as(window))
    return functional.silu(output.to(qkv.dtype)), window


def _delta_rule_step(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, strength: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """Take one token of each sequence: decay the memory, move what the key recalls toward the value, and query it."""
    probes = torch.stack((queries[:, 0], keys[:, 0]), 2).float()  # [sequences, heads, 2, key_dim]
    probes = probes * (probes.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    query, key = probes.unbind(2)
    decay = log_decay[:, 0, :, None, None].exp()
    memory = memory * decay if torch.is_grad_enabled() else memory.mul_(decay)
    answer, recalled = (probes @ memory).unbind(2)  # One matmul serves both, since reading the memory is the cost.
    correction = (values[:, 0] - recalled) * strength[:, 0, :, None]
    output = (answer + (query * key).sum(-1, keepdim=True) * correction) * key.shape[-1] ** -0.5
    add_product = memory.addcmul if torch.is_grad_enabled() else memory.addcmul_
    return output[:, None].to(values.dtype), add_product(key[..., None], correction[..., None, :])


def _delta_rule_in_chunks(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, strength: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    suits_kernel = queries.is_cuda and queries.dtype != torch.float32
    delta_rule = torch_chunk_gated_delta_rule if suits_kernel else torch_fallback(torch_chunk_gated_delta_rule)
    output, memory = delta_rule(
        queries,
        keys,
        values,
        g=log_decay,
        beta=strength,
        chunk_size=min(_size_class(queries.shape[1]), LARGEST_CHUNK),
        initial_state=memory,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output, memory


def _empty_state(module: DeltaNet, qkv: Tensor) -> State:
    memory = qkv.new_zeros(1, module.num_v_heads, module.head_k_dim, module.head_v_dim, dtype=torch.float32)
    return State(qkv.new_zeros(1, module.conv_kernel_size - 1, qkv.shape[-1]), memory)


def _split(state: State) -> list[State]:
    return list(map(State, state.window.split(1), state.memory.split(1)))


def _join(states: Sequence[State]) -> State:
    return State(torch.cat([state.window for state in states]), torch.cat([state.memory for state in states]))


def _cut_into_segments(branches: Sequence[Branch], kept_slots: set[int]) -> list[_Segment]:
    """Cut the branches after each node that another branch continues from, or whose state must be kept."""
    parents = [int(branch.path[branch.prefix_length - 1]) if branch.prefix_length else START for branch in branches]
    cuts, segments, first_node = kept_slots | set(parents), [], 0
    for branch, parent in zip(branches, parents, strict=True):
        slots = branch.path[branch.prefix_length :].tolist()
        for end, slot in enumerate(slots, first_node + 1):
            if slot in cuts or slot == slots[-1]:
                segments.append(_Segment(parent, slot, range(first_node, end)))
                parent, first_node = slot, end
    return segments


def _batch_segments(segments: Sequence[_Segment], stored_slots: set[int]) -> list[list[_Segment]]:
    """Put segments of similar length in batches, parents first. Each runs as late as it can, so leaves run together."""
    heights: dict[int, int] = defaultdict(int)  # for a slot, the longest chain of segments that waits for its state
    batches = defaultdict(list)
    for segment in reversed(segments):  # A parent comes before its children in the flat sequence.
        height = heights[segment.last_slot]
        batches[height, _size_class(len(segment.nodes))].append(segment)
        if segment.parent not in stored_slots:
            heights[segment.parent] = max(heights[segment.parent], height + 1)
    return [batches[key] for key in sorted(batches, reverse=True)]


def _size_class(length: int) -> int:
    """Round a length up to a power of two. A single token is a class of its own, because it needs no chunk."""
    return 1 if length == 1 else max(SMALLEST_CHUNK, 1 << (length - 1).bit_length())


def _node_grid(batch: Sequence[_Segment], padding: int) -> np.ndarray:
    """Return the nodes of each segment as a right-padded row."""
    starts, stops = np.array([(segment.nodes.start, segment.nodes.stop) for segment in batch]).T[:, :, None]
    grid = starts + np.arange((stops - starts).max())
    return np.where(grid < stops, grid, padding)
