"""The Triton kernels behind `paged_attention`. With TRITON_INTERPRET=1 they run on a CPU, in float32 or float16.

One program serves all the query heads that share a KV head, for one sequence. A small batch would leave most of the GPU
idle, so each sequence's keys are then split, and the results are merged by their softmax sums (flash decoding).
"""

import functools

import torch
import triton
import triton.language as tl

MAX_SPLITS = 16
PROGRAMS_PER_MULTIPROCESSOR = 4
SMALLEST_TILE = 16  # `tl.dot` needs every dimension to be at least this large.


def run(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layer: torch.Tensor,
    batch: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    scale: float,
    window: int,
) -> torch.Tensor:
    rows, heads, head_dim = query.shape
    kv_heads = key.shape[1]
    splits = min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(_target_programs(query.device), rows * kv_heads)))
    sizes = attention_sizes(heads, kv_heads, head_dim, query.element_size(), splits)
    output = torch.empty_like(query)
    split_outputs = output if splits == 1 else query.new_empty(rows, heads, splits, head_dim, dtype=torch.float32)
    split_log_sums = query.new_empty(rows, heads, splits, dtype=torch.float32)
    slot_size = kv_heads * head_dim
    store_new_token[rows,](key, value, layer, *batch, slot_size, triton.next_power_of_2(slot_size))
    attend[rows, kv_heads, splits](query, layer, *batch, split_outputs, split_log_sums, scale, window, **sizes)
    if splits > 1:
        merge_splits[rows * heads,](split_outputs, split_log_sums, output, head_dim, sizes["DIM_TILE"], splits)
    return output


def attention_sizes(heads: int, kv_heads: int, head_dim: int, element_size: int, splits: int) -> dict[str, int]:
    """Return the constants of `attend`. A tile of keys aims at 16 KiB, so the pipeline fits any GPU's shared memory."""
    dim_tile = max(SMALLEST_TILE, triton.next_power_of_2(head_dim))
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "HEAD_DIM": head_dim,
        "SPLITS": splits,
        "GROUP_TILE": max(SMALLEST_TILE, triton.next_power_of_2(heads // kv_heads)),
        "DIM_TILE": dim_tile,
        "TOKEN_TILE": max(SMALLEST_TILE, min(64, 2**14 // (dim_tile * element_size))),
    }


@functools.cache
def _target_programs(device: torch.device) -> int:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
    return int(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors)


# Triton evaluates a kernel's annotations when it compiles, so only its own `tl.constexpr` appears in them.
@triton.jit
def _pointer(address, dtype):
    """Load a pointer. torch aligns its allocations, and saying so lets the compiler load 16 bytes at a time."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _pools(addresses, layer, dtype):
    key_address = addresses + 1 + 2 * tl.load(layer)
    return _pointer(key_address, dtype), _pointer(key_address + 1, dtype)


@triton.jit
def store_new_token(key, value, layer, addresses, starts, lengths, SLOT_SIZE: tl.constexpr, SLOT_TILE: tl.constexpr):
    row = tl.program_id(0)
    length = tl.load(lengths + row)
    if length > 0:
        key_pool, value_pool = _pools(addresses, layer, key.dtype.element_ty)
        slot = tl.load(_pointer(addresses, tl.int32) + tl.load(starts + row) + length - 1).to(tl.int64)
        elements = tl.arange(0, SLOT_TILE)
        inside = elements < SLOT_SIZE
        tl.store(key_pool + slot * SLOT_SIZE + elements, tl.load(key + row * SLOT_SIZE + elements, inside), inside)
        tl.store(value_pool + slot * SLOT_SIZE + elements, tl.load(value + row * SLOT_SIZE + elements, inside), inside)


@triton.jit
def attend(
    query,
    layer,
    addresses,
    starts,
    lengths,
    split_outputs,
    split_log_sums,
    scale,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
):
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_pool, value_pool = _pools(addresses, layer, query.dtype.element_ty)
    pages = _pointer(addresses, tl.int32) + tl.load(starts + row)
    length = tl.load(lengths + row).to(tl.int32)
    window_start = tl.maximum(length - window, 0)
    split_length = tl.cdiv(tl.cdiv(length - window_start, SPLITS), TOKEN_TILE) * TOKEN_TILE
    begin = window_start + split * split_length
    end = tl.minimum(begin + split_length, length)

    group_heads, dims = tl.arange(0, GROUP_TILE), tl.arange(0, DIM_TILE)
    heads = (row * KV_HEADS + kv_head) * GROUP + group_heads
    is_query = (group_heads < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    queries = tl.load(query + heads[:, None] * HEAD_DIM + dims[None, :], is_query, 0.0)

    # The softmax is computed online. Starting from a finite maximum keeps a split with no tokens free of NaN.
    max_score = tl.full([GROUP_TILE], -1e30, tl.float32)
    denominator = tl.zeros([GROUP_TILE], tl.float32)
    numerator = tl.zeros([GROUP_TILE, DIM_TILE], tl.float32)
    for tile_start in range(begin, end, TOKEN_TILE):
        positions = tile_start + tl.arange(0, TOKEN_TILE)
        is_token = positions < end
        slots = tl.load(pages + positions, is_token, 0).to(tl.int64)
        elements = (slots[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims[None, :]
        is_element = is_token[:, None] & (dims < HEAD_DIM)[None, :]
        keys = tl.load(key_pool + elements, is_element, 0.0)
        values = tl.load(value_pool + elements, is_element, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(is_token[None, :], scores, -1e30)
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp(max_score - new_max_score)
        weights = tl.exp(scores - new_max_score[:, None])
        denominator = denominator * rescale + tl.sum(weights, 1)
        numerator = numerator * rescale[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        max_score = new_max_score

    denominator = tl.maximum(denominator, 1e-30)
    output = (numerator / denominator[:, None]).to(split_outputs.dtype.element_ty)
    tl.store(split_outputs + (heads[:, None] * SPLITS + split) * HEAD_DIM + dims[None, :], output, is_query)
    if SPLITS > 1:
        tl.store(split_log_sums + heads * SPLITS + split, max_score + tl.log(denominator), group_heads < GROUP)


@triton.jit
def merge_splits(
    split_outputs, split_log_sums, output, HEAD_DIM: tl.constexpr, DIM_TILE: tl.constexpr, SPLITS: tl.constexpr
):
    head, dims = tl.program_id(0), tl.arange(0, DIM_TILE)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    log_sums = tl.load(split_log_sums + splits)
    shares = tl.exp(log_sums - tl.max(log_sums, 0))
    outputs = tl.load(split_outputs + splits[:, None] * HEAD_DIM + dims[None, :], (dims < HEAD_DIM)[None, :], 0.0)
    merged = tl.sum(outputs * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + head * HEAD_DIM + dims, merged.to(output.dtype.element_ty), dims < HEAD_DIM)
