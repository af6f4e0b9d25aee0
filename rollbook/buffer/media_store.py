"""Store each image and video once, under its hash. A group's payload holds the hash in place of the pixels."""

import zlib
from collections.abc import Sequence

import numpy as np
import sqlalchemy as sa

from rollbook.buffer.schema import in_list, media, media_uses
from rollbook.buffer.serialization import CorruptPayload, decode_frame, encode_frame
from rollbook.buffer.storages.database import Database
from rollbook.experience import Experience, Group, construct_unchecked
from rollbook.media import digest, is_media_input
from rollbook.utils.token_arrays import frozen

_HAS_LISTED_HASH = in_list(media.c.hash, "hashes")


def holds_media(group: Group) -> bool:
    return any(is_media_input(name) for record in group.experiences for name in record.inputs)


def put(db: Database, group_pk: int, group: Group) -> Group:
    """Store those of a group's images and videos that are new, and return the group with hashes in place of pixels.

    The caller must hold the exclusive lock, so that it cannot race with `prune` or another writer of the same image.
    """
    if not holds_media(group):
        return group
    by_hash = {digest(pixels).hex(): pixels for record in group.experiences for pixels in _media_of(record).values()}
    stored = set(db.execute(sa.select(media.c.hash).where(_HAS_LISTED_HASH), {"hashes": list(by_hash)}).scalars())
    db.insert_rows(media, [(sha, _pack(pixels)) for sha, pixels in by_hash.items() if sha not in stored])
    db.insert_rows(media_uses, [(group_pk, sha) for sha in by_hash])
    records = []
    for record in group.experiences:
        hashes = {name: np.frombuffer(digest(pixels), np.uint8) for name, pixels in _media_of(record).items()}
        records.append(_with_inputs(record, hashes))
    return construct_unchecked(Group, {**vars(group), "experiences": records})


def restore(db: Database, records: list[Experience], cache: dict[str, np.ndarray]) -> list[Experience]:
    """Return the records with pixels in place of hashes. `cache` keeps the pixels that have been read, by hash."""
    if not any(record.inputs for record in records):
        return records
    restored = []
    for record in records:
        hashes = {name: array.tobytes().hex() for name, array in _media_of(record).items()}
        for sha in set(hashes.values()) - cache.keys():
            cache[sha] = _unpack(db.execute(sa.select(media.c.data).where(media.c.hash == sha)).scalar())
        restored.append(_with_inputs(record, {name: cache[sha] for name, sha in hashes.items()}))
    return restored


def prune(db: Database, group_pks: Sequence[int]) -> None:
    """Delete the images and videos of these groups, except those that another group also uses."""
    delete_uses = media_uses.delete().where(in_list(media_uses.c.group_seq)).returning(media_uses.c.hash)
    if hashes := set(db.execute(delete_uses, {"seqs": group_pks}).scalars()):
        is_unused = ~sa.exists().where(media_uses.c.hash == media.c.hash)
        db.execute(media.delete().where(_HAS_LISTED_HASH, is_unused), {"hashes": list(hashes)})


def _media_of(record: Experience) -> dict[str, np.ndarray]:
    return {name: array for name, array in record.inputs.items() if is_media_input(name)}


def _with_inputs(record: Experience, arrays: dict[str, np.ndarray]) -> Experience:
    if not arrays:
        return record
    return construct_unchecked(Experience, {**vars(record), "inputs": {**record.inputs, **arrays}})


def _pack(pixels: np.ndarray) -> bytes:
    return encode_frame([pixels.dtype.str, pixels.shape], [zlib.compress(pixels.tobytes(), 1)])


def _unpack(blob: bytes | None) -> np.ndarray:
    if blob is None:
        raise CorruptPayload("one of its images or videos is missing")
    (dtype, shape), offset = decode_frame(blob)
    return frozen(np.frombuffer(zlib.decompress(blob[offset:]), dtype).reshape(shape).copy())
