"""Writes the table of keys in config.md: `python docs/config_reference.py`."""

import json
from pathlib import Path

from pydantic import BaseModel

from rollbook.config import Config

PAGE = Path(__file__).with_name("config.md")
HEADING = "## Keys\n"


def rows(model: type[BaseModel], prefix: str = "") -> list[str]:
    found = []
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            found += rows(field.annotation, f"{name}.")
        else:
            default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
            found.append(f"| `{prefix}{name}` | {default} | {field.description} |")
    return found


def page() -> str:
    table = "\n".join(["| key | default | meaning |", "| --- | --- | --- |", *rows(Config)])
    return f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n{table}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
