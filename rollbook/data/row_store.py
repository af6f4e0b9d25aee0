"""A dataset's checked rows, kept in a temporary file so that they take no memory and any one is read in one call."""

import array
import hashlib
import json
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from rollbook.data import Row
from rollbook.utils import atomic_io

# `json.dumps` builds this same encoder anew for every call, which takes longer than encoding a short row does.
_encode_pieces = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring_ascii, None, ": ", ", ", False, False, True
)


class RowStore:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])  # Row N lies between offsets N and N + 1 of the file.
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, row: Row, with_nulls: Row | None) -> None:
        encoded = "".join(_encode_pieces(row, 0)).encode()
        self._digest.update(encoded)
        size = self._file.write(b"[%b,%b]" % (encoded, json.dumps(with_nulls).encode() if with_nulls else b"{}"))
        self._offsets.append(self._offsets[-1] + size)

    def finish(self) -> str:
        """Make the appended rows readable, and return their digest."""
        self._file.flush()
        return self._digest.hexdigest()

    def read(self, index: int) -> tuple[Row, Row]:
        """Return a row, and the original values of its columns from which nulls were removed."""
        start, end = self._offsets[index : index + 2]
        row, with_nulls = json.loads(os.pread(self._file.fileno(), end - start, start))
        return row, with_nulls

    def save(self, path: Path, summary: Row) -> None:
        """Write the rows to a file for another process, after a line of JSON with `summary` and then their offsets."""
        with atomic_io.atomic_path(path, durable=False) as partial, partial.open("wb") as file:
            partial.chmod(0o600)
            file.write(f"{json.dumps([len(self), summary])}\n".encode())
            self._offsets.tofile(file)
            self._file.seek(0)
            shutil.copyfileobj(self._file, file)

    def load(self, path: Path) -> Row:
        """Fill an empty store from a saved one, and return its summary. The saved file may be deleted afterwards."""
        summary: Row
        with path.open("rb") as file:
            count, summary = json.loads(file.readline())
            self._offsets = array.array("q")
            self._offsets.fromfile(file, count + 1)
            shutil.copyfileobj(file, self._file)
        self._file.flush()
        return summary
