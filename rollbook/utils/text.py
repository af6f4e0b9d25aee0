"""Text as SQL and Parquet can hold it. The exact text of a record travels in its payload when the two differ."""

import json
import re
from typing import Any

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def sanitize_text(text: str) -> str:
    """`text` with U+FFFD for each NUL and lone surrogate; the same object if it has none."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub("\ufffd", text)


def sanitize_optional_text(text: str | None) -> str | None:
    return text and sanitize_text(text)


def sanitized_json(value: dict[str, Any]) -> str:
    """JSON that both SQLite's functions and PostgreSQL's jsonb accept."""
    return json.dumps(_storable_value(value), ensure_ascii=False) if value else "{}"


def _storable_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {sanitize_text(key): _storable_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable_value(item) for item in value]
    return sanitize_text(value) if isinstance(value, str) else value


_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """`text` with the characters that would steer a terminal written out as escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
