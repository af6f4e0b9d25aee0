"""Records as the rows of a Parquet file that any Arrow reader can use."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.experience import (
    FIELDS,
    MAX_GROUP_RECORDS,
    TOKEN_ARRAYS,
    Experience,
    Group,
    compact,
    construct_unchecked,
    frozen,
)
from rollbook.utils.text import sanitize_text, sanitized_json

ROW_GROUP_TOKENS = 2**19

_TEXTS = ("task_id", "episode_id", "prompt", "response", "finish_reason", "stop_reason", "truncate_status")
_NUMBERS = {
    **dict.fromkeys(("turn", "policy_version", "top_k"), pa.int32()),
    **dict.fromkeys(("reward", "priority", "temperature", "top_p"), pa.float64()),
}
INPUTS = pa.list_(
    pa.struct([("name", pa.string()), ("dtype", pa.string()), ("shape", pa.list_(pa.int64())), ("data", pa.binary())])
)


def encode(groups: Sequence[tuple[int, Group]]) -> pa.Buffer:
    """Every row holds its whole context, so the rows are expanded and written one row group at a time."""
    rows = [(seq, group, position) for seq, group in groups for position in range(len(group.experiences))]
    longest = max(len(vars(record)["tokens"]) for _, group in groups for record in group.experiences)
    step = max(1, ROW_GROUP_TOKENS // max(1, longest))
    table, sink = _table(rows[:step]), pa.BufferOutputStream()
    options = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
    with pq.ParquetWriter(sink, table.schema, compression="zstd", compression_level=1, **options) as writer:
        writer.write_table(table)
        for start in range(step, len(rows), step):
            writer.write_table(_table(rows[start : start + step]))
    return sink.getvalue()


class Segment:
    """Reads records from an encoded segment. It keeps the latest row group, since neighbours are read together."""

    def __init__(self, data: bytes) -> None:
        self._file = pq.ParquetFile(pa.BufferReader(data))
        self._latest: tuple[int, pa.Table] | None = None

    def records(self, start: int, count: int) -> list[Experience]:
        records: list[Experience] = []
        for index in range(self._file.num_row_groups):
            size = self._file.metadata.row_group(index).num_rows
            if start < size and len(records) < count:
                if self._latest is None or self._latest[0] != index:
                    self._latest = index, self._file.read_row_group(index, use_threads=False)
                records += _records_of(self._latest[1].slice(start, count - len(records)))
            start = max(0, start - size)
        return records


def _table(rows: Sequence[tuple[int, Group, int]]) -> pa.Table:
    records = [group.experiences[position] for _, group, position in rows]
    columns = {
        "id": pa.array([seq * MAX_GROUP_RECORDS + position for seq, _, position in rows], pa.int64()),
        "group_id": pa.array([group.id for _, group, _ in rows], pa.string()),
    }
    exact: list[dict[str, Any]] = [{} for _ in records]  # the fields that their own columns cannot hold as they are
    for name in (*_TEXTS, "info"):
        texts = []
        for record, corrections in zip(records, exact, strict=True):
            value = getattr(record, name)
            texts.append(sanitized_json(value) if name == "info" else value and sanitize_text(value))
            if "\ufffd" in (texts[-1] or ""):
                corrections[name] = value
        columns[name] = pa.array(texts, pa.string())
    for name, kind in _NUMBERS.items():
        columns[name] = pa.array([getattr(record, name) for record in records], kind)
    for name, dtype in TOKEN_ARRAYS.items():
        columns[name] = _lists([getattr(record, name) for record in records], dtype)
    columns["inputs"] = pa.array([_input_rows(record) for record in records], INPUTS)
    columns["exact"] = pa.array([json.dumps(each) if each else None for each in exact], pa.string())
    return pa.table(columns)


def _records_of(rows: pa.Table) -> list[Experience]:
    columns = {name: rows[name].to_pylist() for name in (*_TEXTS, *_NUMBERS)}
    columns["info"] = [json.loads(text) for text in rows["info"].to_pylist()]
    columns["inputs"] = [{row["name"]: _input(row) for row in named} for named in rows["inputs"].to_pylist()]
    for name in TOKEN_ARRAYS:
        cells = zip(rows[name], columns["episode_id"], strict=True)
        columns[name] = [compact(name, _array(cell.values), id_) if cell.is_valid else None for cell, id_ in cells]
    return [
        construct_unchecked(Experience, {name: columns[name][row] for name in FIELDS} | json.loads(exact or "{}"))
        for row, exact in enumerate(rows["exact"].to_pylist())
    ]


def _lists(arrays: Sequence[np.ndarray | None], dtype: Any) -> pa.Array:
    offsets = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)], dtype=np.int32)
    values = np.concatenate([np.empty(0, dtype), *(array for array in arrays if array is not None)])
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array([array is None for array in arrays]))


def _array(values: pa.Array) -> np.ndarray:
    return frozen(values.to_numpy(zero_copy_only=False).copy())


def _input_rows(record: Experience) -> list[tuple[Any, ...]]:
    return [(name, array.dtype.str, array.shape, array.tobytes()) for name, array in record.inputs.items()]


def _input(row: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(row["data"], row["dtype"]).reshape(row["shape"])
