"""Converts ShareGPT and OpenAI messages and tools, and stored episodes, to the format that chat templates take."""

import ast
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from rollbook.experience import Experience, Task
from rollbook.utils.text import sanitize_text

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "function": "tool",
    "observation": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is a tool call as JSON.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Other trainers' ways to say that a turn is not trained, by a value that is false or 0. They become `"weight": 0`.
_TRAIN_FLAGS = ("weight", "loss", "train", "training", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale")
_FLAG_TEXTS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_TEXT_PARTS = ("text", "input_text", "output_text")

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
    converted: list[Message] = []
    for original in messages:
        message = _normalize_message(original)
        if _role_of(original) in _CALL_ROLES and converted and converted[-1]["role"] == "assistant":
            # ms-swift writes one turn as several messages: its text, and then each of its calls.
            turn = converted.pop()
            message = message | turn | {"tool_calls": [*turn.get("tool_calls", ()), *message["tool_calls"]]}
        converted.append(message)
    return converted


def parse_flag(value: object) -> bool | None:
    """Return the truth value of true, false, 1 or 0, also as the text of a CSV cell. Any other value gives None."""
    return _FLAG_TEXTS.get(str(value).strip().casefold()) if isinstance(value, str | int | float) else None


def template_features(task: Task) -> tuple[bool, ...]:
    """Return which of the features that a chat template may lack are needed to render this task."""
    messages = task.prompt if isinstance(task.prompt, list) else []
    if isinstance(task.answer, list) and all(isinstance(response, list) for response in task.answer):  # a DPO pair
        messages = [*messages, *filter(_is_message, itertools.chain(*task.answer))]
    turns = [message for message in messages if message.get("role") == "assistant"]
    return (
        bool(task.tools),
        any(message.get("role") == "tool" for message in messages),
        any(isinstance(message.get("content"), list) for message in messages),
        any(turn.get("weight") != 0 for turn in turns),
        any("tool_calls" in turn for turn in turns),
        any(len(turn.get("tool_calls", ())) > 1 for turn in turns),
        any("tool_calls" in turn and turn.get("content") for turn in turns),
        any("reasoning_content" in turn or "</think>" in str(turn.get("content")) for turn in turns),
    )


def to_tool_schemas(value: object) -> list[dict[str, Any]]:
    """Convert a row's `tools` cell to OpenAI's function schemas."""
    tools = _parse_json("tools", value) if isinstance(value, str) and value.strip() else value or []
    if isinstance(tools, list):
        tools = [_parse_json("tools", tool) if isinstance(tool, str) else tool for tool in tools]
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
    return has_role and (isinstance(content, str | list) or only_calls_tools or _is_structured_result(value))


def _is_structured_result(message: Message) -> bool:
    """Return whether a message is a tool's result as a JSON value, rather than as text or a list of parts."""
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        is_structured = not all(isinstance(part, dict) and "type" in part for part in content)
    else:
        is_structured = isinstance(content, dict | int | float)
    return is_structured and ROLES.get(_role_of(message)) == "tool"


def _role_of(message: Message) -> str:
    return str(message.get("role", message.get("from"))).strip().lower()


def _normalize_message(message: Message) -> Message:
    role = _role_of(message)
    if role not in ROLES:
        raise ValueError(f"a message has the role '{role:.40}'. The roles are {', '.join(ROLES)}")
    fields = {key: value for key, value in message.items() if key not in ("role", "from")}
    content = fields.pop("content", fields.pop("value", None))
    content = json.dumps(content, ensure_ascii=False) if _is_structured_result(message) else content or ""
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    reasoning = next(filter(None, [fields.pop(key, None) for key in _REASONING_KEYS]), "")
    if not isinstance(reasoning, str):
        raise ValueError(f"a message's reasoning must be text, not {reasoning!r:.60}")
    if isinstance(content, list):
        content, reasoning_in_parts, calls_in_parts = _split_parts(content)
        reasoning, calls = reasoning or reasoning_in_parts, calls or calls_in_parts
    if role in _CALL_ROLES and not calls:
        calls, content = _parse_json(role, content), ""
        if not calls:
            raise ValueError(f"a '{role}' message holds no call")
    if calls:
        calls = _parse_json("tool_calls", calls) if isinstance(calls, str) else calls
        fields["tool_calls"] = [_normalize_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning:
        fields["reasoning_content"] = reasoning
    if any(parse_flag(fields.get(key)) is False for key in _TRAIN_FLAGS) or parse_flag(fields.get("masked")):
        fields["weight"] = 0
    return {"role": ROLES[role], "content": content, **fields}


def _split_parts(parts: list[Any]) -> tuple[str | list[Any], str, list[Any]]:
    """Return the content, the reasoning and the tool calls in a list of parts.

    LLaMA-Factory's parts hold everything under `value`, where OpenAI's name the key after the part's type.
    """
    content, reasoning, calls = [], "", []
    for part in parts:
        if not isinstance(part, dict):
            raise ValueError(f"each part of a message's content must be an object with a `type`, not {part!r:.60}")
        kind = part.get("type")
        if kind in (*_TEXT_PARTS, "reasoning", "thinking"):
            text = part.get("text", part.get("value", part.get(kind)))
            if not isinstance(text, str):
                raise ValueError(f"a part of the type '{kind}' needs its text under `text` or `value`")
            if kind in _TEXT_PARTS:
                content.append({"type": "text", "text": text})
            else:
                reasoning += text
        elif kind == "tool_call":
            call = part.get("value", part)
            calls.append(_parse_json(kind, call) if isinstance(call, str) else call)
        elif kind in ("image", "image_url", "video", "video_url") and "value" in part:
            content.append({"type": kind.removesuffix("_url"), kind.removesuffix("_url"): part["value"]})
        else:
            content.append(part)
    return content or "", reasoning, calls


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
