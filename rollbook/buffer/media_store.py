"""Each image and video is stored once, under its hash. In a payload, that hash stands in for its pixels."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from rollbook.buffer.schema import in_list, media, media_uses
from rollbook.buffer.serialization import CorruptPayload, decode_frame, encode_frame
from rollbook.buffer.storages.database import Database
from rollbook.experience import Experience, Group, construct_unchecked, frozen
from rollbook.media import digest, is_media_input


def holds_media(group: Group) -> bool:
    return any(is_media_input(name) for record in group.experiences for name in record.inputs)


def put(db: Database, seq: int, group: Group) -> Group:
    """Store the group's media that are new, and return the group with hashes in their place.

    The transaction must be serialized, against another writer of the same picture and against `prune`.
    """
    if not holds_media(group):
        return group
    arrays = {digest(array).hex(): array for record in group.experiences for array in _media_of(record).values()}
    known = set(
        db.execute(sa.select(media.c.hash).where(in_list(media.c.hash, "ids")), {"ids": list(arrays)}).scalars()
    )
    db.insert_rows(media, [(name, _pack(array)) for name, array in arrays.items() if name not in known])
    db.insert_rows(media_uses, [(seq, name) for name in arrays])
    records = [
        _swap(record, {name: np.frombuffer(digest(array), np.uint8) for name, array in _media_of(record).items()})
        for record in group.experiences
    ]
    hashed: Group = construct_unchecked(Group, {**vars(group), "experiences": records})
    return hashed


def restore(db: Database, records: Sequence[Experience], loaded: dict[str, np.ndarray]) -> list[Experience]:
    """The records with their pixels back. `loaded` holds, and gains, the media that have been read, by hash."""
    if not any(record.inputs for record in records):
        return list(records)
    restored = []
    for record in records:
        hashes = {name: array.tobytes().hex() for name, array in _media_of(record).items()}
        for missing in set(hashes.values()) - loaded.keys():
            loaded[missing] = _unpack(db.execute(sa.select(media.c.data).where(media.c.hash == missing)).scalar())
        restored.append(_swap(record, {name: loaded[each] for name, each in hashes.items()}))
    return restored


def prune(db: Database, seqs: list[int]) -> None:
    """Forget these groups, and remove the media that no other group shows."""
    leaving = media_uses.delete().where(in_list(media_uses.c.group_seq)).returning(media_uses.c.hash)
    if hashes := list(set(db.execute(leaving, {"seqs": seqs}).scalars())):
        unused = ~sa.exists().where(media_uses.c.hash == media.c.hash)
        db.execute(media.delete().where(in_list(media.c.hash, "ids"), unused), {"ids": hashes})


def _media_of(record: Experience) -> dict[str, np.ndarray]:
    return {name: array for name, array in record.inputs.items() if is_media_input(name)}


def _swap(record: Experience, arrays: dict[str, np.ndarray]) -> Any:
    return (
        construct_unchecked(Experience, {**vars(record), "inputs": {**record.inputs, **arrays}}) if arrays else record
    )


def _pack(array: np.ndarray) -> bytes:
    return encode_frame([array.dtype.str, array.shape], [zlib.compress(array.tobytes(), 1)])


def _unpack(blob: bytes | None) -> np.ndarray:
    if blob is None:
        raise CorruptPayload("one of its images or videos is missing")
    (dtype, shape), offset = decode_frame(blob)
    return frozen(np.frombuffer(zlib.decompress(blob[offset:]), dtype).reshape(shape).copy())
