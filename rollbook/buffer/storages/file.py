"""The file storage: append-only Parquet files, called segments, which any Arrow reader can open.

Each `put` writes new segments, with one row for each record. An SQLite index holds the groups' state and serves the SQL
views. A group's payload in that index is only a pointer to its rows in a segment.
"""

import itertools
import json
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa
from numpy.typing import DTypeLike

from rollbook import experience
from rollbook.buffer.schema import LAST_GROUP_PK, payloads
from rollbook.buffer.serialization import CorruptPayload, decode_frame, encode_frame
from rollbook.buffer.storages.sqlite import SqliteStorage
from rollbook.errors import StorageError
from rollbook.experience import MAX_GROUP_RECORDS, TOKEN_ARRAYS, Experience, Group
from rollbook.utils import atomic_io
from rollbook.utils.text import sanitize_optional_text, sanitized_json
from rollbook.utils.token_arrays import frozen

SEGMENT_RECORDS = 128  # A larger put is split into several segments, so that reading one group loads little else.
ROW_GROUP_TOKENS = 2**19

_TEXT_FIELDS = (
    *("task_id", "episode_id", "prompt", "response"),
    *("finish_reason", "stop_reason", "truncate_status", "message_layout"),
)
_NUMBER_FIELDS = {
    **dict.fromkeys(("turn", "policy_version", "top_k"), pa.int32()),
    **dict.fromkeys(("reward", "priority", "temperature", "top_p"), pa.float64()),
}


class FileStorage(SqliteStorage):
    """A buffer in a folder of Parquet segments, each named after the primary key of its first group.

    A segment is written under the index's write lock, before the index commits. A writer that dies in between leaves
    segments that the index does not know. The next writer hides them by renaming. It does not delete them, because an
    index that was restored from a backup looks the same.
    """

    def __init__(self, folder: Path, read_only: bool = False) -> None:
        self._segment_dir = folder / "segments"
        self._cached: tuple[tuple[int, int], _Segment] | None = None  # Neighbouring groups are usually read together.
        index = folder / "index.db"
        if not (index.exists() and index.stat().st_size) and any(self._segment_dir.glob("*.parquet")):
            raise StorageError(f"{folder} has segments but no index.db. Restore it, or use another folder.")
        super().__init__(index, read_only)
        if not read_only:
            self.write(FileStorage._hide_uncommitted)

    def pack(self, groups: Sequence[tuple[int, Group]]) -> list[bytes]:
        segments: list[list[tuple[int, Group]]] = []
        record_count = 0
        for group_pk, group in groups:
            if not segments or record_count >= SEGMENT_RECORDS:
                segments.append([])
                record_count = 0
            segments[-1].append((group_pk, group))
            record_count += len(group.experiences)
        first_pk, _ = groups[0]
        try:
            if self._segment_path(first_pk).exists():
                self._hide_segments_from(first_pk)
            return [pointer for segment in segments for pointer in self._write_segment(segment)]
        except OSError as error:
            raise StorageError(f"Cannot write to {self._segment_dir}: {error.strerror}. Nothing was stored.") from error

    def unpack(self, data: bytes, texts: Sequence[tuple[str, str]]) -> list[Experience]:
        (first_pk, checksum, start, count), _ = decode_frame(data)
        if self._cached is None or self._cached[0] != (first_pk, checksum):
            path = self._segment_path(first_pk)
            try:
                content = path.read_bytes()
            except OSError as error:
                raise CorruptPayload(f"cannot read {path}: {error.strerror}") from error
            if zlib.crc32(content) != checksum:
                raise CorruptPayload(f"the checksum of {path} does not match")
            self._cached = (first_pk, checksum), _Segment(content)
        return self._cached[1].records(start, count)

    def reclaim(self) -> None:
        first_pks = self._list_segments()
        any_payload = sa.select(payloads.c.group_seq).limit(1)
        for first_pk, next_first_pk in zip(first_pks, [*first_pks[1:], 2**62], strict=False):
            if not self.execute(any_payload.where(payloads.c.group_seq.between(first_pk, next_first_pk - 1))).first():
                self._segment_path(first_pk).unlink()

    def _write_segment(self, groups: Sequence[tuple[int, Group]]) -> list[bytes]:
        """Write groups to a new segment, and return a pointer to each group's rows."""
        first_pk, _ = groups[0]
        content = _encode_segment(groups)
        with atomic_io.atomic_path(self._segment_path(first_pk)) as partial:
            partial.write_bytes(content)
        checksum = zlib.crc32(content)
        pointers, start = [], 0
        for _, group in groups:
            pointers.append(encode_frame([first_pk, checksum, start, len(group.experiences)]))
            start += len(group.experiences)
        return pointers

    def _hide_uncommitted(self) -> None:
        atomic_io.remove_partial_files(self._segment_dir)
        self._hide_segments_from((self.execute(LAST_GROUP_PK).scalar() or 0) + 1)

    def _hide_segments_from(self, group_pk: int) -> None:
        for first_pk in reversed(self._list_segments()):
            if first_pk >= group_pk:
                hidden = self._segment_dir / f".{first_pk:012d}.{time.time_ns()}.unacknowledged"
                self._segment_path(first_pk).rename(hidden)

    def _list_segments(self) -> list[int]:
        return sorted(int(path.stem) for path in self._segment_dir.glob("[0-9]" * 12 + ".parquet"))

    def _segment_path(self, first_pk: int) -> Path:
        return self._segment_dir / f"{first_pk:012d}.parquet"


class _Segment:
    """Reads records from the bytes of a segment. It caches the Parquet row group that it read last."""

    def __init__(self, content: bytes) -> None:
        self._file = pq.ParquetFile(pa.BufferReader(content))
        self._cached: tuple[int, pa.Table] | None = None

    def records(self, start: int, count: int) -> list[Experience]:
        records: list[Experience] = []
        for index in range(self._file.num_row_groups):
            row_count = self._file.metadata.row_group(index).num_rows
            if start < row_count and len(records) < count:
                if self._cached is None or self._cached[0] != index:
                    self._cached = index, self._file.read_row_group(index, use_threads=False)
                records += _from_table(self._cached[1].slice(start, count - len(records)))
            start = max(0, start - row_count)
        return records


def _encode_segment(groups: Sequence[tuple[int, Group]]) -> pa.Buffer:
    """Return groups as a Parquet file. Every row holds its whole context, so one row group is expanded at a time."""
    rows = [
        (group_pk * MAX_GROUP_RECORDS + position, group.id, record)
        for group_pk, group in groups
        for position, record in enumerate(group.experiences)
    ]
    longest = max(experience.token_count(record) for _, _, record in rows)
    row_group_size = max(1, ROW_GROUP_TOKENS // max(1, longest))
    first_table = _to_table(rows[:row_group_size])
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
    with pq.ParquetWriter(sink, first_table.schema, compression="zstd", compression_level=1, **options) as writer:
        writer.write_table(first_table)
        for start in range(row_group_size, len(rows), row_group_size):
            writer.write_table(_to_table(rows[start : start + row_group_size]))
    return sink.getvalue()


def _to_table(rows: Sequence[tuple[int, str, Experience]]) -> pa.Table:
    record_ids, group_ids, records = zip(*rows, strict=True)
    columns = {"id": pa.array(record_ids, pa.int64()), "group_id": pa.array(group_ids, pa.string())}
    # Parquet cannot hold all of Python's strings. The `exact` column has the original of each field that was altered.
    exact: list[dict[str, object]] = [{} for _ in records]
    for name in (*_TEXT_FIELDS, "info"):
        texts = []
        for record, originals in zip(records, exact, strict=True):
            value = getattr(record, name)
            text = sanitized_json(value) if name == "info" else sanitize_optional_text(value)
            texts.append(text)
            if text and "\ufffd" in text:
                originals[name] = value
        columns[name] = pa.array(texts, pa.string())
    for name, arrow_type in _NUMBER_FIELDS.items():
        columns[name] = pa.array([getattr(record, name) for record in records], arrow_type)
    for name, dtype in TOKEN_ARRAYS.items():
        columns[name] = _to_list_array([getattr(record, name) for record in records], dtype)
    columns["inputs"] = pa.array([_encode_inputs(record) for record in records], INPUTS)
    columns["exact"] = pa.array([json.dumps(originals) if originals else None for originals in exact], pa.string())
    return pa.table(columns)


def _from_table(table: pa.Table) -> list[Experience]:
    columns = table.drop_columns(["id", "group_id", *TOKEN_ARRAYS]).to_pydict()
    arrays = {name: _from_list_column(table[name]) for name in TOKEN_ARRAYS}
    records = []
    for row in range(table.num_rows):
        values = {name: column[row] for name, column in columns.items()}
        values["info"] = json.loads(values["info"])
        values["inputs"] = {
            entry["name"]: np.frombuffer(entry["data"], entry["dtype"]).reshape(entry["shape"])
            for entry in values["inputs"]
        }
        values |= json.loads(values.pop("exact") or "{}")
        for name in TOKEN_ARRAYS:
            array = arrays[name][row]
            values[name] = None if array is None else frozen(array.copy())
            if array is not None and values["turn"]:  # Only a later turn repeats a context.
                values[name] = experience.compact(name, values[name], values["episode_id"])
        records.append(experience.construct_unchecked(Experience, values))
    return records


def _from_list_column(column: pa.ChunkedArray) -> list[np.ndarray | None]:
    arrays: list[np.ndarray | None] = []
    for chunk in column.chunks:
        if chunk.null_count == len(chunk):
            arrays += [None] * len(chunk)
            continue
        offsets = chunk.offsets.to_numpy().tolist()
        values = chunk.values[offsets[0] : offsets[-1]].to_numpy(zero_copy_only=False)
        for row, (start, end) in enumerate(itertools.pairwise(offsets)):
            is_null = start == end and not chunk[row].is_valid
            arrays.append(None if is_null else values[start - offsets[0] : end - offsets[0]])
    return arrays


def _to_list_array(arrays: Sequence[np.ndarray | None], dtype: DTypeLike) -> pa.Array:
    offsets = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)], dtype=np.int32)
    values = np.concatenate([np.empty(0, dtype), *(array for array in arrays if array is not None)])
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array([array is None for array in arrays]))


def _encode_inputs(record: Experience) -> list[tuple[object, ...]]:
    return [(name, array.dtype.str, array.shape, array.tobytes()) for name, array in record.inputs.items()]


INPUTS = pa.list_(
    pa.struct([("name", pa.string()), ("dtype", pa.string()), ("shape", pa.list_(pa.int64())), ("data", pa.binary())])
)
