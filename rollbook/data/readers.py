"""Reads rows from wherever `tasks.path` points: a JSON, CSV or Parquet file, a Hugging Face dataset or a function."""

import functools
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TextIO

from rollbook import plugins
from rollbook.data import MAX_ROW_CHARACTERS, BadLine, Row, delimited
from rollbook.data.columns import STANDARD_NAMES, normalize_name
from rollbook.errors import ConfigError, describe_failure, import_extra, suggest
from rollbook.experience import as_json
from rollbook.media import data_url

if TYPE_CHECKING:
    import pyarrow as pa

WITH_NULLS_KEY = (
    "__with_nulls__"  # Under this key, a row that `rollbook.train` has written holds `ArrowRow.with_nulls`.
)
MAX_GENERATED_ROWS = 100_000_000
JSON_CHUNK_CHARACTERS = 2**16
PROGRESS_BYTES = 2**23  # Reading a file of this size, or an eighth of it if compressed, shows a progress bar.

Source = Path | plugins.Spec  # a file, or a function that yields rows
LocatedRows = Generator[tuple[str, Row], None, None]  # each row with its location for errors, such as "line 3"

_HEADER_NAMES = {"seed", *(name for tiers in STANDARD_NAMES.values() for tier in tiers for name in tier)}
_BYTES_PREFIX = data_url(b"")
_PLAIN_TYPES = {str, int, bool}
_DECODER = json.JSONDecoder()
_NON_SPACE = re.compile(r"\S")
_MAY_FOLLOW = {"[": "{]", "{": ",]", ",": "{", "]": ""}  # In a JSON list of objects. "{" stands for a whole object.


def read_rows(source: Source, configured_columns: Collection[str] = ()) -> LocatedRows:
    """Yield the rows of a dataset. A file with an unknown extension is read as JSON, and a `.gz` is unpacked.

    `configured_columns` are the columns that the config names, which help to find the header of a CSV file.
    """
    if not isinstance(source, Path):
        return _limit_row_size(source, _read_function(source))
    if _is_csv(source):
        rows = read_csv(source, _header_names(configured_columns), strip_spaces=True)
        return ((location, {name: cell for name, cell in row.items() if name or cell}) for location, row in rows)
    if _format_suffix(source) == ".parquet":
        return _limit_row_size(source, read_parquet(source, arrow_rows))
    return ((location, ArrowRow.restore(row) if WITH_NULLS_KEY in row else row) for location, row in read_json(source))


def source_name(source: Source) -> str:
    return str(source) if isinstance(source, Path) else plugins.label("tasks", source)


def without_empty_cells(source: Source, row: Row) -> Row:
    """Drop the empty cells of a CSV row, because CSV has no other way to omit a value. Other rows are unchanged."""
    return {name: value for name, value in row.items() if value} if _is_csv(source) else row


def delimiter_of(source: Source, configured_columns: Collection[str]) -> str | None:
    """Return the delimiter of a CSV or TSV file, and None for any other source."""
    if not isinstance(source, Path) or not _is_csv(source):
        return None
    with _open_text(source, newline="", shows_progress=False) as file:
        return delimited.detect_dialect(file, _header_names(configured_columns)).delimiter


def seeds(count: int, first: int = 0) -> Iterator[Row]:
    """Yield rows that contain only a `seed`, for environments and games that generate their own problems."""
    return ({"seed": seed} for seed in range(first, first + count))


def huggingface(path: str, subset: str | None = None, split: str = "train") -> Iterator[Row]:
    """Yield the rows of a dataset on the Hub, a folder of data files, or a folder written by `save_to_disk`."""
    datasets = import_extra("datasets", "datasets")
    how_to_choose = f"To choose, write {{name: huggingface, path: {path}, subset: ..., split: ...}}."
    is_saved = any(os.path.isfile(os.path.join(path, name)) for name in ("state.json", "dataset_dict.json"))
    try:
        dataset = datasets.load_from_disk(path) if is_saved else datasets.load_dataset(path, subset, split=split)
    except ValueError as error:  # The library's message lists the splits or subsets that there are.
        raise ConfigError(f"Cannot load the dataset {path}: {str(error).rstrip('.')}. {how_to_choose}") from error
    except OSError as error:
        raise ConfigError(f"{path} is neither a local dataset nor one that the Hub will serve: {error}") from error
    if isinstance(dataset, datasets.DatasetDict):
        if split not in dataset:
            raise ConfigError(f"{path} has no split '{split}'. {suggest(split, dataset)} {how_to_choose}")
        dataset = dataset[split]
    for table in dataset.with_format("arrow").iter(256):  # The Arrow format leaves images as undecoded bytes.
        yield from arrow_rows(table)


def read_csv(path: Path, header_names: Collection[str], strip_spaces: bool) -> LocatedRows:
    with _open_text(path, newline="") as file:
        for line, row in delimited.parse(file, header_names, strip_spaces):
            yield f"line {line}", row


def read_parquet(path: Path, to_rows: Callable[["pa.RecordBatch"], Iterable[Row]] | None = None) -> LocatedRows:
    import pyarrow as pa  # PyArrow is slow to import.
    import pyarrow.parquet as pq

    number = 0
    try:
        with (
            _open_bytes(path) as stream,
            pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True) as file,
        ):
            for batch in file.iter_batches(batch_size=64, use_threads=False):
                # Large rows are converted one at a time, because Python's lists take many times the memory of Arrow's.
                for piece in pa.Table.from_batches([batch]).to_batches(1 if batch.nbytes > 2**20 else None):
                    for row in to_rows(piece) if to_rows else piece.to_pylist():
                        number += 1
                        yield f"row {number}", row
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"Cannot read {path} as Parquet: {error}") from error


def read_json(path: Path) -> LocatedRows:
    """Yield the objects of a file that holds either one JSON object per line or one JSON list of objects."""
    with _open_text(path, newline=None) as file:
        is_list = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        try:
            for line, row in _JsonList(file) if is_list else _json_lines(file):
                yield f"line {line}", row
        except BadLine as error:
            error.cause += ". Write one whole JSON object per line, or one list of objects"
            raise


def _json_lines(file: TextIO) -> Iterator[tuple[int, Row]]:
    for line, text in enumerate(iter(functools.partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(text) > MAX_ROW_CHARACTERS:
            raise BadLine(line, f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")
        if text.isspace():
            continue
        try:
            row = _parse_line(text)
        except json.JSONDecodeError as error:
            raise BadLine(line, f"{error.msg} at column {error.colno}") from error
        except (ValueError, RecursionError) as error:
            raise BadLine(line, str(error)) from error
        if not isinstance(row, dict):
            raise BadLine(line, f"the line holds a {type(row).__name__}")
        yield line, row


def _parse_line(text: str) -> object:
    """Return `json.loads(text)`, in half the time if the line is just an object and a line break."""
    if text[0] == "{":
        row, end = _DECODER.raw_decode(text)
        if text[end:] == "\n":
            return row
    return json.loads(text)


class _JsonList:
    """Yields each object of one JSON list, with the line on which it starts.

    `json.load` would hold the whole dataset in memory, and could not tell the line of a row that proves to be invalid.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""  # a window of the file
        self._position = 0  # of the next unread character in the window
        self._line = 1  # of that character in the file

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        allowed = "["
        while allowed:
            character = self._next_non_space()
            if not character or character not in allowed:
                raise BadLine(self._line, f"Expecting {' or '.join(map(repr, allowed))}")
            if character == "{":
                yield self._line, self._read_object()
            else:
                self._position += 1
            allowed = _MAY_FOLLOW[character]
        if self._next_non_space():
            raise BadLine(self._line, "Expecting the file's end")

    def _next_non_space(self) -> str:
        """Move to the next character that is not white space and return it, or return "" at the end of the file."""
        while not (match := _NON_SPACE.search(self._text, self._position)):
            self._advance_to(len(self._text))
            if not self._read_more():
                return ""
        self._advance_to(match.start())
        return match[0]

    def _read_object(self) -> Row:
        while True:
            try:
                row: Row
                row, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                error_line = self._line + self._text.count("\n", self._position, error.pos)
                if self._read_more():  # The object may continue beyond the window.
                    continue
                ends_early = error.msg.startswith("Unterminated") or error.pos > MAX_ROW_CHARACTERS - 16
                if len(self._text) == MAX_ROW_CHARACTERS and ends_early:
                    raise BadLine(self._line, f"the row is longer than {MAX_ROW_CHARACTERS:,} characters") from None
                raise BadLine(error_line, error.msg) from error
            except (ValueError, RecursionError) as error:
                raise BadLine(self._line, str(error)) from error
            self._advance_to(end)
            return row

    def _advance_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double the unread part of the window, up to the limit on a row. Return whether anything was added."""
        unread = self._text[self._position :]
        more = self._file.read(min(max(JSON_CHUNK_CHARACTERS, len(unread)), MAX_ROW_CHARACTERS - len(unread)))
        self._text, self._position = unread + more, 0
        return bool(more)


class ArrowRow(Row):
    """A row of a Parquet file or a Hugging Face dataset, with its nulls removed at every depth.

    Arrow fills each row's missing keys with nulls, which would change a tool's schema or a message. `with_nulls` holds
    the original value of each column from which a null was removed.
    """

    def __init__(self, columns: Row) -> None:
        self.with_nulls: Row = {}
        if _PLAIN_TYPES.issuperset(map(type, columns.values())) and "bytes" not in columns:
            super().__init__(columns)  # There is nothing to convert.
            return
        super().__init__(_from_arrow(columns, keep_nulls=False))
        if self != columns:
            original = _from_arrow(columns, keep_nulls=True)
            self.with_nulls = {name: cell for name, cell in original.items() if name not in self or cell != self[name]}

    @classmethod
    def restore(cls, written: Row) -> "ArrowRow":
        row = cls({})
        row.update(written)
        row.with_nulls = row.pop(WITH_NULLS_KEY)
        return row


def arrow_rows(table: "pa.Table | pa.RecordBatch") -> Iterator[ArrowRow]:
    """Yield a table's rows. Values of Arrow's JSON type, which a Hugging Face `Json` feature has, are decoded."""
    json_fields = [field for field in table.schema if "extension<arrow.json>" in str(field.type)]
    for row in map(ArrowRow, table.to_pylist()):
        for field in json_fields:  # This comes second, because a null inside JSON is not one that Arrow has filled in.
            for columns in (row, row.with_nulls):
                if field.name in columns:
                    columns[field.name] = _decode_json(columns[field.name], field.type)
        yield row


def _decode_json(value: Any, arrow_type: "pa.DataType") -> Any:
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _decode_json(item, arrow_type.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_json(item, arrow_type.value_type) for item in value]
    return value


def _from_arrow(value: Any, keep_nulls: bool) -> Any:
    """Convert a value to JSON's types. A NaN field counts as null, because pandas uses it for missing values."""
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
        return data_url(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _read_function(spec: plugins.Spec) -> LocatedRows:
    function, options = plugins.check("tasks", spec)
    try:
        for number, row in enumerate(function(**options), 1):
            if number > MAX_GENERATED_ROWS:
                raise ValueError(f"it yields more than {MAX_GENERATED_ROWS:,} rows")
            json_row = as_json(f"row {number}", row)
            yield f"row {number}", row if isinstance(row, ArrowRow) else json_row
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The tasks {source_name(spec)} failed: {describe_failure(error)}") from error


def _limit_row_size(source: Source, rows: LocatedRows) -> LocatedRows:
    """Reject a row that is over the size limit, as the readers of text files do while they parse."""
    for location, row in rows:
        if _count_characters(row) > MAX_ROW_CHARACTERS:
            cause = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters"
            raise ConfigError(f"{source_name(source)}, {location}: {cause}.")
        yield location, row


def _count_characters(value: object) -> int:
    """Count the characters in a row. Images and videos stored as bytes do not count, since they have other limits."""
    if isinstance(value, dict):
        return sum(len(key) + _count_characters(item) for key, item in value.items())
    if isinstance(value, list):
        return len(value) + sum(map(_count_characters, value))
    return len(value) if isinstance(value, str) and not value.startswith(_BYTES_PREFIX) else 1


def _format_suffix(path: Path) -> str:
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]


def _is_csv(source: Source) -> bool:
    return isinstance(source, Path) and _format_suffix(source) in (".csv", ".tsv")


def _header_names(configured_columns: Collection[str]) -> set[str]:
    return _HEADER_NAMES | set(map(normalize_name, configured_columns))


@contextmanager
def _open_bytes(path: Path, shows_progress: bool = True) -> Iterator[BinaryIO]:
    """Open a file, or what a `.gz` file holds. On a terminal, a large file has a progress bar while it is open."""
    is_gzip = path.suffix.lower() == ".gz"
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            size = path.stat().st_size
            if shows_progress and size * (8 if is_gzip else 1) >= PROGRESS_BYTES and sys.stderr.isatty():
                file = stack.enter_context(_with_progress_bar(file, size, f"Checking {path.name}"))
            if is_gzip:
                file = stack.enter_context(gzip.open(file))
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"Cannot unpack {path} as gzip: {error}.") from error
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from error


def _with_progress_bar(file: BinaryIO, size: int, description: str) -> AbstractContextManager[BinaryIO]:
    from rich import console, markup, progress

    terminal = console.Console(stderr=True)
    return progress.wrap_file(file, size, description=markup.escape(description), console=terminal, transient=True)


@contextmanager
def _open_text(path: Path, newline: str | None, shows_progress: bool = True) -> Iterator[TextIO]:
    """Open a UTF-8 file, and turn any failure to read or parse it into a `ConfigError` that names the file."""
    try:
        with _open_bytes(path, shows_progress) as stream:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig", newline=newline)
    except UnicodeDecodeError as error:
        raise ConfigError(
            f'{path} is not UTF-8 text. Save it as UTF-8 (in Excel, as "CSV UTF-8"). '
            "If it is compressed, unpack it, or end its name in .gz if it is gzip."
        ) from error
    except BadLine as error:
        raise ConfigError(f"{path}, line {error.line}: {error.cause}.") from error
