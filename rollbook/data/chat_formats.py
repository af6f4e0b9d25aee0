"""Messages and tools in the spellings of ShareGPT, OpenAI and transformers, to the one that chat templates take."""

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

_WRITTEN_OUT = re.compile(r"""\[\s*\{\s*(["'])(?:role|content|from|value)\1\s*:""")

Message = dict[str, Any]


def parsed(column: str, value: Any) -> Any:
    """Messages that a CSV cell holds as JSON, or as pandas writes them. Any other value is returned as it is."""
    if not isinstance(value, str) or not (opening := _WRITTEN_OUT.match(value)):
        return value
    try:
        found = ast.literal_eval(value) if opening[1] == "'" else json.loads(value)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"'{column}' begins like a list of messages, but is not valid JSON") from None
    return found if all(map(_is_message, found)) else value


def reply_text(answer: Any) -> Any:
    """The text of an answer that is written as a message, or as messages. Any other is returned as it is."""
    last = answer[-1] if isinstance(answer, list) and answer else answer
    if not _is_message(last):
        return answer
    content = _message(last)["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def messages_of(column: str, value: Any, role: str) -> list[Message]:
    """Text becomes one message with `role`. Raises ValueError for what is neither text nor messages."""
    if isinstance(value, int | float) and role == "assistant":
        value = json.dumps(value)
    if isinstance(value, str) and value.strip():
        return [{"role": role, "content": value}]
    listed = value if isinstance(value, list) else [value]
    if not listed or not all(map(_is_message, listed)):
        wanted = "text or a list of messages with a role and content"
        raise ValueError(f"'{column}' must be {wanted}, not {json.dumps(value):.60}")
    return [_message(each) for each in listed]


def tools_of(value: Any) -> list[dict[str, Any]]:
    tools = _json("tools", value) if isinstance(value, str) and value.strip() else value or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"'tools' must be a list of schemas, not {json.dumps(tools):.60}")
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if not all(_is_named(tool["function"]) for tool in wrapped):
        raise ValueError("each of the 'tools' needs a name")
    return wrapped


def _is_named(function: Any) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    said = value.get("content", value.get("value"))
    has_calls = said is None and bool(value.get("tool_calls") or value.get("function_call"))
    return isinstance(value.get("role", value.get("from")), str) and (isinstance(said, str | list) or has_calls)


def _message(given: Message) -> Message:
    rest = dict(given)
    spelled = rest.pop("role", rest.pop("from", ""))
    content = rest.pop("content", rest.pop("value", None)) or ""
    if (role := ROLES.get(spelled.lower())) is None:
        raise ValueError(f"a message has the role '{spelled:.40}'. The roles are {', '.join(ROLES)}")
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if spelled.lower() == "function_call":
        calls, content = _json("function_call", content), ""
    if calls:
        rest["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": role, "content": content, **rest}


def _call(given: Any) -> dict[str, Any]:
    function: Any = given.get("function", given) if isinstance(given, dict) else None
    if not _is_named(function):
        raise ValueError(f"a tool call needs a name and arguments, not {json.dumps(given):.60}")
    arguments = function.get("arguments") or {}
    arguments = _json("arguments", arguments) if isinstance(arguments, str) else arguments
    named = {"id": given["id"]} if "id" in given else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _json(name: str, text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"'{name}' must be JSON, not {text!r:.60}") from None


def stored_conversation(episode: Sequence[Experience]) -> list[Message]:
    """An episode's stored text as messages. A prompt is the user's, unless it is the results of tool calls."""
    turns: list[tuple[str, str]] = []
    results: list[str] = []
    for record in episode:
        from_tools = results and "\n\n".join(results) == record.prompt
        turns += [("tool", result) for result in results] if from_tools else [("user", record.prompt)]
        turns.append(("assistant", record.response))
        results = [str(call.get("result")) for call in tool_calls_of(record)]
    return [{"role": role, "content": sanitize_text(content)} for role, content in turns]


def tool_calls_of(record: Experience) -> list[dict[str, Any]]:
    calls = record.info.get("tool_calls")
    return calls if isinstance(calls, list) and all(isinstance(call, dict) for call in calls) else []
