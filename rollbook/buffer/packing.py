"""A group's records as one checksummed little-endian blob.

    crc32 of the rest (4 bytes) | length of the header (4) | JSON header | raw arrays, in the header's order

Tokens shared with an earlier record, the zeros that lead the other per-token arrays, and repeated inputs are left
out. `prompt` and `response` are in the `records` table, and are repeated here only if SQL cannot hold them exactly.
"""

import json
import math
import operator
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollbook.buffer.text import storable
from rollbook.experience import Experience, trusted

SCALARS = (
    *("finish_reason", "truncate_status", "stop_reason", "reward", "priority", "policy_version"),
    *("temperature", "top_p", "top_k", "task_id", "episode_id", "turn", "info"),
)
_scalars_of = operator.attrgetter(*SCALARS)
_INT, _FLOAT, _BYTE = np.dtype("<i4"), np.dtype("<f4"), np.dtype("u1")
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Damaged(Exception):
    """Stored bytes are not those that were written."""


def seal(header: Any, arrays: Sequence[Any] = ()) -> bytes:
    """Frame a JSON header and raw arrays, under a checksum."""
    text = _to_json(header).encode()
    body = b"".join([len(text).to_bytes(4, "little"), text, *arrays])
    return zlib.crc32(body).to_bytes(4, "little") + body


def unseal(blob: bytes) -> tuple[Any, int]:
    """The header of a sealed blob, and the offset of its arrays."""
    if len(blob) < 8 or zlib.crc32(memoryview(blob)[4:]) != int.from_bytes(blob[:4], "little"):
        raise Damaged("its checksum does not match")
    end = 8 + int.from_bytes(blob[4:8], "little")
    return json.loads(blob[8:end]), end


def shared_prefix(left: np.ndarray, right: np.ndarray) -> int:
    """How many leading tokens two sequences have in common."""
    length = min(len(left), len(right))
    if not length:
        return 0
    differs = left[:length] != right[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def pack(records: Sequence[Experience]) -> bytes:
    entries: list[Any] = []
    arrays: list[np.ndarray] = []
    inputs: dict[tuple[str, tuple[int, ...], bytes], int] = {}
    latest: dict[str | None, int] = {}
    for position, record in enumerate(records):
        parent = latest.get(record.episode_id, position - 1)
        latest[record.episode_id] = position
        shared = shared_prefix(records[parent].tokens, record.tokens) if position else 0
        arrays.append(record.tokens[shared:].astype(_INT, copy=False))
        mask_start = _leading_zeros(record.action_mask)
        arrays.append(np.packbits(record.action_mask[mask_start:]))
        starts: list[int | None] = [mask_start, None, None]
        for slot, array, dtype in ((1, record.logprobs, _FLOAT), (2, record.token_versions, _INT)):
            if array is not None:
                starts[slot] = start = _leading_zeros(array)
                arrays.append(array[start:].astype(dtype, copy=False))
        named = {name: inputs.setdefault(_content(array), len(inputs)) for name, array in record.inputs.items()}
        exact = [None if storable(text) == text else text for text in (record.prompt, record.response)]
        entries.append([len(record.tokens), parent, shared, *starts, named, *exact, _scalars_of(record)])
    layouts = [(dtype, shape) for dtype, shape, _ in inputs]
    return seal([layouts, entries], [*(data for _, _, data in inputs), *arrays])


def unpack(blob: bytes, texts: Sequence[tuple[str, str]]) -> list[Experience]:
    """The records of a blob, given each one's prompt and response from the `records` table."""
    (layouts, entries), offset = unseal(blob)
    if len(entries) != len(texts):
        raise Damaged(f"{len(texts)} of its {len(entries)} records are in the table")

    def take(dtype: np.dtype[Any], count: int) -> np.ndarray:
        nonlocal offset
        array = np.frombuffer(blob, dtype, count, offset)
        offset += array.nbytes
        return array

    def tail(dtype: np.dtype[Any], start: int | None, length: int) -> np.ndarray | None:
        return None if start is None else _after_zeros(start, take(dtype, length - start))

    inputs = [_frozen(take(np.dtype(dtype), math.prod(shape)).reshape(shape).copy()) for dtype, shape in layouts]
    records: list[Experience] = []
    for entry, (prompt, response) in zip(entries, texts, strict=True):
        length, parent, shared, mask_start, logprobs_start, versions_start, named, *exact, scalars = entry
        values = dict(zip(SCALARS, scalars, strict=True))
        own = take(_INT, length - shared)
        values["tokens"] = _frozen(np.concatenate((records[parent].tokens[:shared], own)) if shared else own.copy())
        bits = np.unpackbits(take(_BYTE, (length - mask_start + 7) // 8), count=length - mask_start)
        values["action_mask"] = _after_zeros(mask_start, bits.view(np.bool_))
        values["logprobs"] = tail(_FLOAT, logprobs_start, length)
        values["token_versions"] = tail(_INT, versions_start, length)
        values["inputs"] = {name: inputs[index] for name, index in named.items()}
        values["prompt"], values["response"] = exact[0] or prompt, exact[1] or response
        records.append(trusted(Experience, values))
    return records


def _leading_zeros(array: np.ndarray) -> int:
    if not len(array):
        return 0
    first = int(array.astype(np.bool_, copy=False).argmax())
    return first if array[first] else len(array)


def _after_zeros(count: int, tail: np.ndarray) -> np.ndarray:
    array = np.zeros(count + len(tail), tail.dtype)
    array[count:] = tail
    return _frozen(array)


def _frozen(array: np.ndarray) -> np.ndarray:
    array.setflags(write=False)
    return array


def _content(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    little = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return little.dtype.str, little.shape, little.tobytes()
