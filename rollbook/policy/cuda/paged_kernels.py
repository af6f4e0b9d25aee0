"""The Triton kernels behind `paged_attention`. With TRITON_INTERPRET=1 they run on a CPU, in float32 or float16.

One program serves all the query heads that share a KV head, for one sequence. A small batch would leave most of the GPU
idle, so each sequence is then cut into parts, whose results are merged by their softmax denominators (flash decoding).
"""

import functools

import torch
import triton
import triton.language as tl

MAX_PARTS = 16
PROGRAMS_PER_MULTIPROCESSOR = 4
SMALLEST_TILE = 16  # `tl.dot` takes no shorter side.


def run(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layer: torch.Tensor,
    batch: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    scale: float,
    window: int,
) -> torch.Tensor:
    (rows, heads, head_dim), kv_heads = query.shape, key.shape[1]
    parts = min(MAX_PARTS, triton.next_power_of_2(triton.cdiv(_programs(query.device), rows * kv_heads)))
    sizes = attention_sizes(heads, kv_heads, head_dim, query.element_size(), parts)
    output = torch.empty_like(query)
    part_outputs = output if parts == 1 else query.new_empty(rows, heads, parts, head_dim, dtype=torch.float32)
    part_log_sums = query.new_empty(rows, heads, parts, dtype=torch.float32)
    slot_size = kv_heads * head_dim
    store_new_token[rows,](key, value, layer, *batch, slot_size, triton.next_power_of_2(slot_size))
    attend[rows, kv_heads, parts](query, layer, *batch, part_outputs, part_log_sums, scale, window, **sizes)
    if parts > 1:
        merge_parts[rows * heads,](part_outputs, part_log_sums, output, head_dim, sizes["DIM_TILE"], parts)
    return output


def attention_sizes(heads: int, kv_heads: int, head_dim: int, element_size: int, parts: int) -> dict[str, int]:
    """A tile of keys takes 16 KiB where it can, so that the pipeline's stages fit any GPU's shared memory."""
    dim_tile = max(SMALLEST_TILE, triton.next_power_of_2(head_dim))
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "HEAD_DIM": head_dim,
        "PARTS": parts,
        "GROUP_TILE": max(SMALLEST_TILE, triton.next_power_of_2(heads // kv_heads)),
        "DIM_TILE": dim_tile,
        "TOKEN_TILE": max(SMALLEST_TILE, min(64, 2**14 // (dim_tile * element_size))),
    }


@functools.cache
def _programs(device: torch.device) -> int:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
    return int(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors)


# Triton evaluates a kernel's annotations when it compiles, so only its own `tl.constexpr` appears in them.
@triton.jit
def _pointer(address, dtype):
    """torch aligns what it allocates. Told so, the compiler loads 16 bytes at a time."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _pools(addresses, layer, dtype):
    first = addresses + 1 + 2 * tl.load(layer)
    return _pointer(first, dtype), _pointer(first + 1, dtype)


@triton.jit
def store_new_token(
    key,
    value,
    layer,
    addresses,
    starts,
    lengths,
    SLOT_SIZE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
):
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
    part_outputs,
    part_log_sums,
    scale,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
):
    row, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_pool, value_pool = _pools(addresses, layer, query.dtype.element_ty)
    pages = _pointer(addresses, tl.int32) + tl.load(starts + row)
    length = tl.load(lengths + row).to(tl.int32)
    oldest = tl.maximum(length - window, 0)
    part_length = tl.cdiv(tl.cdiv(length - oldest, PARTS), TOKEN_TILE) * TOKEN_TILE
    begin = oldest + part * part_length
    end = tl.minimum(begin + part_length, length)

    members, dims = tl.arange(0, GROUP_TILE), tl.arange(0, DIM_TILE)
    heads = (row * KV_HEADS + kv_head) * GROUP + members
    is_query = (members < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    queries = tl.load(query + heads[:, None] * HEAD_DIM + dims[None, :], is_query, 0.0)

    # The softmax is computed online. A finite lowest score keeps a part with no tokens free of NaN.
    highest = tl.full([GROUP_TILE], -1e30, tl.float32)
    denominator = tl.zeros([GROUP_TILE], tl.float32)
    numerator = tl.zeros([GROUP_TILE, DIM_TILE], tl.float32)
    for first in range(begin, end, TOKEN_TILE):
        positions = first + tl.arange(0, TOKEN_TILE)
        is_token = positions < end
        slots = tl.load(pages + positions, is_token, 0).to(tl.int64)
        elements = (slots[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims[None, :]
        is_element = is_token[:, None] & (dims < HEAD_DIM)[None, :]
        keys = tl.load(key_pool + elements, is_element, 0.0)
        values = tl.load(value_pool + elements, is_element, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(is_token[None, :], scores, -1e30)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        rescale = tl.exp(highest - new_highest)
        weights = tl.exp(scores - new_highest[:, None])
        denominator = denominator * rescale + tl.sum(weights, 1)
        numerator = numerator * rescale[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        highest = new_highest

    denominator = tl.maximum(denominator, 1e-30)
    output = (numerator / denominator[:, None]).to(part_outputs.dtype.element_ty)
    tl.store(part_outputs + (heads[:, None] * PARTS + part) * HEAD_DIM + dims[None, :], output, is_query)
    if PARTS > 1:
        tl.store(part_log_sums + heads * PARTS + part, highest + tl.log(denominator), members < GROUP)


@triton.jit
def merge_parts(
    part_outputs,
    part_log_sums,
    output,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    PARTS: tl.constexpr,
):
    head, dims = tl.program_id(0), tl.arange(0, DIM_TILE)
    parts = head * PARTS + tl.arange(0, PARTS)
    log_sums = tl.load(part_log_sums + parts)
    shares = tl.exp(log_sums - tl.max(log_sums, 0))
    outputs = tl.load(part_outputs + parts[:, None] * HEAD_DIM + dims[None, :], (dims < HEAD_DIM)[None, :], 0.0)
    merged = tl.sum(outputs * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + head * HEAD_DIM + dims, merged.to(output.dtype.element_ty), dims < HEAD_DIM)
