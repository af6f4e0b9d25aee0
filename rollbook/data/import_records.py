"""`rollbook import`: a file of whole records, as `export` writes it, into a buffer."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.buffer import read, write
from rollbook.buffer.storages.base import Storage
from rollbook.data import record_format, writers
from rollbook.data.writers import Row
from rollbook.errors import ConfigError, StorageError, suggest
from rollbook.experience import MAX_GROUP_RECORDS


def check(path: Path) -> int:
    """Read the whole file, so that a bad row is found before anything is stored. Return its number of groups."""
    if not (count := sum(1 for _ in entries_of(path))):
        raise ConfigError(f"{path} holds no records.")
    return count


def store(entries: Iterator[write.GroupInsert], storage: Storage) -> int:
    """Return how many groups were new. One whose id is taken is left as it was, so a second try is safe."""
    stored = 0
    while page := list(itertools.islice(entries, read.PAGE)):
        stored += len(storage.write(write.put, page) or ())
    return stored


def entries_of(path: Path) -> Iterator[write.GroupInsert]:
    seen = set()
    for group_id, own in itertools.groupby(_rows(path), key=lambda placed: placed[1]["group_id"]):
        rows, records = [], []
        arrays: dict[Any, np.ndarray] = {}
        for place, row in itertools.islice(own, MAX_GROUP_RECORDS + 1):
            with _blaming(place):
                if group_id in seen:
                    raise ValueError(f"the rows of group {group_id} do not stand together. Sort the file by group_id")
                records.append(record_format.records_of(row, arrays))
            if "verdict" in row:  # The record has it by now, and it may hold a mask as long as the whole context.
                row["verdict"] = {}
            rows.append({name: value for name, value in row.items() if name not in record_format.FIELDS})
        seen.add(group_id)
        with _blaming(place):
            entry = record_format.entry_of(rows, records)
            write.check_size(entry.group.id, entry.group.experiences)
        yield entry


def _rows(path: Path) -> Iterator[tuple[str, Row]]:
    for place, given in writers.read(path):
        row = {name.strip().casefold(): value for name, value in given.items() if value is not None}
        with _blaming(place):
            typed = _typed(row)
        yield place, typed


def _typed(row: Row) -> dict[str, Any]:
    if unknown := [name for name in row if name not in record_format.COLUMNS]:
        hint = suggest(unknown[0], record_format.COLUMNS)
        raise ValueError(f"a record has no column '{unknown[0]:.80}', and values of your own belong in info. {hint}")
    if missing := [name for name in record_format.REQUIRED if name not in row]:
        raise ValueError(f"it has no {' or '.join(missing)}")
    return {name: writers.typed(name, value, record_format.COLUMNS[name]) for name, value in row.items()}


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, StorageError) as error:
        cause = str(error).rstrip(".")
        raise ConfigError(f"{place}: {cause}{'' if cause.endswith('?') else '.'}") from error
