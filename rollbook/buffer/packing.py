"""A group's records as one checksummed little-endian blob.

    crc32 of the rest (4 bytes) | length of the header (4) | JSON header | raw arrays

A long header is compressed with zlib, and its length is then negative. The arrays run over all records: the tokens
that each does not share with an earlier one (16 bits each, if all fit), the positions where the mask flips, logprobs
and versions (on the mask alone, if they are 0 off it), step rewards (the positions and values of those that are not
0), and each distinct input once.
`prompt` and `response` are in the `records` table, and are repeated here only if SQL cannot hold them exactly.
"""

import itertools
import json
import math
import operator
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollbook.buffer.text import storable
from rollbook.experience import Experience, frozen, trusted

SCALARS = (
    *("finish_reason", "truncate_status", "stop_reason", "reward", "priority", "policy_version"),
    *("temperature", "top_p", "top_k", "task_id", "episode_id", "turn", "info"),
)
_scalars_of = operator.attrgetter(*SCALARS)
_INT = np.dtype("<i4")
_SPARSE = {"logprobs": np.dtype("<f4"), "token_versions": _INT, "step_rewards": np.dtype("<f4")}
_LONG_HEADER = 2048  # bytes; the turns of a long episode repeat each other
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Damaged(Exception):
    """Stored bytes are not those that were written."""


def seal(header: Any, arrays: Sequence[Any] = ()) -> bytes:
    """Frame a JSON header and raw arrays, under a checksum."""
    text = _to_json(header).encode()
    text, sign = (zlib.compress(text, 1), -1) if len(text) > _LONG_HEADER else (text, 1)
    body = b"".join([(sign * len(text)).to_bytes(4, "little", signed=True), text, *arrays])
    return zlib.crc32(body).to_bytes(4, "little") + body


def unseal(blob: bytes) -> tuple[Any, int]:
    """The header of a sealed blob, and the offset of its arrays."""
    if len(blob) < 8 or zlib.crc32(memoryview(blob)[4:]) != int.from_bytes(blob[:4], "little"):
        raise Damaged("its checksum does not match")
    length = int.from_bytes(blob[4:8], "little", signed=True)
    text = blob[8 : 8 + abs(length)]
    return json.loads(zlib.decompress(text) if length < 0 else text), 8 + abs(length)


def shared_prefix(left: np.ndarray, right: np.ndarray) -> int:
    """How many leading tokens two sequences have in common."""
    length = min(len(left), len(right))
    first = (left[:length] == right[:length]).tobytes().find(0)
    return length if first < 0 else first


def pack(records: Sequence[Experience]) -> bytes:
    entries: list[Any] = []
    tokens: list[np.ndarray] = []
    inputs: dict[tuple[str, tuple[int, ...], bytes], int] = {}
    latest: dict[str | None, int] = {}
    for position, record in enumerate(records):
        parent = latest.get(record.episode_id, position - 1)
        latest[record.episode_id] = position
        shared = shared_prefix(records[parent].tokens, record.tokens) if position else 0
        tokens.append(record.tokens[shared:])
        named = {name: inputs.setdefault(_content(array), len(inputs)) for name, array in record.inputs.items()}
        prompt = None if storable(record.prompt) == record.prompt else record.prompt
        response = None if storable(record.response) == record.response else record.response
        entries.append((len(record.tokens), parent, shared, named, prompt, response, _scalars_of(record)))

    mask = np.concatenate([record.action_mask for record in records])
    ids = np.concatenate(tokens)
    width = "<u2" if ids.max(initial=0) < 2**16 else "<i4"
    arrays = [ids.astype(width, copy=False), flips_of(mask).astype(_INT)]
    sparse: dict[str, Any] = {}
    for name, dtype in _SPARSE.items():
        given = [getattr(record, name) for record in records]
        absent = [position for position, array in enumerate(given) if array is None]
        if len(absent) == len(records):
            continue
        for position in absent:
            given[position] = np.zeros(len(records[position].tokens), dtype)
        whole = np.concatenate(given, dtype=dtype)
        if name == "step_rewards":
            places = np.flatnonzero(whole).astype(_INT)
            arrays += [places, whole[places]]
            sparse[name] = len(places), absent
        elif (whole.astype(np.bool_) > mask).any():  # it is not 0 off the mask
            arrays.append(whole)
            sparse[name] = "all", absent
        else:
            arrays.append(whole[mask])
            sparse[name] = "mask", absent
    layouts = [(dtype, shape) for dtype, shape, _ in inputs]
    return seal([entries, width, len(arrays[1]), sparse, layouts], [*arrays, *(data for _, _, data in inputs)])


def unpack(blob: bytes, texts: Sequence[tuple[str, str]]) -> list[Experience]:
    """The records of a blob, given each one's prompt and response from the `records` table."""
    (entries, width, flips, sparse, layouts), offset = unseal(blob)
    if len(entries) != len(texts):
        raise Damaged(f"{len(texts)} of its {len(entries)} records are in the table")

    def take(dtype: np.dtype[Any], count: int) -> np.ndarray:
        nonlocal offset
        array = np.frombuffer(blob, dtype, count, offset)
        offset += array.nbytes
        return array

    # Each per-token array is rebuilt once for the whole group, and a record's is a slice of it.
    starts = list(itertools.accumulate((entry[0] for entry in entries), initial=0))
    tokens = np.empty(starts[-1], np.int32)
    unshared = take(np.dtype(width), len(tokens) - sum(entry[2] for entry in entries)).astype(np.int32)
    used = 0
    for entry, start in zip(entries, starts, strict=False):
        length, parent, shared = entry[:3]
        tokens[start : start + shared] = tokens[starts[parent] : starts[parent] + shared]
        tokens[start + shared : start + length] = unshared[used : used + length - shared]
        used += length - shared
    mask = mask_of(take(_INT, flips).tolist(), len(tokens))
    wholes = {"tokens": frozen(tokens), "action_mask": frozen(mask)}
    for name, (kept, _) in sparse.items():
        whole = np.zeros(len(tokens), _SPARSE[name])
        if kept == "all":
            whole[:] = take(whole.dtype, len(whole))
        elif kept == "mask":
            whole[mask] = take(whole.dtype, int(np.count_nonzero(mask)))
        else:  # a count of places, which come before their values
            places = take(_INT, kept)
            whole[places] = take(whole.dtype, kept)
        wholes[name] = frozen(whole)
    inputs = [frozen(take(np.dtype(dtype), math.prod(shape)).reshape(shape).copy()) for dtype, shape in layouts]

    records: list[Experience] = []
    for entry, start, (prompt, response) in zip(entries, starts, texts, strict=False):
        length, _, _, named, exact_prompt, exact_response, scalars = entry
        values = dict(zip(SCALARS, scalars, strict=True), logprobs=None, token_versions=None, step_rewards=None)
        for name, whole in wholes.items():
            values[name] = whole[start : start + length]
        values["inputs"] = {name: inputs[index] for name, index in named.items()} if named else named
        values["prompt"], values["response"] = exact_prompt or prompt, exact_response or response
        records.append(trusted(Experience, values))
    for name, (_, absent) in sparse.items():
        for position in absent:
            vars(records[position])[name] = None
    return records


def flips_of(mask: np.ndarray) -> np.ndarray:
    """The positions where a mask, false before its start, changes."""
    padded = np.concatenate(([False], mask))
    return np.flatnonzero(padded[1:] != padded[:-1])


def mask_of(flips: list[int], length: int) -> np.ndarray:
    mask = np.zeros(length, np.bool_)
    for start, end in zip(flips[::2], [*flips[1::2], length], strict=False):
        mask[start:end] = True
    return mask


def _content(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    little = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return little.dtype.str, little.shape, little.tobytes()
