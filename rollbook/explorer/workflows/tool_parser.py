"""Find the tool calls in a reply."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rollbook.experience import as_json

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)  # the last call may lack its closing tag


@dataclass(frozen=True)
class Call:
    name: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it is malformed, for the model to read


def parse(reply: str, stop: str = "") -> list[Call]:
    """JSON calls, alone or in a list, between `<tool_call>` tags; or a reply that is nothing but such JSON.

    `stop` is the stop string at the reply's end, such as `Observation:`, which is no part of a call.
    """
    reply = reply.removesuffix(stop)
    if blocks := _TAGGED.findall(reply):
        return [call for block in blocks for call in _calls(block)]
    bare = _calls(reply.strip().removeprefix("<|python_tag|>"))
    return bare if re.search('"(arguments|parameters)"', reply) and not any(call.problem for call in bare) else []


def _calls(text: str) -> list[Call]:
    try:
        found = json.loads(text)
        return [_call(each) for each in (found if isinstance(found, list) else [found])]
    except (ValueError, RecursionError) as error:
        return [Call(problem=f"the call is not valid JSON: {error}")]


def _call(found: Any) -> Call:
    if isinstance(found, dict) and isinstance(found.get("name"), str):
        arguments = found.get("arguments", found.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return Call(found["name"], as_json("arguments", arguments, depth=4))  # as deep as it will lie in `info`
    return Call(problem='write a call as {"name": "...", "arguments": {...}}')
