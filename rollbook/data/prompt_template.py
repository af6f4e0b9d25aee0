"""`tasks.prompt_template`: text in which `{column}` stands for a cell of the row, as in Python's format strings."""

import json
import re
from collections.abc import Mapping

# A doubled brace is a literal one. So are the braces of `\boxed{}`, which name no column.
_FIELD = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+?)(?:\[(?P<index>\d+)\])?\}")


def template_columns(template: str | None) -> list[str]:
    """Return the names of the columns that a template uses."""
    return list(dict.fromkeys(match["column"] for match in _FIELD.finditer(template or "") if match["column"]))


def fill_template(template: str, cells: Mapping[str, object]) -> str:
    """Replace each field with its cell. Text goes in as it is, a list as one item a line, and other values as JSON."""

    def replace(match: re.Match[str]) -> str:
        if not match["column"]:
            return match[0][0]
        cell = cells[match["column"]]
        if match["index"]:
            cell = cell[int(match["index"])] if isinstance(cell, list) and int(match["index"]) < len(cell) else None
        if cell is None:
            raise ValueError(f"it has no value for {match[0]}, which prompt_template uses")
        return "\n".join(map(_as_text, cell)) if isinstance(cell, list) else _as_text(cell)

    return _FIELD.sub(replace, template)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
