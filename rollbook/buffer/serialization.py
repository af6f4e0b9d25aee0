"""A group's records as one checksummed little-endian blob.

    crc32 of the rest (4 bytes) | length of the header (4) | JSON header | raw arrays

A long header is compressed with zlib, and its length is then negative. The arrays run over all records: the tokens
that each does not share with an earlier one (16 bits each, if all fit), the positions where the mask flips, logprobs
and versions (on the mask alone, if they are 0 off it), step rewards (the positions and values of those that are not
0), and each distinct input once.
`prompt` and `response` are in the `records` table, and are repeated here only if SQL cannot hold them exactly.
"""

import bisect
import itertools
import json
import math
import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollbook.experience import Experience, construct_unchecked
from rollbook.utils.text import sanitize_text
from rollbook.utils.token_arrays import (
    MIN_PREFIX,
    TokenArray,
    after_prefix,
    after_zeros,
    expand,
    frozen,
    leading_zeros,
    shared_prefix,
)

SCALARS = (
    *("finish_reason", "truncate_status", "stop_reason", "reward", "priority", "policy_version"),
    *("temperature", "top_p", "top_k", "task_id", "episode_id", "turn", "info"),
)
_scalars_of = operator.attrgetter(*SCALARS)
_INT = np.dtype("<i4")
_SPARSE = {"logprobs": np.dtype("<f4"), "token_versions": _INT, "step_rewards": np.dtype("<f4")}
_LONG_HEADER = 2048  # bytes; the turns of a long episode repeat each other
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class CorruptPayload(Exception):
    """Stored bytes are not those that were written."""


def encode_frame(header: Any, arrays: Sequence[Any] = ()) -> bytes:
    """Frame a JSON header and raw arrays, under a checksum."""
    text = _to_json(header).encode()
    text, sign = (zlib.compress(text, 1), -1) if len(text) > _LONG_HEADER else (text, 1)
    body = b"".join([(sign * len(text)).to_bytes(4, "little", signed=True), text, *arrays])
    return zlib.crc32(body).to_bytes(4, "little") + body


def decode_frame(blob: bytes) -> tuple[Any, int]:
    """The header of a sealed blob, and the offset of its arrays."""
    if len(blob) < 8 or zlib.crc32(memoryview(blob)[4:]) != int.from_bytes(blob[:4], "little"):
        raise CorruptPayload("its checksum does not match")
    length = int.from_bytes(blob[4:8], "little", signed=True)
    text = blob[8 : 8 + abs(length)]
    return json.loads(zlib.decompress(text) if length < 0 else text), 8 + abs(length)


class _Windows:
    """The part of each record that is left without the leading zeros of its mask, logprobs, versions and step rewards.

    Stored positions count the tokens of all records, end to end. The arrays are built over the windows alone, so that
    their size does not grow with the context that each turn repeats.
    """

    def __init__(self, lengths: Sequence[int], skips: Sequence[int]) -> None:
        self.skips = skips
        self._record_starts = list(itertools.accumulate(lengths, initial=0))
        self._skipped_before = list(itertools.accumulate(skips, initial=0))
        self.starts = list(map(operator.sub, self._record_starts, self._skipped_before))

    def to_stored(self, positions: np.ndarray) -> np.ndarray:
        """A window's first position stands for the start of its record, where the previous record's mask ends."""
        if self._skipped_before[-1]:
            positions = positions + np.take(self._skipped_before, np.searchsorted(self.starts, positions))
        return positions.astype(_INT)

    def from_stored(self, positions: np.ndarray) -> np.ndarray:
        if not self._skipped_before[-1]:
            return positions
        record = np.searchsorted(self._record_starts, positions, "right") - 1
        inside = positions - np.take(self._record_starts, record) - np.take(self.skips, record)
        shifted: np.ndarray = np.take(self.starts, record) + inside.clip(min=0)
        return shifted

    def join(self, arrays: Sequence[TokenArray], dtype: Any) -> np.ndarray:
        if not self._skipped_before[-1]:
            return np.concatenate([expand(array) for array in arrays], dtype=dtype)
        joined = np.empty(self.starts[-1], dtype)
        for array, skip, start, end in zip(arrays, self.skips, self.starts, self.starts[1:], strict=False):
            joined[start:end] = expand(array)[skip:]
        return joined


def pack(records: Sequence[Experience]) -> bytes:
    header, arrays, _ = _encode(records)
    return encode_frame(header, list(arrays))


def packed_array_bytes(records: Sequence[Experience]) -> int:
    """Return the size of the per-token arrays in the blob of these records, without building the blob."""
    return _encode(records)[2]


def _encode(records: Sequence[Experience]) -> tuple[Any, Iterator[Any], int]:
    """Return the blob's header, its raw arrays, and the size of the per-token ones among them."""
    entries: list[Any] = []
    tokens: list[np.ndarray] = []
    inputs: dict[tuple[str, tuple[int, ...], bytes], int] = {}
    latest: dict[str | None, int] = {}
    for position, record in enumerate(records):
        parent = latest.get(record.episode_id, position - 1)
        latest[record.episode_id] = position
        shared = shared_prefix(records[parent].tokens, record.tokens) if position else 0
        tokens.append(record.tokens[shared:].copy())  # A view would keep the whole expanded array in memory.
        named = {name: inputs.setdefault(_content(array), len(inputs)) for name, array in record.inputs.items()}
        prompt = None if sanitize_text(record.prompt) == record.prompt else record.prompt
        response = None if sanitize_text(record.response) == record.response else record.response
        entries.append((len(record.tokens), parent, shared, named, prompt, response, _scalars_of(record)))

    lengths = [entry[0] for entry in entries]
    columns = {name: [vars(record)[name] for record in records] for name in ("action_mask", *_SPARSE)}
    windows = _Windows(lengths, [_skip_when_packing(arrays) for arrays in zip(*columns.values(), strict=True)])
    mask = windows.join(columns["action_mask"], np.bool_)
    ids = np.concatenate(tokens)
    width = "<u2" if ids.max(initial=0) < 2**16 else "<i4"
    flips = windows.to_stored(mask_to_edges(mask))
    arrays: list[TokenArray] = [ids.astype(width, copy=False), flips]
    sparse: dict[str, Any] = {}
    for name, dtype in _SPARSE.items():
        column = columns[name]
        absent = [position for position, array in enumerate(column) if array is None]
        if len(absent) == len(records):
            continue
        for position in absent:
            column[position] = after_zeros(lengths[position], np.zeros(0, dtype))
        joined = windows.join(column, dtype)
        if name == "step_rewards":
            places = np.flatnonzero(joined)
            arrays += [windows.to_stored(places), joined[places]]
            sparse[name] = len(places), absent
        elif (joined.astype(np.bool_) > mask).any():  # it is not 0 off the mask
            bounds = zip(windows.skips, windows.starts, windows.starts[1:], strict=False)
            arrays += [after_zeros(skip, joined[start:end]) for skip, start, end in bounds]
            sparse[name] = "all", absent
        else:
            arrays.append(joined[mask])
            sparse[name] = "mask", absent
    header = [entries, width, len(flips), sparse, [(dtype, shape) for dtype, shape, _ in inputs]]
    size = len(ids) * np.dtype(width).itemsize + 4 * sum(map(len, arrays[1:]))
    return header, itertools.chain(map(expand, arrays), (data for _, _, data in inputs)), size


def _skip_when_packing(arrays: Sequence[TokenArray | None]) -> int:
    """One zero stays in the window, so that the masks of two records are never taken for one run."""
    if isinstance(arrays[0], np.ndarray):
        return 0
    return max(0, min(leading_zeros(array) for array in arrays if array is not None) - 1)


def unpack(blob: bytes, texts: Sequence[tuple[str, str]]) -> list[Experience]:
    """The records of a blob, given each one's prompt and response from the `records` table."""
    (entries, width, flip_count, sparse, layouts), offset = decode_frame(blob)
    if len(entries) != len(texts):
        raise CorruptPayload(f"{len(texts)} of its {len(entries)} records are in the table")

    def take(dtype: np.dtype[Any], count: int) -> np.ndarray:
        nonlocal offset
        array = np.frombuffer(blob, dtype, count, offset)
        offset += array.nbytes
        return array

    lengths = [entry[0] for entry in entries]
    tokens = _tokens(entries, take(np.dtype(width), sum(lengths) - sum(entry[2] for entry in entries)))
    flips = take(_INT, flip_count)
    bounds = [*flips.tolist(), sum(lengths)]
    counts = {"all": sum(lengths), "mask": sum(map(operator.sub, bounds[1::2], bounds[::2]))}
    places, stored = np.zeros(0, _INT), {}
    for name, (kept, _) in sparse.items():
        if kept not in counts:  # It is a count of positions, which come before their values.
            places = take(_INT, kept)
        stored[name] = take(_SPARSE[name], counts.get(kept, kept))
    inputs = [frozen(take(np.dtype(dtype), math.prod(shape)).reshape(shape).copy()) for dtype, shape in layouts]

    # Each of these arrays is rebuilt once for the whole group, and a record's is a slice of it.
    is_dense = max(lengths) < MIN_PREFIX or any(kept == "all" for kept, _ in sparse.values())
    windows = _Windows(lengths, [0] * len(lengths) if is_dense else _skips_when_unpacking(lengths, bounds, places))
    mask = edges_to_mask(windows.from_stored(flips).tolist(), windows.starts[-1])
    joined = {"action_mask": frozen(mask)}
    for name, (kept, _) in sparse.items():
        array = np.zeros(len(mask), _SPARSE[name])
        array[slice(None) if kept == "all" else mask if kept == "mask" else windows.from_stored(places)] = stored[name]
        joined[name] = frozen(array)

    records: list[Experience] = []
    for position, (entry, (prompt, response)) in enumerate(zip(entries, texts, strict=True)):
        _, _, _, named, exact_prompt, exact_response, scalars = entry
        values = dict(zip(SCALARS, scalars, strict=True), logprobs=None, token_versions=None, step_rewards=None)
        skip, window = windows.skips[position], slice(*windows.starts[position : position + 2])
        for name, array in joined.items():
            values[name] = after_zeros(skip, array[window])
        values["tokens"] = tokens[position]
        values["inputs"] = {name: inputs[index] for name, index in named.items()} if named else named
        values["prompt"], values["response"] = exact_prompt or prompt, exact_response or response
        records.append(construct_unchecked(Experience, values))
    for name, (_, absent) in sparse.items():
        for position in absent:
            vars(records[position])[name] = None
    return records


def _tokens(entries: Sequence[Any], unshared: np.ndarray) -> list[TokenArray]:
    tokens: list[TokenArray] = []
    unshared, used = frozen(unshared.astype(np.int32)), 0
    for length, parent, shared, *_ in entries:
        suffix = unshared[used : used + length - shared]
        tokens.append(after_prefix(tokens[parent], shared, suffix) if shared else suffix)
        used += len(suffix)
    return tokens


def _skips_when_unpacking(lengths: Sequence[int], flips: list[int], reward_places: np.ndarray) -> list[int]:
    """Return how many tokens of each record come before its first sampled token and its first step reward.

    `flips` ends with the total number of tokens.
    """
    skips, start, places = [], 0, [*reward_places.tolist(), flips[-1]]
    for length in lengths:
        passed = bisect.bisect_right(flips, start, hi=len(flips) - 1)
        first_sampled = start if passed % 2 else flips[passed]
        skip = min(first_sampled, places[bisect.bisect_left(places, start)], start + length) - start
        skips.append(skip if skip >= MIN_PREFIX else 0)
        start += length
    return skips


def mask_to_edges(mask: np.ndarray) -> np.ndarray:
    """The positions where a mask, false before its start, changes."""
    padded = np.concatenate(([False], mask))
    return np.flatnonzero(padded[1:] != padded[:-1])


def edges_to_mask(flips: list[int], length: int) -> np.ndarray:
    mask = np.zeros(length, np.bool_)
    for start, end in zip(flips[::2], [*flips[1::2], length], strict=False):
        mask[start:end] = True
    return mask


def _content(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    little = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return little.dtype.str, little.shape, little.tobytes()
