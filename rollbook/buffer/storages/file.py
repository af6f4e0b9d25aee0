"""Append-only Parquet segments, one a put, with an SQLite index that holds their state and serves the views."""

import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import sqlalchemy as sa

from rollbook.buffer.schema import LAST_GROUP_PK, payloads
from rollbook.buffer.serialization import CorruptPayload, decode_frame, encode_frame
from rollbook.buffer.storages import parquet
from rollbook.buffer.storages.sqlite import SqliteStorage
from rollbook.errors import StorageError
from rollbook.experience import Experience, Group
from rollbook.utils import atomic_io

SEGMENT_RECORDS = 128  # a larger put is split, so that reading one group never loads much else


class FileStorage(SqliteStorage):
    """A segment is named for its first seq and written under the index's write lock, before the index commits.

    A writer that dies in between leaves segments beyond the last seq, which the next writer hides. It does not
    delete them: an index that was restored from a backup looks the same.
    """

    def __init__(self, folder: Path, read_only: bool = False) -> None:
        self._segments = folder / "segments"
        self._latest: tuple[tuple[int, int], parquet.Segment] | None = None  # neighbours are read together
        index = folder / "index.db"
        if not (index.exists() and index.stat().st_size) and any(self._segments.glob("*.parquet")):
            raise StorageError(f"{folder} has segments but no index.db. Restore it, or use another folder.")
        super().__init__(index, read_only)
        if not read_only:
            self.write(FileStorage._hide_unacknowledged)

    def pack(self, groups: Sequence[tuple[int, Group]]) -> list[bytes]:
        parts: list[list[tuple[int, Group]]] = []
        size = SEGMENT_RECORDS
        for seq, group in groups:
            if size >= SEGMENT_RECORDS:
                parts.append([])
                size = 0
            parts[-1].append((seq, group))
            size += len(group.experiences)
        try:
            if self._segment(groups[0][0]).exists():
                self._hide_from(groups[0][0])
            return [pointer for part in parts for pointer in self._append(part)]
        except OSError as error:
            raise StorageError(f"Cannot write to {self._segments}: {error.strerror}. Nothing was stored.") from error

    def unpack(self, data: bytes, texts: Sequence[tuple[str, str]]) -> list[Experience]:
        (first_seq, checksum, start, count), _ = decode_frame(data)
        if self._latest is None or self._latest[0] != (first_seq, checksum):
            path = self._segment(first_seq)
            try:
                content = path.read_bytes()
            except OSError as error:
                raise CorruptPayload(f"cannot read {path}: {error.strerror}") from error
            if zlib.crc32(content) != checksum:
                raise CorruptPayload(f"the checksum of {path} does not match")
            self._latest = (first_seq, checksum), parquet.Segment(content)
        return self._latest[1].records(start, count)

    def reclaim(self) -> None:
        firsts = self._listing()
        needed = sa.select(payloads.c.group_seq).limit(1)
        for first, following in zip(firsts, [*firsts[1:], 2**62], strict=False):
            if not self.execute(needed.where(payloads.c.group_seq.between(first, following - 1))).first():
                self._segment(first).unlink()

    def _append(self, part: Sequence[tuple[int, Group]]) -> list[bytes]:
        content = parquet.encode(part)
        with atomic_io.atomic_path(self._segment(part[0][0])) as partial:
            partial.write_bytes(content)
        checksum, pointers, start = zlib.crc32(content), [], 0
        for _, group in part:
            pointers.append(encode_frame([part[0][0], checksum, start, len(group.experiences)]))
            start += len(group.experiences)
        return pointers

    def _hide_unacknowledged(self) -> None:
        atomic_io.remove_partial_files(self._segments)
        self._hide_from((self.execute(LAST_GROUP_PK).scalar() or 0) + 1)

    def _hide_from(self, seq: int) -> None:
        for first in reversed(self._listing()):
            if first >= seq:
                self._segment(first).rename(self._segments / f".{first:012d}.{time.time_ns()}.unacknowledged")

    def _listing(self) -> list[int]:
        return sorted(int(path.stem) for path in self._segments.glob("[0-9]" * 12 + ".parquet"))

    def _segment(self, first_seq: int) -> Path:
        return self._segments / f"{first_seq:012d}.parquet"
