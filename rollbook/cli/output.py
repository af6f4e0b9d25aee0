"""Query results on the terminal. What a model or a user wrote stays text in each format."""

import csv
import decimal
import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

MAX_TABLE_ROWS = 1000

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with the characters that would steer a terminal written out as escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for number, row in enumerate(rows):
        if number == MAX_TABLE_ROWS:
            print(f"The table stops at {MAX_TABLE_ROWS:,} rows. --format csv or json gives all.", file=sys.stderr)
            break
        table.add_row(*(Text(printable(cell(plain(value)))) for value in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_no_formula, columns))
    writer.writerows([_no_formula(plain(value)) for value in row] for row in rows)


def print_json(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    names = [name if name not in columns[:at] else f"{name}_{at + 1}" for at, name in enumerate(columns)]
    opening = "["
    for row in rows:
        print(opening, json.dumps(dict(zip(names, map(plain, row), strict=True))), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def plain(value: Any) -> Any:
    """A database's value as one that JSON has."""
    if isinstance(value, decimal.Decimal):
        value = int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, int | str) else str(value)


def cell(value: Any) -> str:
    return "NULL" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _no_formula(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value


PRINTERS = {"table": print_table, "csv": print_csv, "json": print_json}
