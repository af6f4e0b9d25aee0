"""Reads users' datasets into tasks and examples, and exports and imports stored records."""

from typing import Any

MAX_ROW_CHARACTERS = 64 * 2**20  # in every file format

Row = dict[str, Any]  # one row of a file, by column name


class BadLine(Exception):
    """A text file cannot be parsed at this line. readers.py adds the file's name and raises a `ConfigError`."""

    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause
