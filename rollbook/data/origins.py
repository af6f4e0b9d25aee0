"""Rows from wherever `tasks.path` points: a file of any format, a Hugging Face dataset or a function."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.data import jsonl
from rollbook.errors import ConfigError, import_extra, suggest
from rollbook.experience import as_json

_CSV = (".csv", ".tsv")
MAX_GENERATED_ROWS = 100_000_000

Origin = Path | plugins.Spec
Row = dict[str, Any]


def name_of(origin: Origin) -> str:
    return str(origin) if isinstance(origin, Path) else plugins.label("tasks", origin)


def filled(origin: Origin, row: Row) -> Row:
    """Without the empty cells of a CSV file, which has no other way to leave a value out."""
    is_csv = isinstance(origin, Path) and origin.suffix.lower() in _CSV
    return {name: value for name, value in row.items() if value} if is_csv else row


def rows_of(origin: Origin) -> Iterator[tuple[str, Row]]:
    """Each row with its place, for messages. A file whose name ends otherwise than in a known way is JSON."""
    if not isinstance(origin, Path):
        return _generated(origin)
    if origin.suffix.lower() not in (".parquet", *_CSV):
        return ((f"line {number}", row) for number, row in jsonl.read_rows(origin))
    from rollbook.data import row_files  # PyArrow is slow to import

    if origin.suffix.lower() == ".parquet":
        return ((f"row {number}", _from_arrow(row)) for number, row in row_files.read_parquet(origin))
    return ((f"line {number}", row) for number, row in row_files.read_csv(origin, exported=False))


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
        yield from map(_from_arrow, table.to_pylist())


def _generated(spec: plugins.Spec) -> Iterator[tuple[str, Row]]:
    function, options = plugins.check("tasks", spec)
    try:
        for number, row in enumerate(function(**options), 1):
            if number > MAX_GENERATED_ROWS:
                raise ValueError(f"it gives more than {MAX_GENERATED_ROWS:,} rows")
            yield f"row {number}", as_json(f"row {number}", row)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The tasks {name_of(spec)} failed: {plugins.describe_failure(error)}") from error


def _from_arrow(value: Any) -> Any:
    """Arrow gives every row the keys of all rows, with nulls, which would change a tool's schema. So those go."""
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes) or value.keys() == {"bytes", "path"}:  # an image or a video
            return _from_arrow(value["bytes"] or value["path"])
        return {key: _from_arrow(item) for key, item in value.items() if item is not None and item == item}
    if isinstance(value, list | tuple):
        return [_from_arrow(item) for item in value]
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    return value if value is None or isinstance(value, str | int | float) else str(value)
