"""Write the table of keys in config.md, and config.schema.json: `python docs/config_reference.py`."""

import json
from pathlib import Path
from typing import get_args, get_origin

from pydantic import BaseModel

from rollbook.config import Config
from rollbook.config.json_schema import json_schema_text

PAGE = Path(__file__).with_name("config.md")
SCHEMA = Path(__file__).with_name("config.schema.json")
HEADING = "## Keys\n"


def rows(model: type[BaseModel], prefix: str = "") -> list[str]:
    table_rows = []
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation)) if get_origin(field.annotation) is not list else ()
        section = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
        if section is not field.annotation:
            default = "required" if field.is_required() else "`" + json.dumps(field.default).strip('"') + "`"
            table_rows.append(f"| `{prefix}{name}` | {default} | {field.description} |")
        if section:
            table_rows += rows(section, f"{prefix}{name}.")
    return table_rows


def page() -> str:
    table = "\n".join(["| key | default | meaning |", "| --- | --- | --- |", *rows(Config)])
    return f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n{table}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
    SCHEMA.write_text(json_schema_text())
