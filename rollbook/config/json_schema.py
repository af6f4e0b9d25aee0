"""The config's JSON Schema, with which an editor completes keys and marks mistakes."""

import json
from typing import Any

from rollbook import plugins
from rollbook.config.schema import COMPONENTS, Config


def json_schema_text() -> str:
    """Return pydantic's schema, widened by the short forms that the validators accept."""
    schema = json.loads(json.dumps(Config.model_json_schema()), object_hook=_with_standard_bounds)
    definitions = schema["$defs"]
    for key, kind in COMPONENTS.items():
        section, _, name = key.rpartition(".")
        owner = definitions[Config.model_fields[section].annotation.__name__] if section else schema  # type: ignore[union-attr]
        owner["properties"][name] |= _component(kind, key in ("operators", "monitors"))
    for name, field in schema["properties"].items():
        if "$ref" in field:
            forms = [{"$ref": field["$ref"]}] + ([] if name == "model" else [{"type": "null"}])
            forms += [{"enum": ["local", "ray"]}] if name == "launcher" else []
            schema["properties"][name] = {"anyOf": forms}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(header | schema | {"title": "Rollbook config"}, indent=1) + "\n"


def _with_standard_bounds(node: dict[str, Any]) -> dict[str, Any]:
    """Rename the bounds that follow a validator, which pydantic writes under its own names."""
    names = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
    return {names.get(key, key): value for key, value in node.items()}


def _component(kind: str, is_list: bool) -> dict[str, Any]:
    """A component's name may be any text, so the built-in names are offered as examples."""
    name = {"type": "string", "examples": sorted(plugins.BUILT_IN[kind])}
    forms: list[dict[str, Any]] = [name, {"type": "object", "properties": {"name": name}, "required": ["name"]}]
    if is_list:
        return {"type": ["array", "null"], "items": {"anyOf": forms}}
    several = [{"type": "array", "items": {"anyOf": forms}}] if kind == "reward" else []
    return {"anyOf": [*forms, *several, {"type": "null"}]}
