"""A JSON file that holds one list of rows, read a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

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
