"""Writes a stream of rows to a Parquet, JSON Lines or CSV file."""

import base64
import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.buffer.storages import file
from rollbook.data import MAX_ROW_CHARACTERS, Row
from rollbook.errors import ConfigError

FORMATS = {".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}
ROW_GROUP_BYTES = 32 * 2**20

ColumnType = type | str  # a key of `_ARROW_TYPES`, or a NumPy scalar type, which stands for an array of it
Columns = Mapping[str, ColumnType]

_ARROW_TYPES = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    "json": pa.string(),
    "inputs": file.INPUTS,
    "messages": pa.list_(pa.struct([("role", pa.string()), ("content", pa.string()), ("weight", pa.int8())])),
}
_FORMULA = tuple("=+-@\t\r\n'")  # with the apostrophe itself, so that the guard can be undone


def format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"The name of {path} must end in .parquet, .jsonl or .csv, which sets its format.")
    return FORMATS[path.suffix.lower()]


def write(path: Path, file_format: str, columns: Columns, rows: Iterable[Row]) -> None:
    {"parquet": _write_parquet, "jsonl": _write_jsonl, "csv": _write_csv}[file_format](path, columns, rows)


def needs_apostrophe(text: str) -> bool:
    """Return whether a CSV export puts an apostrophe before this text, so that no spreadsheet runs it as a formula."""
    return text.lstrip(" ").startswith(_FORMULA)


def _write_parquet(path: Path, columns: Columns, rows: Iterable[Row]) -> None:
    types = {name: _ARROW_TYPES.get(kind) or pa.list_(pa.from_numpy_dtype(kind)) for name, kind in columns.items()}
    schema = pa.schema(types)
    json_columns = [name for name, kind in columns.items() if kind == "json"]
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        batch: list[Row] = []
        batch_bytes = 0
        for row in rows:
            batch.append(row | {name: _to_json(row[name]) for name in json_columns if row.get(name) is not None})
            batch_bytes += _estimate_bytes(batch[-1])
            if batch_bytes >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(batch, schema))
                batch, batch_bytes = [], 0
        writer.write_table(pa.Table.from_pylist(batch, schema))


def _write_jsonl(path: Path, columns: Columns, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(
            _within_limit(_to_json({name: row[name] for name in columns if name in row}) + "\n") for row in rows
        )


def _write_csv(path: Path, columns: Columns, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_csv_cell(row[name]) for name in columns] for row in rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, str):
        return _within_limit(f"'{value}" if needs_apostrophe(value) else value)
    return value if value is None or isinstance(value, int | float) else _within_limit(_to_json(value))


def _to_json(value: object) -> str:
    """Return compact JSON. A lone surrogate, which UTF-8 cannot encode, is written as its JSON escape."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_encode_array_or_bytes)
    return text.encode("utf-8", "backslashreplace").decode()


def _encode_array_or_bytes(value: np.ndarray | bytes) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return (value.view(np.uint8) if value.dtype == np.bool_ else value).tolist()


def _within_limit(text: str) -> str:
    """Return the text, or fail if it is too long for `rollbook import` to read back."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise ConfigError(f"A record takes over {MAX_ROW_CHARACTERS:,} characters as text. Export to Parquet.")
    return text


def _estimate_bytes(value: object) -> int:
    if isinstance(value, dict | list):
        return 64 + sum(map(_estimate_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, np.ndarray) else 32 + (len(value) if isinstance(value, str | bytes) else 0)
