"""Record how each call's messages were made up, so that an episode's conversations can be rebuilt exactly.

A record's `message_layout` is JSON with these keys:

- `messages`: the call's messages. An entry `[start, end]` stands for those messages of the parent's conversation, which
  is the parent's messages and then its response. Any other entry is a message. Where its text is in the record's
  `prompt`, it has `span`, the text's start and end there, in place of `content`. Of an image or video, only the type
  is kept.
- `parent`: the turn of the call that this one continues. It is left out if there is none.
- `responses`: the indices of the trained messages, in a written example with several turns or with tool calls. Its
  `messages` include them, and a `span` counts through the record's `prompt` and then its `response`.
- `tools`: the tool schemas. It is left out if they are the parent's, or if there are none and there is no parent.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.experience import Experience

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """The messages of one call, which end with its response, and the tools that it was offered.

    `responses` is empty, unless this is a written example whose layout lists its trained messages.
    """

    turn: int
    messages: list[Message]
    tools: list[Any]
    responses: Sequence[int] = ()


def layout_of(
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]],
    prompt: str,
    parent: Conversation | None,
    responses: Sequence[int] = (),
) -> str:
    """Return the `message_layout` of a call. `prompt` is its record's, and `parent` is from `conversation_of`."""
    earlier = parent.messages if parent else []
    entries: list[list[int] | Message] = []
    next_index = text_end = 0
    for message in map(_without_media, messages):
        if message not in earlier[next_index:]:
            content = message.get("content")
            if isinstance(content, str) and "span" not in message and (start := prompt.find(content, text_end)) >= 0:
                text_end = start + len(content)
                message = {key: value for key, value in message.items() if key != "content"}
                message["span"] = [start, text_end]
            entries.append(message)
            continue
        index = earlier.index(message, next_index)
        next_index = index + 1
        if entries and isinstance(entries[-1], list) and entries[-1][1] == index:
            entries[-1][1] = next_index
        else:
            entries.append([index, next_index])
    layout: dict[str, object] = {"messages": entries} | ({"parent": parent.turn} if parent else {})
    if list(tools) != (parent.tools if parent else []):
        layout["tools"] = list(tools)
    if responses:
        layout["responses"] = list(responses)
    return json.dumps(layout, separators=(",", ":"), default=_as_json)


def conversation_of(record: Experience, parent: Conversation | None) -> Conversation:
    """Rebuild the conversation of a record that has a `message_layout`, given that of the call that it continues."""
    assert record.message_layout is not None
    layout = json.loads(record.message_layout)
    responses = layout.get("responses", ())
    text = record.prompt + record.response if responses else record.prompt
    messages: list[Message] = []
    for entry in layout["messages"]:
        if isinstance(entry, list):
            messages += parent.messages[slice(*entry)] if parent else []
            continue
        if "span" in entry and "content" not in entry:
            entry["content"] = text[slice(*entry.pop("span"))]
        messages.append(entry)
    if not responses:
        beginning = record.info.get("prefill") or record.info.get("thinking_marker", "")
        messages.append({"role": "assistant", "content": beginning + record.response})
    elif any(messages[index]["role"] != "assistant" for index in responses):
        raise ValueError("a response is not the assistant's")
    return Conversation(record.turn, messages, layout.get("tools", parent.tools if parent else []), responses)


def parent_turn(record: Experience) -> int | None:
    """Return the turn of the call that a record continues, or None if its layout names none or is malformed."""
    try:
        turn = json.loads(record.message_layout or "{}").get("parent")
    except (ValueError, AttributeError):
        return None
    return turn if isinstance(turn, int) else None


def conversations(episode: Iterable[Experience]) -> list[Conversation] | None:
    """Rebuild the conversation of each record of an episode, in turn order.

    Return None if that is impossible, because a record has no layout or the call that it continues is missing. Raise
    ValueError if a layout is malformed, as an imported one may be.
    """
    by_turn: dict[int, Conversation] = {}
    rebuilt = []
    for record in episode:
        if record.message_layout is None:
            return None
        try:
            parent = json.loads(record.message_layout).get("parent")
            if parent is not None and parent not in by_turn:
                return None
            by_turn[record.turn] = conversation_of(record, by_turn.get(parent))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"message_layout is malformed: {record.message_layout!r:.80}") from error
        rebuilt.append(by_turn[record.turn])
    return rebuilt


def _without_media(message: Mapping[str, Any]) -> Message:
    if not isinstance(content := message.get("content"), list):
        return dict(message)
    return {**message, "content": [part if part["type"] == "text" else {"type": part["type"]} for part in content]}


def _as_json(value: object) -> object:
    """Convert what JSON cannot hold. A chat template would print such a value as text too."""
    return dict(value) if isinstance(value, Mapping) else str(value)
