"""Parse the tool calls in a model's response. Every supported tool-call syntax is in this file."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rollbook.experience import as_json

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)  # The last call may lack its closing tag.


@dataclass(frozen=True)
class ToolCall:
    name: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # It tells the model why the call is malformed.


def parse(response: str, stop: str = "") -> list[ToolCall]:
    """Return the JSON calls, single or in a list, that are between `<tool_call>` tags or make up the whole response.

    `stop` is the stop string at the response's end, such as `Observation:`, which is not part of a call.
    """
    response = response.removesuffix(stop)
    if blocks := _TAGGED.findall(response):
        return [call for block in blocks for call in _parse_json(block)]
    calls = _parse_json(response.strip().removeprefix("<|python_tag|>"))
    return calls if re.search('"(arguments|parameters)"', response) and not any(call.error for call in calls) else []


def _parse_json(text: str) -> list[ToolCall]:
    try:
        parsed = json.loads(text)
        return [_as_call(value) for value in (parsed if isinstance(parsed, list) else [parsed])]
    except (ValueError, RecursionError) as error:
        return [ToolCall(error=f"the call is not valid JSON: {error}")]


def _as_call(value: object) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):  # They will be stored four levels deep in the record's `info`.
            return ToolCall(value["name"], as_json("arguments", arguments, depth=4))
    return ToolCall(error='write a call as {"name": "...", "arguments": {...}}')
