"""Make text safe to store in SQL and Parquet, or to print on a terminal.

Sanitizing a record's columns loses nothing, because its payload keeps the exact text wherever the two differ.
"""

import json
import re
from collections.abc import Mapping

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def sanitize_text(text: str) -> str:
    """Replace each NUL and lone surrogate with U+FFFD. Text that has none is returned as the same object."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub("\ufffd", text)


def sanitize_optional_text(text: str | None) -> str | None:
    return text and sanitize_text(text)


def sanitized_json(value: Mapping[str, object]) -> str:
    """Return JSON that both SQLite's functions and PostgreSQL's jsonb accept."""
    return json.dumps(_sanitize_nested(value), ensure_ascii=False) if value else "{}"


def _sanitize_nested(value: object) -> object:
    if isinstance(value, dict):
        return {sanitize_text(key): _sanitize_nested(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_sanitize_nested(item) for item in value]
    return sanitize_text(value) if isinstance(value, str) else value


def escape_control_characters(text: str) -> str:
    """Write the characters that a terminal would interpret as backslash escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
