"""`rollbook import`: loads a file of whole records, as `rollbook export` writes it, into a buffer."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rollbook.buffer import read, write
from rollbook.buffer.storages.base import Storage
from rollbook.data import Row, readers, record_format, writers
from rollbook.errors import ConfigError, StorageError
from rollbook.experience import FIELDS, MAX_GROUP_RECORDS


def validate_file(path: Path) -> int:
    """Read the whole file, so that a bad row is found before anything is stored. Return its number of groups."""
    count = sum(1 for _ in read_groups(path))
    if not count:
        raise ConfigError(f"{path} holds no records.")
    return count


def store_groups(groups: Iterator[write.GroupInsert], storage: Storage) -> int:
    """Store groups and return how many were new. A group whose id is taken is skipped, so a retry is safe."""
    new_groups = 0
    while page := list(itertools.islice(groups, read.PAGE_SIZE)):
        new_groups += len(storage.write(write.put, page) or ())
    return new_groups


def read_groups(path: Path) -> Iterator[write.GroupInsert]:
    """Yield the groups of a file of records. The rows of each group must be consecutive."""
    seen_ids = set()
    for group_id, group_rows in itertools.groupby(_parsed_rows(path), key=lambda located: located[1]["group_id"]):
        rows, record_pairs = [], []
        array_cache: dict[object, np.ndarray] = {}
        for location, row in itertools.islice(group_rows, MAX_GROUP_RECORDS + 1):
            with _errors_at(path, location):
                if group_id in seen_ids:
                    raise ValueError(f"the rows of group {group_id} are not consecutive. Sort the file by group_id")
                record_pairs.append(record_format.to_records(row, array_cache))
            if "verdict" in row:  # Only its presence matters now, and it may hold a mask as long as the whole context.
                row["verdict"] = {}
            rows.append({name: value for name, value in row.items() if name not in FIELDS})
        seen_ids.add(group_id)
        with _errors_at(path, location):
            insert = record_format.to_group(rows, record_pairs)
            write.check_size(insert.group.id, insert.group.experiences)
        yield insert


def _parsed_rows(path: Path) -> readers.LocatedRows:
    read_file = {"parquet": readers.read_parquet, "jsonl": readers.read_json, "csv": _read_csv}[writers.format_of(path)]
    for location, file_row in read_file(path):
        with _errors_at(path, location):
            row = record_format.parse_row(file_row)
        yield location, row


def _read_csv(path: Path) -> Iterator[tuple[str, Row]]:
    """Read an exported CSV file, in which an empty cell is null and a leading apostrophe may escape a formula."""
    for location, row in readers.read_csv(path, ("group_id",), strip_spaces=False):
        yield location, {name: _unescape(cell) for name, cell in row.items() if cell}


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and writers.needs_apostrophe(cell[1:]) else cell


@contextmanager
def _errors_at(path: Path, location: str) -> Iterator[None]:
    """Turn a validation error into a `ConfigError` that names the file and the row."""
    try:
        yield
    except (ValueError, TypeError, StorageError) as error:
        cause = str(error).rstrip(".")
        raise ConfigError(f"{path}, {location}: {cause}{'' if cause.endswith('?') else '.'}") from error
