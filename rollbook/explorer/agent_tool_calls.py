"""Describe an agent's tool calls for the `tool_calls` view. A call's result arrives only with a later request."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from rollbook.experience import Experience
from rollbook.explorer.recorded_call import RecordedCall
from rollbook.policy.messages import Message, Tools, text_of
from rollbook.policy.tool_calls import ToolCall
from rollbook.policy.vision import media_io

MAX_RESULT_CHARACTERS = 200  # The whole result is in the next record's prompt, and is not stored twice.


def function_call_id(completion_id: str, position: int) -> str:
    return f"call_{completion_id}_{position}"


def with_tool_calls(record: Experience, calls: Sequence[ToolCall], tools: Tools) -> Experience:
    """Return a record with its response's calls in `info`, as yet without their results."""
    names = {tool.get("function", tool)["name"] for tool in tools}
    rows = []
    for call in calls:
        error = call.error or (None if call.name in names else f"there is no tool named {call.name}")
        rows.append({"name": call.name, "arguments": call.arguments} | ({"error": error} if error else {}))
    return record.replace(info=record.info | {"tool_calls": rows}) if rows else record


def with_tool_results(records: Sequence[Experience], calls: Collection[RecordedCall]) -> list[Experience]:
    """Return an episode's records with the results that the agent sent back. What a workflow has noted is kept."""
    answered = {call.record.turn: (call, results) for call, results in _answers(calls)}
    completed = []
    for record in records:
        if record.turn in answered:
            call, results = answered[record.turn]
            rows = call.record.info.get("tool_calls", ())
            if record.info.get("tool_calls") == rows and len(rows) == len(results):
                rows = [_describe(result) | row for row, result in zip(rows, results, strict=True)]
                record = record.replace(info=record.info | {"tool_calls": rows})
        completed.append(record)
    return completed


def _answers(calls: Collection[RecordedCall]) -> Iterator[tuple[RecordedCall, list[Message]]]:
    """Yield calls with the tool messages that follow their response in a later request."""
    by_function_call = {function_call_id(call.id, 0): call for call in calls}
    for call in calls:
        messages = call.conversation.messages
        parent_position = len(call.parent.conversation.messages) - 1 if call.parent else -1
        for position in range(max(parent_position, 0), len(messages)):
            # After a handoff or a compaction, a response is no parent, but its calls still have their ids.
            first_call, *_ = messages[position].get("tool_calls") or [{}]
            caller = call.parent if position == parent_position else by_function_call.get(first_call.get("id"))
            following = messages[position + 1 :] if caller else []
            results: list[Message] = list(itertools.takewhile(lambda message: message["role"] == "tool", following))
            if caller and results:
                yield caller, results


def _describe(result: Message) -> dict[str, str]:
    text = text_of(result, media_io.MARKERS)
    if len(text) > MAX_RESULT_CHARACTERS:
        text = text[:MAX_RESULT_CHARACTERS] + "…"
    return {"result": text, "error": text} if result.get("is_error") else {"result": text}
