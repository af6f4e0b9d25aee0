"""Write the result of a query as CSV, tab-separated text or JSON, for `rollbook sql` and the viewer's downloads."""

import csv
import decimal
import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import IO

Rows = Iterable[Sequence[object]]


def write_csv(file: IO[str], columns: Sequence[str], rows: Rows, delimiter: str = ",") -> None:
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(json_value(value)) for value in row] for row in rows)


def write_json(file: IO[str], columns: Sequence[str], rows: Rows) -> None:
    """Stream the rows as a JSON array. A repeated column name gets its position as a suffix."""
    keys = _distinct_names(columns)
    separator = "["
    for row in rows:
        file.write(f"{separator}\n{json.dumps(dict(zip(keys, map(json_value, row), strict=True)))}")
        separator = ","
    file.write("[]\n" if separator == "[" else "\n]\n")


WRITERS: dict[str, Callable[[IO[str], Sequence[str], Rows], None]] = {
    "csv": write_csv,
    "tsv": functools.partial(write_csv, delimiter="\t"),
    "json": write_json,
}


def json_value(value: object) -> object:
    """Convert a value from the database to a type that JSON can represent."""
    if isinstance(value, decimal.Decimal):
        value = int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, int | str) else str(value)


def _distinct_names(columns: Sequence[str]) -> list[str]:
    names: list[str] = []
    for position, column in enumerate(columns, 1):
        name = column
        while name in names or (name != column and name in columns):
            name += f"_{position}"
        names.append(name)
    return names


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value
