"""JSON Lines, or one JSON list, a row at a time.

A JSON file that holds one list of rows, read a row at a time.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rollbook.errors import ConfigError

CHUNK = 2**16
_SPACE = re.compile(r"\s*")


def rows_in(file: TextIO, limit: int) -> Iterator[tuple[int, Any]]:
    """Each item with the line that it starts on. Raises JSONDecodeError with the file's own line, or ValueError.

    An item may have `limit` characters.
    """
    decode = json.JSONDecoder().raw_decode
    text, at, line = "", 0, 1
    expected = "["  # the signs that may come next; none after the list's end

    def advance(to: int) -> None:
        nonlocal at, line
        at, line = to, line + text.count("\n", at, to)

    def read_more() -> bool:
        nonlocal text, at
        waiting = len(text) - at
        more = file.read(min(max(CHUNK, waiting), limit - waiting))
        text, at = text[at:] + more, 0
        return bool(more)

    def failure(cause: str) -> json.JSONDecodeError:
        error = json.JSONDecodeError(cause, text, at)
        error.lineno = line
        return error

    while True:
        advance(_SPACE.match(text, at).end())  # type: ignore[union-attr]
        if at == len(text):
            if read_more():
                continue
            if not expected:
                return
        sign = text[at : at + 1]
        if sign and sign in expected and sign != "{":
            expected = {"[": "{]", ",": "{", "]": ""}[sign]
            advance(at + 1)
        elif sign == "{" and sign in expected:
            try:
                row, end = decode(text, at)
            except json.JSONDecodeError as error:
                inside = text.count("\n", at, error.pos)
                if read_more():
                    continue
                if len(text) == limit and (error.msg.startswith("Unterminated") or error.pos > limit - 16):
                    raise failure(f"the row is longer than {limit:,} characters") from None
                error.lineno = line + inside
                raise
            yield line, row
            advance(end)
            expected = ",]"
        else:
            wanted = " or ".join(f"'{each}'" for each in expected) or "the file's end"
            raise failure(f"Expecting {wanted}")


MAX_LINE_CHARACTERS = 64 * 2**20


def read_json_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line number. Blank lines are passed over."""
    number, is_list = 0, False
    try:
        with path.open(encoding="utf-8-sig") as file:
            is_list = file.read(4096).lstrip().startswith("[")
            file.seek(0)
            if is_list:
                for number, row in rows_in(file, MAX_LINE_CHARACTERS):
                    yield number, row
                return
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise ValueError(f"it is longer than {MAX_LINE_CHARACTERS:,} characters")
                if line.strip():
                    row = json.loads(line)
                    if not isinstance(row, dict):
                        raise ValueError(f"it holds a {type(row).__name__}")
                    yield number, row
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            number, cause = (error.lineno, error.msg) if is_list else (number, f"{error.msg} at column {error.colno}")
        raise ConfigError(
            f"{path}, line {max(1, number)}: {cause}. Write one whole JSON object a line, or one list of objects."
        ) from error
