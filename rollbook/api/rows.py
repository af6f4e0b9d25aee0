"""Write tasks that are held in memory, such as a list, a Dataset or a DataFrame, to a JSON Lines file."""

import datetime
import decimal
import io
import json
import math
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rollbook.data.readers import WITH_NULLS_KEY, arrow_rows
from rollbook.errors import ConfigError
from rollbook.media import data_url

# A file's path under one of these keys is made absolute, since the reader would resolve it from the file's folder.
_MEDIA_KEYS = ("image", "images", "video", "videos")
_PART_KEYS = ("path", "url", "image_url")
_DATA_SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv", ".gz")


def write_rows(key: str, tasks: object, path: Path) -> None:
    """`key` is the config key that the tasks were given for, which errors name."""
    number = 0
    with path.open("w") as file:
        for number, row in enumerate(_rows_of(key, tasks), 1):
            if not isinstance(row, Mapping | str):
                raise ConfigError(f"Row {number} of {key} must be a dictionary or a prompt, not {row!r:.60}.")
            if isinstance(row, str) and row.endswith(_DATA_SUFFIXES) and os.path.isfile(row):
                raise ConfigError(f"{key} lists the file {row} as a prompt. For several files, use tasks.sources.")
            try:
                file.write(json.dumps(_as_json({"prompt": row} if isinstance(row, str) else row)) + "\n")
            except TypeError as error:
                raise ConfigError(f"Row {number} of {key} cannot be stored: {error}") from error
    if not number:
        raise ConfigError(f"{key} has no rows.")


def _rows_of(key: str, tasks: Any) -> Iterable[object]:
    if isinstance(tasks, Mapping):
        raise ConfigError(f"{key} has the keys {list(tasks)!r:.80}. Pass one split of a dataset, or a list of rows.")
    if _is_instance(tasks, "pandas", "DataFrame"):
        return tasks.astype(object).where(tasks.notna(), None).to_dict("records")
    if _is_instance(tasks, "datasets", "Dataset") and tasks.format["type"] != "custom":
        return _arrow_rows(tasks.with_format("arrow").iter(256))  # The Arrow format leaves images undecoded.
    if _is_instance(tasks, "pyarrow", "Table"):
        return _arrow_rows(tasks.to_batches(256))
    if _is_instance(tasks, "polars", "DataFrame"):
        return _rows_of(key, tasks.to_arrow())
    if isinstance(tasks, set | frozenset) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
        raise ConfigError(f"{key} must be a path, a list of rows, a Dataset or a DataFrame, not {tasks!r:.60}.")
    return tasks


def _is_instance(value: object, module: str, name: str) -> bool:
    """Check the type without importing its library, which need not be installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, object]]:
    """Yield the rows as a Parquet file would give them: Arrow's nested nulls reach only a reward written for TRL."""
    for batch in batches:
        for row in arrow_rows(batch):
            nested = {name: cell for name, cell in row.with_nulls.items() if cell is not None}
            yield dict.fromkeys(batch.schema.names) | row | ({WITH_NULLS_KEY: nested} if nested else {})


def _as_json(value: object, is_media: bool = False) -> object:
    match value:
        case str():
            return os.path.abspath(value) if is_media and os.path.isfile(value) else value
        case float():
            return None if math.isnan(value) else value  # pandas marks a missing value with NaN.
        case None | int():
            return value
        case Mapping() if value.keys() == {"bytes", "path"}:  # an undecoded image of a Hugging Face dataset
            return _as_json(value["bytes"] or value["path"], is_media=True)
        case Mapping():
            is_part = is_media or value.get("type") in ("image", "image_url", "video")
            media_keys = _MEDIA_KEYS + _PART_KEYS if is_part else _MEDIA_KEYS
            return {str(key): _as_json(item, key in media_keys) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item, is_media) for item in value]
        case np.ndarray() | np.generic():
            return _as_json(value.tolist(), is_media)
        case Image.Image():
            (value.convert("RGB") if value.mode == "CMYK" else value).save(png := io.BytesIO(), "PNG")
            return _as_json(png.getvalue())
        case bytes():
            return data_url(value)
        case Path() | decimal.Decimal() | uuid.UUID() | datetime.date() | datetime.time():
            return _as_json(str(value), is_media)
    raise TypeError(f"it holds a {type(value).__name__}, which JSON cannot represent.")
