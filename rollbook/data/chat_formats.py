"""Converts ShareGPT and OpenAI messages and tools, and stored episodes, to the format that chat templates take."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from rollbook.experience import Experience
from rollbook.utils.text import sanitize_text

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}

Message = dict[str, Any]

_SERIALIZED_MESSAGES = re.compile(r"""\[\s*\{\s*(?P<quote>["'])(?:role|content|from|value)(?P=quote)\s*:""")


def parse_serialized_messages(column: str, value: object) -> object:
    """Parse a list of messages that a cell holds as JSON or as pandas writes it. Other values are returned as is."""
    if not isinstance(value, str) or not (match := _SERIALIZED_MESSAGES.match(value)):
        return value
    try:
        messages = ast.literal_eval(value) if match["quote"] == "'" else json.loads(value)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"'{column}' begins like a list of messages, but is not valid JSON") from None
    return messages if all(map(_is_message, messages)) else value


def answer_text(answer: Any) -> object:
    """If an answer is a message or a list of messages, return the last one's text. Other answers are returned as is."""
    last = answer[-1] if isinstance(answer, list) and answer else answer
    if not _is_message(last):
        return answer
    content = _normalize_message(last)["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def to_messages(column: str, value: Any, role: str) -> list[Message]:
    """Convert a cell to messages. Text becomes one message from `role`, and an invalid cell raises ValueError."""
    if isinstance(value, int | float) and role == "assistant":
        value = json.dumps(value)
    if isinstance(value, str) and value.strip():
        return [{"role": role, "content": value}]
    messages = value if isinstance(value, list) else [value]
    if not messages or not all(map(_is_message, messages)):
        expected = "text or a list of messages with a role and content"
        raise ValueError(f"'{column}' must be {expected}, not {json.dumps(value):.60}")
    return [_normalize_message(message) for message in messages]


def to_tool_schemas(value: object) -> list[dict[str, Any]]:
    """Convert a row's `tools` cell to OpenAI's function schemas."""
    tools = _parse_json("tools", value) if isinstance(value, str) and value.strip() else value or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"'tools' must be a list of schemas, not {json.dumps(tools):.60}")
    schemas = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if not all(_has_name(schema["function"]) for schema in schemas):
        raise ValueError("each of the 'tools' needs a name")
    return schemas


def stored_conversation(episode: Sequence[Experience]) -> list[Message]:
    """Rebuild an episode's messages from its stored text, which has no roles.

    A turn's prompt becomes a user message, unless it consists of the results of the previous turn's tool calls.
    """
    turns: list[tuple[str, str]] = []
    tool_results: list[str] = []
    for record in episode:
        is_from_tools = tool_results and "\n\n".join(tool_results) == record.prompt
        turns += [("tool", result) for result in tool_results] if is_from_tools else [("user", record.prompt)]
        turns.append(("assistant", record.response))
        tool_results = [str(call.get("result")) for call in stored_tool_calls(record)]
    return [{"role": role, "content": sanitize_text(content)} for role, content in turns]


def stored_tool_calls(record: Experience) -> list[dict[str, Any]]:
    """Return the tool calls in a record's `info`, or an empty list if a workflow put something else under that key."""
    calls = record.info.get("tool_calls")
    return calls if isinstance(calls, list) and all(isinstance(call, dict) for call in calls) else []


def _has_name(function: object) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    content = value.get("content", value.get("value"))
    only_calls_tools = content is None and bool(value.get("tool_calls") or value.get("function_call"))
    has_role = isinstance(value.get("role", value.get("from")), str)
    return has_role and (isinstance(content, str | list) or only_calls_tools)


def _normalize_message(message: Message) -> Message:
    fields = dict(message)
    role = fields.pop("role", fields.pop("from", ""))
    content = fields.pop("content", fields.pop("value", None)) or ""
    if role.lower() not in ROLES:
        raise ValueError(f"a message has the role '{role:.40}'. The roles are {', '.join(ROLES)}")
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if role.lower() == "function_call":
        calls, content = _parse_json("function_call", content), ""
    if calls:
        fields["tool_calls"] = [_normalize_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": ROLES[role.lower()], "content": content, **fields}


def _normalize_tool_call(call: Any) -> dict[str, Any]:
    function: Any = call.get("function", call) if isinstance(call, dict) else None
    if not _has_name(function):
        raise ValueError(f"a tool call needs a name and arguments, not {json.dumps(call):.60}")
    arguments = function.get("arguments") or {}
    arguments = _parse_json("arguments", arguments) if isinstance(arguments, str) else arguments
    call_id = {"id": call["id"]} if "id" in call else {}
    return {**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parse_json(name: str, text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"'{name}' must be JSON, not {text!r:.60}") from None
