"""Text as SQL and Parquet can hold it. The exact text of a record travels in its payload when the two differ."""

import json
import re
from typing import Any

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(text: str) -> str:
    """`text` with U+FFFD for each NUL and lone surrogate; the same object if it has none."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub("\ufffd", text)


def storable_or_none(text: str | None) -> str | None:
    return text and storable(text)


def storable_json(value: dict[str, Any]) -> str:
    """JSON that both SQLite's functions and PostgreSQL's jsonb accept."""
    return json.dumps(_storable_value(value), ensure_ascii=False) if value else "{}"


def _storable_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {storable(key): _storable_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable_value(item) for item in value]
    return storable(value) if isinstance(value, str) else value
