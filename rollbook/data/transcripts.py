"""Rebuilds the conversations of a stored episode as SFT examples, with each response in the context that it had."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.buffer.conversation import conversations
from rollbook.data.chat_formats import Message, stored_conversation
from rollbook.experience import Experience
from rollbook.utils.text import sanitize_text


@dataclass(frozen=True)
class Transcript:
    """One conversation. `responses` are the indices of the messages that the model wrote in exactly this context."""

    messages: list[Message]
    tools: list[Any]
    responses: list[int]

    def weighted_messages(self) -> list[Message]:
        """Return the messages, with `"weight": 0` on the assistant turns that are only context."""
        return [
            message | {"weight": 0} if message["role"] == "assistant" and index not in self.responses else message
            for index, message in enumerate(self.messages)
        ]


def transcripts_of(episode: Sequence[Experience]) -> list[Transcript]:
    """Return one transcript, or several if the workflow rewrote its history. Each response counts in only one."""
    calls = conversations(episode)
    if calls is None:  # The records have no roles.
        messages = stored_conversation(episode)
        return [Transcript(messages, [], [i for i, message in enumerate(messages) if message["role"] == "assistant"])]
    transcripts: list[Transcript] = []
    for call in calls:
        messages = [_as_text(message) for message in call.messages]
        if not call.responses:
            messages = _with_prefill_joined(messages)
        responses = list(call.responses) or [len(messages) - 1]
        context = messages[: responses[0]]
        for earlier in transcripts:
            if earlier.tools == call.tools and context[: len(earlier.messages)] == earlier.messages:
                transcripts.remove(earlier)
                responses = earlier.responses + responses
                break
        transcripts.append(Transcript(messages, call.tools, responses))
    return transcripts


def _as_text(message: Message) -> Message:
    content = message.get("content") or ""
    text = "".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)
    return {"role": message["role"], "content": "", **message} | {"content": sanitize_text(text)}


def _with_prefill_joined(messages: list[Message]) -> list[Message]:
    *context, response = messages
    if len(context) < 2 or context[-1]["role"] != "assistant" or context[-1].get("tool_calls"):
        return messages
    return [*context[:-1], response | {"content": context[-1]["content"] + response["content"]}]
