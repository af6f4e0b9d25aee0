"""Translate between a response as the model wrote it and as a client sees it, and recognize it when it comes back.

A client may strip the reasoning, trim the text, rename the calls' ids and serialize their arguments again. The digests
here ignore all of that.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence

from rollbook import media
from rollbook.experience import Experience
from rollbook.explorer.agent_tool_calls import function_call_id
from rollbook.explorer.model_call import stop_string
from rollbook.policy import thinking
from rollbook.policy.chat_template import ChatTemplate
from rollbook.policy.messages import Message, Tools, is_only_text, parts_of, text_of
from rollbook.policy.tool_calls import ToolCall
from rollbook.serving.backend import Completion, FunctionCall


def to_completion(call_id: str, record: Experience, beginning: str, template: ChatTemplate, tools: Tools) -> Completion:
    """Take a response apart. One that is truncated, or that has a malformed call, keeps its calls in its text."""
    text, parsed = extract_calls(record, beginning, template, tools)
    calls = []
    if not any(call.error for call in parsed):
        for position, call in enumerate(parsed):
            calls.append(FunctionCall(function_call_id(call_id, position), call.name or "", call.arguments))
    reasoning, content = thinking.split(text)
    response_tokens = int(record.action_mask.sum())
    return Completion(
        id=call_id,
        content=content,
        reasoning=reasoning,
        tool_calls=calls,
        is_truncated=record.truncate_status is not None,
        stop_string=stop_string(record) or None,
        prompt_tokens=len(record.tokens) - response_tokens,
        response_tokens=response_tokens,
    )


def extract_calls(
    record: Experience, beginning: str, template: ChatTemplate, tools: Tools
) -> tuple[str, list[ToolCall]]:
    """Return a response's text and its calls. They are taken out of the text only if all are well formed."""
    text = (beginning + record.response).removesuffix(stop_string(record)).removesuffix(template.closing)
    if not tools or record.truncate_status:
        return text, []
    remainder, calls = template.check_tool_syntax().extract(text, tools)
    return remainder.rstrip() if calls and not any(call.error for call in calls) else text, calls


def history_digests(messages: Sequence[Message], tools: Tools) -> list[str]:
    """Return a digest of the tools and the first N messages, for every N from 0 on. Media must have been loaded."""
    digests = [extend_digest("", list(tools))]
    for message in messages:
        digests.append(extend_digest(digests[-1], essence(message)))
    return digests


def extend_digest(digest: str, value: object) -> str:
    return hashlib.sha256(json.dumps([digest, value], sort_keys=True, default=str).encode()).hexdigest()[:32]


def essence(message: Message) -> object:
    """Return what must stay the same for a message to count as the same."""
    if message["role"] == "assistant":
        functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
        calls = [(function["name"], _plain_arguments(function.get("arguments") or {})) for function in functions]
        return "assistant", thinking.split_reasoning(text_of(message, {}))[1], calls
    parts = [part[part["type"]] for part in parts_of(message)]
    contents = [part if isinstance(part, str) else (media.digest(part.pixels).hex(), part.fps) for part in parts]
    return message["role"], message.get("name"), contents


def with_template_roles(messages: Sequence[Message], template: ChatTemplate) -> list[Message]:
    """Call a developer's message a system message, and join those at the start, since most templates take only one.

    A later one becomes a user's message if the template would refuse it or leave it out.
    """
    adapted: list[Message] = []
    for message in messages:
        if message["role"] not in ("system", "developer"):
            adapted.append(message)
        elif len(adapted) == 1 and adapted[0]["role"] == "system" and all(map(is_only_text, (adapted[0], message))):
            adapted[0] = {"role": "system", "content": f"{text_of(adapted[0], {})}\n\n{text_of(message, {})}"}
        else:
            adapted.append({**message, "role": "user" if adapted and not template.shows_later_system else "system"})
    return adapted


def link_results(messages: Sequence[Message]) -> list[Message]:
    """Put tool results in the order of their calls, and give each its tool's name in place of the call's id.

    A response as the model wrote it has no ids, so only the order says which call a result answers.
    """
    linked: list[Message] = []
    start = 0
    while start < len(messages):
        end = start + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        results = list(messages[start + 1 : end])
        linked.append(messages[start])
        for call in messages[start].get("tool_calls") or ():
            ids = [result.get("tool_call_id") for result in results]
            if call.get("id") in ids:
                result = results.pop(ids.index(call.get("id")))
                kept = {key: result[key] for key in ("content", "is_error") if key in result}
                linked.append({"role": "tool", "name": call.get("function", call)["name"], **kept})
        linked += results
        start = end
    return linked


def _plain_arguments(arguments: object) -> object:
    """Parse a call's arguments, with 2.0 read as 2, which is how JavaScript writes it."""

    def parse_float(text: str) -> float:
        return int(number) if (number := float(text)).is_integer() else number

    with contextlib.suppress(ValueError, TypeError):
        return json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments), parse_float=parse_float)
    return arguments
