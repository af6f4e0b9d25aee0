"""Streams of rows to and from Parquet, JSON Lines and CSV.

A column's kind is `str`, `int`, `float`, a NumPy type for an array of it, "json", "inputs" or "messages".
"""

import base64
import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.buffer.storages import parquet
from rollbook.data import delimited, json_rows
from rollbook.errors import ConfigError

FORMATS = {".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}
ROW_GROUP_BYTES = 32 * 2**20

Row = dict[str, Any]
Columns = Mapping[str, Any]

_ARROW = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    "json": pa.string(),
    "inputs": parquet.INPUTS,
    "messages": pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())])),
}
_FORMULA = tuple("=+-@\t\r\n'")  # with the apostrophe itself, so that the guard can be undone


def format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"The name of {path} must end in .parquet, .jsonl or .csv, which sets its format.")
    return FORMATS[path.suffix.lower()]


def write(path: Path, format: str, columns: Columns, rows: Iterable[Row]) -> None:
    {"parquet": _write_parquet, "jsonl": _write_jsonl, "csv": _write_csv}[format](path, columns, rows)


def read(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row's place, for messages, and its values as the file has them. `typed` makes them what they were."""
    readers: dict[str, Callable[[Path], Iterator[tuple[int, Row]]]] = {"parquet": read_parquet, "csv": _read_csv}
    format = format_of(path)
    for number, row in readers.get(format, json_rows.read_json_rows)(path):
        yield f"{path}, {'row' if format == 'parquet' else 'line'} {number}", row


def typed(name: str, value: Any, kind: Any) -> Any:
    if kind is str:
        if not isinstance(value, str):
            raise ValueError(f"{name} must be text, not {value!r:.80}")
        return value
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            wanted = "a number, written as 1234.5" if kind in (int, float) else "JSON"
            raise ValueError(f"{name} must be {wanted}, not {value!r:.80}") from None
    if kind in (int, float) and (isinstance(value, bool) or not isinstance(value, int | float)):
        raise ValueError(f"{name} must be a number, not {value!r:.80}")
    if kind is int and isinstance(value, float) and value.is_integer():  # a data frame's column that had gaps
        return int(value)
    if kind == "inputs" and isinstance(value, list):
        for each in value:
            if isinstance(each, dict) and isinstance(each.get("data"), str):
                each["data"] = base64.b64decode(each["data"], validate=True)
    return value


def is_guarded(text: str) -> bool:
    """Whether CSV has this text behind an apostrophe, which keeps a spreadsheet from running it as a formula."""
    return text.lstrip(" ").startswith(_FORMULA)


def _write_parquet(path: Path, columns: Columns, rows: Iterable[Row]) -> None:
    types = {name: _ARROW.get(kind) or pa.list_(pa.from_numpy_dtype(kind)) for name, kind in columns.items()}
    schema, as_text = pa.schema(types), [name for name, kind in columns.items() if kind == "json"]
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        batch: list[Row] = []
        size = 0
        for row in rows:
            batch.append(row | {name: _json(row[name]) for name in as_text if row[name] is not None})
            size += _size(batch[-1])
            if size >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(batch, schema))
                batch, size = [], 0
        writer.write_table(pa.Table.from_pylist(batch, schema))


def _write_jsonl(path: Path, columns: Columns, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(_readable(f"{_json({name: row[name] for name in columns})}\n") for row in rows)


def _write_csv(path: Path, columns: Columns, rows: Iterable[Row]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return _readable(f"'{value}" if is_guarded(value) else value)
        return value if value is None or isinstance(value, int | float) else _readable(_json(value))

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([cell(row[name]) for name in columns] for row in rows)


def read_parquet(path: Path) -> Iterator[tuple[int, Row]]:
    try:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=64, use_threads=False)
            yield from enumerate((row for batch in batches for row in _python_rows(batch)), 1)
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"Cannot read {path} as Parquet: {error}") from error


def _python_rows(batch: pa.RecordBatch) -> Iterator[Row]:
    """Large rows are converted one at a time, because Python's lists take many times the memory of Arrow's."""
    step = 1 if batch.nbytes > 2**20 else max(1, len(batch))
    for start in range(0, len(batch), step):
        yield from batch.slice(start, step).to_pylist()


def _read_csv(path: Path) -> Iterator[tuple[int, Row]]:
    """In a file that `export` wrote, an apostrophe may be a guard, and an empty cell is null."""
    for line, row in delimited.read_rows(path, ("group_id",), strip_spaces=False):
        yield line, {name: _unguarded(cell) for name, cell in row.items() if cell}


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and is_guarded(cell[1:]) else cell


def _json(value: Any) -> str:
    """A lone surrogate, which UTF-8 cannot hold, comes out as its JSON escape."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    return text.encode("utf-8", "backslashreplace").decode()


def _plain(value: np.ndarray | bytes) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return (value.view(np.uint8) if value.dtype == np.bool_ else value).tolist()


def _readable(text: str) -> str:
    if len(text) > json_rows.MAX_LINE_CHARACTERS:
        raise ConfigError(
            f"A record takes over {json_rows.MAX_LINE_CHARACTERS:,} characters as text. Export to Parquet."
        )
    return text


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return 64 + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, np.ndarray) else 32 + (len(value) if isinstance(value, str | bytes) else 0)
