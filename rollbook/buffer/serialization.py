"""Serialize a group's records into one little-endian blob with a checksum, which is called the group's payload.

    crc32 of the rest (4 bytes) | length of the header (4 bytes) | JSON header | raw arrays

A long header is compressed with zlib, and its length is then negative. Each array covers all the records, end to end:

1. The tokens that each record does not share with an earlier one, in 16 bits each if they all fit.
2. The edges of the action mask, which are the positions where it changes.
3. The logprobs and the token versions. If they are 0 outside the mask, only the values inside it are stored.
4. The positions and the values of the step rewards that are not 0.
5. Each distinct input, once.

If any record has a `message_layout`, the header ends with a list of them.
`prompt` and `response` are in the `records` table. The header repeats them only if SQL cannot hold them exactly.
"""

import bisect
import itertools
import json
import math
import operator
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rollbook.buffer.conversation import parent_turn
from rollbook.experience import Experience, construct_unchecked
from rollbook.utils import token_arrays
from rollbook.utils.text import sanitize_text
from rollbook.utils.token_arrays import MIN_PREFIX, TokenArray, after_prefix, after_zeros, expand, frozen

_SCALAR_FIELDS = (
    *("finish_reason", "truncate_status", "stop_reason", "reward", "priority", "policy_version"),
    *("temperature", "top_p", "top_k", "task_id", "episode_id", "turn", "info"),
)
_scalars_of = operator.attrgetter(*_SCALAR_FIELDS)
_INT32 = np.dtype("<i4")
_OPTIONAL_ARRAYS = {"logprobs": np.dtype("<f4"), "token_versions": _INT32, "step_rewards": np.dtype("<f4")}
_COMPRESS_ABOVE = 2048  # A header size in bytes. The turns of a long episode repeat each other, so they compress well.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class CorruptPayload(Exception):
    """The stored bytes are not those that were written."""


class _RecordHeader(NamedTuple):
    """What a payload's header says about one record. It is stored as a JSON list."""

    length: int
    parent: int  # The position in the group of the record that this one shares a prefix with.
    shared: int  # The length of that prefix.
    inputs: dict[str, int]  # The index of each input among the payload's distinct inputs.
    exact_prompt: str | None
    exact_response: str | None
    scalars: Sequence[object]


def encode_frame(header: object, arrays: Iterable[Any] = ()) -> bytes:
    """Join a JSON header and raw arrays into one blob that starts with a checksum."""
    text = _to_json(header).encode()
    text, sign = (zlib.compress(text, 1), -1) if len(text) > _COMPRESS_ABOVE else (text, 1)
    body = b"".join([(sign * len(text)).to_bytes(4, "little", signed=True), text, *arrays])
    return zlib.crc32(body).to_bytes(4, "little") + body


def decode_frame(blob: bytes) -> tuple[Any, int]:
    """Verify the checksum of a blob from `encode_frame`. Return its header and the offset at which its arrays start."""
    if len(blob) < 8 or zlib.crc32(memoryview(blob)[4:]) != int.from_bytes(blob[:4], "little"):
        raise CorruptPayload("its checksum does not match")
    length = int.from_bytes(blob[4:8], "little", signed=True)
    text = blob[8 : 8 + abs(length)]
    try:
        return json.loads((zlib.decompress(text) if length < 0 else text).decode()), 8 + abs(length)
    except (ValueError, zlib.error) as error:  # A checksum can match by accident, as that of four 0xff bytes does.
        raise CorruptPayload("its header cannot be read") from error


class _Windows:
    """Converts between positions in a group's whole records and positions in their windows, both laid end to end.

    A record's window is what remains after skipping the leading zeros of its mask, logprobs, versions and step rewards.
    Arrays are built over the windows, so that they do not grow with the context that each turn repeats. The positions
    in a payload count whole records.
    """

    def __init__(self, lengths: Sequence[int], skips: Sequence[int]) -> None:
        self.skips = skips
        self._record_starts = list(itertools.accumulate(lengths, initial=0))
        self._skipped_before = list(itertools.accumulate(skips, initial=0))
        self.starts = list(map(operator.sub, self._record_starts, self._skipped_before))

    def to_stored(self, positions: np.ndarray) -> np.ndarray:
        # The first position of a window maps to the start of its record, where the previous record's mask ends.
        if any(self.skips):
            positions = positions + np.take(self._skipped_before, np.searchsorted(self.starts, positions))
        return positions.astype(_INT32)

    def from_stored(self, positions: np.ndarray) -> np.ndarray:
        if not any(self.skips):
            return positions
        record_indices = np.searchsorted(self._record_starts, positions, "right") - 1
        offsets = positions - np.take(self._record_starts, record_indices) - np.take(self.skips, record_indices)
        return np.take(self.starts, record_indices) + offsets.clip(min=0)

    def split(self, joined: np.ndarray) -> list[TokenArray | None]:
        """Return each record's array, which shares the memory of `joined`."""
        bounds = zip(self.skips, self.starts, self.starts[1:], strict=False)
        return [after_zeros(skip, joined[start:end]) if skip else joined[start:end] for skip, start, end in bounds]

    def concatenate(self, arrays: Sequence[TokenArray], dtype: DTypeLike) -> np.ndarray:
        if not any(self.skips):
            return np.concatenate([expand(array) for array in arrays], dtype=dtype)
        joined = np.empty(self.starts[-1], dtype)
        for array, skip, start, end in zip(arrays, self.skips, self.starts, self.starts[1:], strict=False):
            joined[start:end] = expand(array)[skip:]
        return joined


def pack(records: Sequence[Experience]) -> bytes:
    header, arrays, inputs = _encode(records)
    return encode_frame(header, [*map(expand, arrays), *inputs])


def packed_array_bytes(records: Sequence[Experience]) -> int:
    """Return the size of the per-token arrays in the payload of these records, without building the payload."""
    _, (token_ids, *other_arrays), _ = _encode(records)
    return expand(token_ids).nbytes + 4 * sum(map(len, other_arrays))


def _encode(records: Sequence[Experience]) -> tuple[object, list[TokenArray], list[bytes]]:
    """Return a payload's header, its per-token arrays and its distinct inputs."""
    headers: list[_RecordHeader] = []
    suffixes: list[np.ndarray] = []
    input_indices: dict[tuple[str, tuple[int, ...], bytes], int] = {}
    turn_positions: dict[tuple[str | None, int | None], int] = {}
    latest_turn: dict[str | None, int] = {}
    for position, record in enumerate(records):
        parent = latest_turn.get(record.episode_id, position - 1)
        if record.turn > 1:  # Sub-agents' calls are interleaved with those that they continue.
            parent = turn_positions.get((record.episode_id, parent_turn(record)), parent)
        latest_turn[record.episode_id] = turn_positions[record.episode_id, record.turn] = position
        tokens = record.tokens
        shared = token_arrays.shared_prefix(records[parent].tokens, tokens) if position else 0
        # After a long prefix, a view would keep the whole expanded context in memory.
        suffixes.append(tokens[shared:] if shared < MIN_PREFIX else tokens[shared:].copy())
        inputs = {}
        for name, array in record.inputs.items():
            inputs[name] = input_indices.setdefault(_little_endian(array), len(input_indices))
        prompt = None if sanitize_text(record.prompt) == record.prompt else record.prompt
        response = None if sanitize_text(record.response) == record.response else record.response
        headers.append(_RecordHeader(len(tokens), parent, shared, inputs, prompt, response, _scalars_of(record)))
    token_ids = np.concatenate(suffixes)
    token_dtype = "<u2" if token_ids.max(initial=0) < 2**16 else "<i4"

    lengths = [header.length for header in headers]
    columns = {name: [vars(record)[name] for record in records] for name in ("action_mask", *_OPTIONAL_ARRAYS)}
    windows = _Windows(lengths, [_skip_when_packing(arrays) for arrays in zip(*columns.values(), strict=True)])
    mask = windows.concatenate(columns["action_mask"], np.bool_)
    edges = windows.to_stored(mask_to_edges(mask))
    arrays: list[TokenArray] = [token_ids.astype(token_dtype, copy=False), edges]
    # For each optional array: which values are stored ("all", "mask" or a count), and which records lack the array.
    layouts: dict[str, tuple[str | int, list[int]]] = {}
    for name, dtype in _OPTIONAL_ARRAYS.items():
        column = columns[name]
        absent = [position for position, array in enumerate(column) if array is None]
        if len(absent) == len(records):
            continue
        for position in absent:
            column[position] = after_zeros(lengths[position], np.zeros(0, dtype))
        joined = windows.concatenate(column, dtype)
        if name == "step_rewards":
            reward_positions = np.flatnonzero(joined)
            arrays += [windows.to_stored(reward_positions), joined[reward_positions]]
            layouts[name] = len(reward_positions), absent
        elif (joined.astype(np.bool_) > mask).any():  # Some value outside the mask is not 0.
            bounds = zip(windows.skips, windows.starts, windows.starts[1:], strict=False)
            arrays += [after_zeros(skip, joined[start:end]) for skip, start, end in bounds]
            layouts[name] = "all", absent
        else:
            arrays.append(joined[mask])
            layouts[name] = "mask", absent
    input_types = [(dtype, shape) for dtype, shape, _ in input_indices]
    header = [headers, token_dtype, len(edges), layouts, input_types]
    if any(message_layouts := [record.message_layout for record in records]):
        header.append(message_layouts)
    return header, arrays, [data for _, _, data in input_indices]


def _skip_when_packing(arrays: Sequence[TokenArray | None]) -> int:
    """Return how many leading zeros to skip in one record's mask and optional arrays.

    One zero stays in the window, so that the masks of two neighbouring records never merge into one run.
    """
    if isinstance(arrays[0], np.ndarray):
        return 0
    return max(0, min(token_arrays.leading_zeros(array) for array in arrays if array is not None) - 1)


def unpack(blob: bytes, texts: Sequence[tuple[str, str]]) -> list[Experience]:
    """Rebuild records from their payload, and from their prompts and responses in the `records` table."""
    (raw_headers, token_dtype, edge_count, layouts, input_types, *message_layouts), offset = decode_frame(blob)
    headers = list(map(_RecordHeader._make, raw_headers))
    if len(headers) != len(texts):
        raise CorruptPayload(f"{len(texts)} of its {len(headers)} records are in the table")

    def read_array(dtype: DTypeLike, count: int) -> np.ndarray:
        nonlocal offset
        array = np.frombuffer(blob, dtype, count, offset)
        offset += array.nbytes
        return array

    lengths = [header.length for header in headers]
    shared_lengths = [header.shared for header in headers]
    suffixes = read_array(token_dtype, sum(lengths) - sum(shared_lengths))
    shares_little = max(shared_lengths) < MIN_PREFIX  # Plain arrays are then faster to build, and hardly larger.
    tokens = _copy_tokens(headers, suffixes, sum(lengths)) if shares_little else _share_tokens(headers, suffixes)
    edges = read_array(_INT32, edge_count)
    bounds = [*edges.tolist(), sum(lengths)]
    counts = {"all": sum(lengths), "mask": sum(map(operator.sub, bounds[1::2], bounds[::2]))}
    reward_positions = np.zeros(0, _INT32)
    stored_values = {}
    for name, (layout, _) in layouts.items():
        if layout not in counts:  # It is a count of positions, which come before their values.
            reward_positions = read_array(_INT32, layout)
        stored_values[name] = read_array(_OPTIONAL_ARRAYS[name], counts.get(layout, layout))
    inputs = [frozen(read_array(dtype, math.prod(shape)).reshape(shape).copy()) for dtype, shape in input_types]

    # Each of these arrays is rebuilt once for the whole group, and a record gets a slice of it.
    is_dense = shares_little or any(layout == "all" for layout, _ in layouts.values())
    skips = [0] * len(lengths) if is_dense else _skips_when_unpacking(lengths, bounds, reward_positions)
    windows = _Windows(lengths, skips)
    mask = edges_to_mask(windows.from_stored(edges).tolist(), windows.starts[-1])
    joined = {"action_mask": frozen(mask)}
    for name, (layout, _) in layouts.items():
        array = np.zeros(len(mask), _OPTIONAL_ARRAYS[name])
        if layout == "all":
            array[:] = stored_values[name]
        else:
            array[mask if layout == "mask" else windows.from_stored(reward_positions)] = stored_values[name]
        joined[name] = frozen(array)

    columns: dict[str, list[TokenArray | None]] = {name: [None] * len(headers) for name in _OPTIONAL_ARRAYS}
    columns |= {name: windows.split(array) for name, array in joined.items()}
    for name, (_, absent) in layouts.items():
        for position in absent:
            columns[name][position] = None

    records: list[Experience] = []
    for position, (header, (prompt, response)) in enumerate(zip(headers, texts, strict=True)):
        values = {
            "tokens": tokens[position],
            "action_mask": columns["action_mask"][position],
            "logprobs": columns["logprobs"][position],
            "token_versions": columns["token_versions"][position],
            "step_rewards": columns["step_rewards"][position],
            "inputs": {name: inputs[index] for name, index in header.inputs.items()} if inputs else {},
            "prompt": header.exact_prompt or prompt,
            "response": header.exact_response or response,
            "message_layout": message_layouts[0][position] if message_layouts else None,
        }
        values.update(zip(_SCALAR_FIELDS, header.scalars, strict=True))
        records.append(construct_unchecked(Experience, values))
    return records


def _copy_tokens(headers: Sequence[_RecordHeader], suffixes: np.ndarray, total: int) -> list[TokenArray]:
    """Return each record's tokens as a slice of one array."""
    joined = np.empty(total, np.int32)
    starts = [0]
    suffix_start = 0
    for length, parent, shared, *_ in headers:
        start, suffix_end = starts[-1], suffix_start + length - shared
        if shared:
            joined[start : start + shared] = joined[starts[parent] : starts[parent] + shared]
        joined[start + shared : start + length] = suffixes[suffix_start:suffix_end]
        suffix_start = suffix_end
        starts.append(start + length)
    frozen(joined)
    return [joined[start:end] for start, end in itertools.pairwise(starts)]


def _share_tokens(headers: Sequence[_RecordHeader], suffixes: np.ndarray) -> list[TokenArray]:
    """Return each record's tokens in a form that refers to its parent's for a long prefix."""
    tokens: list[TokenArray] = []
    suffixes = frozen(suffixes.astype(np.int32))
    start = 0
    for header in headers:
        suffix = suffixes[start : start + header.length - header.shared]
        start += len(suffix)
        tokens.append(after_prefix(tokens[header.parent], header.shared, suffix) if header.shared else suffix)
    return tokens


def _skips_when_unpacking(lengths: Sequence[int], bounds: list[int], reward_positions: np.ndarray) -> list[int]:
    """Return how many tokens of each record come before its first sampled token and its first step reward.

    `bounds` holds the edges of the mask, followed by the total number of tokens.
    """
    reward_bounds = [*reward_positions.tolist(), bounds[-1]]
    skips = []
    start = 0
    for length in lengths:
        edges_passed = bisect.bisect_right(bounds, start, hi=len(bounds) - 1)
        first_sampled = start if edges_passed % 2 else bounds[edges_passed]
        first_reward = reward_bounds[bisect.bisect_left(reward_bounds, start)]
        skip = min(first_sampled, first_reward, start + length) - start
        skips.append(skip if skip >= MIN_PREFIX else 0)
        start += length
    return skips


def mask_to_edges(mask: np.ndarray) -> np.ndarray:
    """Return the positions at which a boolean mask changes. The mask counts as false before its first position."""
    padded = np.concatenate(([False], mask))
    return np.flatnonzero(padded[1:] != padded[:-1])


def edges_to_mask(edges: list[int], length: int) -> np.ndarray:
    mask = np.zeros(length, np.bool_)
    for start, end in zip(edges[::2], [*edges[1::2], length], strict=False):
        mask[start:end] = True
    return mask


def _little_endian(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    """Return an array's dtype, shape and bytes, in little-endian order."""
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return array.dtype.str, array.shape, array.tobytes()
