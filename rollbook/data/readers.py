"""Rows from wherever `tasks.path` points: a file of any format, a Hugging Face dataset or a function."""

import base64
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rollbook import errors, plugins
from rollbook.data import delimited, json_rows
from rollbook.data.columns import USUAL_NAMES
from rollbook.errors import ConfigError, import_extra, suggest
from rollbook.experience import as_json

_CSV = (".csv", ".tsv")
_HEADER_NAMES = {"seed", *(name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier)}
_BINARY = "data:;base64,"
MAX_GENERATED_ROWS = 100_000_000

Origin = Path | plugins.Spec
Row = dict[str, Any]


class ArrowRow(Row):
    """A row of Parquet or of a Hugging Face dataset, without its nulls.

    Arrow gives every row the keys of all rows, with nulls, which would change a tool's schema or a message.
    `with_nulls` holds the columns that lost something, as they were.
    """

    def __init__(self, columns: Row) -> None:
        super().__init__(_from_arrow(columns, keep_nulls=False))
        whole = _from_arrow(columns, keep_nulls=True)
        self.with_nulls = {name: value for name, value in whole.items() if name not in self or value != self[name]}


def name_of(origin: Origin) -> str:
    return str(origin) if isinstance(origin, Path) else plugins.label("tasks", origin)


def filled(origin: Origin, row: Row) -> Row:
    """Without the empty cells of a CSV file, which has no other way to leave a value out."""
    is_csv = isinstance(origin, Path) and origin.suffix.lower() in _CSV
    return {name: value for name, value in row.items() if value} if is_csv else row


def rows_of(origin: Origin, named_columns: Collection[str] = ()) -> Iterator[tuple[str, Row]]:
    """Each row with its place, for messages. A file whose name ends otherwise than in a known way is JSON.

    `named_columns` are those that the config names, which help to find a CSV file's header.
    """
    if not isinstance(origin, Path):
        return _within_limit(origin, _generated(origin))
    if origin.suffix.lower() in _CSV:
        rows = delimited.read_rows(origin, _header_names(named_columns), strip_spaces=True)
        return ((f"line {n}", {name: cell for name, cell in row.items() if name or cell}) for n, row in rows)
    if origin.suffix.lower() != ".parquet":
        return ((f"line {number}", row) for number, row in json_rows.read_json_rows(origin))
    from rollbook.data import writers  # PyArrow is slow to import

    return _within_limit(origin, ((f"row {n}", ArrowRow(row)) for n, row in writers.read_parquet(origin)))


def delimiter_of(origin: Origin, named_columns: Collection[str] = ()) -> str | None:
    """Return the delimiter of a CSV or TSV file, and None for any other origin."""
    if not isinstance(origin, Path) or origin.suffix.lower() not in _CSV:
        return None
    return delimited.find_dialect(origin, _header_names(named_columns)).delimiter


def seeds(count: int, first: int = 0) -> Iterator[Row]:
    """For environments and games that make their own problems."""
    return ({"seed": seed} for seed in range(first, first + count))


def huggingface(path: str, subset: str | None = None, split: str = "train") -> Iterator[Row]:
    """A dataset on the hub, a folder of data files, or what `save_to_disk` wrote."""
    datasets = import_extra("datasets", "datasets")
    saved = any(os.path.isfile(os.path.join(path, name)) for name in ("state.json", "dataset_dict.json"))
    found = datasets.load_from_disk(path) if saved else datasets.load_dataset(path, subset, split=split)
    if isinstance(found, datasets.DatasetDict):
        if split not in found:
            raise ConfigError(f"{path} has no split '{split}'. {suggest(split, found)}")
        found = found[split]
    for table in found.with_format("arrow").iter(256):  # as Arrow, so that images stay the bytes that they are
        yield from map(ArrowRow, table.to_pylist())


def _header_names(named_columns: Collection[str]) -> set[str]:
    return _HEADER_NAMES | {name.strip().casefold() for name in named_columns}


def _generated(spec: plugins.Spec) -> Iterator[tuple[str, Row]]:
    function, options = plugins.check("tasks", spec)
    try:
        for number, row in enumerate(function(**options), 1):
            if number > MAX_GENERATED_ROWS:
                raise ValueError(f"it gives more than {MAX_GENERATED_ROWS:,} rows")
            checked = as_json(f"row {number}", row)
            yield f"row {number}", row if isinstance(row, ArrowRow) else checked
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The tasks {name_of(spec)} failed: {errors.describe_failure(error)}") from error


def _within_limit(origin: Origin, rows: Iterator[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """Apply the limit that the readers of text files apply as they read."""
    for place, row in rows:
        if _characters(row) > json_rows.MAX_LINE_CHARACTERS:
            cause = f"the row is longer than {json_rows.MAX_LINE_CHARACTERS:,} characters"
            raise ConfigError(f"{name_of(origin)}, {place}: {cause}.")
        yield place, row


def _characters(value: Any) -> int:
    """An image or a video that a row holds as bytes is not text, and has limits of its own."""
    if isinstance(value, dict):
        return sum(len(key) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return len(value) + sum(map(_characters, value))
    return len(value) if isinstance(value, str) and not value.startswith(_BINARY) else 1


def _from_arrow(value: Any, keep_nulls: bool) -> Any:
    """The value in JSON's types. A field that is NaN counts as null, as pandas means it."""
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes) or value.keys() == {"bytes", "path"}:  # an image or a video
            return _from_arrow(value["bytes"] or value["path"], keep_nulls)
        fields = {
            key: _from_arrow(item, keep_nulls) for key, item in value.items() if item is not None and item == item
        }
        return dict.fromkeys(value) | fields if keep_nulls else fields
    if isinstance(value, list | tuple):
        return [_from_arrow(item, keep_nulls) for item in value]
    if isinstance(value, bytes):
        return f"{_BINARY}{base64.b64encode(value).decode()}"
    return value if value is None or isinstance(value, str | int | float) else str(value)
