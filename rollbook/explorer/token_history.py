"""From a conversation to the ids of its next call, which extend those of the call before as they were sampled."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.media import MediaItem
from rollbook.policy.tokenizer import ChatTokenizer, Message
from rollbook.policy.vision.media_io import media_of


@dataclass(frozen=True)
class Prompt:
    text: str
    media: list[MediaItem]
    tokens: list[int]
    overflows: bool = False  # The text is far too long for the model, and `tokens` holds only its beginning.

    @property
    def length(self) -> int:
        """The number of tokens to compare with a limit."""
        return sys.maxsize if self.overflows else len(self.tokens)


@dataclass(frozen=True)
class PreviousTurn:
    prompt: Prompt
    sampled: list[int]
    reply: str


def build(
    vocabulary: ChatTokenizer,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    last: PreviousTurn | None,
    max_tokens: int = 2**20,
) -> Prompt:
    text, media = vocabulary.render(messages, tools), media_of(messages)
    if (beginning := vocabulary.overflow(text, max_tokens)) is not None:
        return Prompt(text, [], beginning, overflows=True)
    continued = _continue(vocabulary, text, media, last) if last else None
    return Prompt(text, media, continued or vocabulary.encode_prompt(vocabulary.expand(text, media)))


def _continue(vocabulary: ChatTokenizer, text: str, media: list[MediaItem], last: PreviousTurn) -> list[int] | None:
    """None if the past has been rewritten, by the template or by the workflow."""
    known = len(last.prompt.media)
    if media[:known] != last.prompt.media or not (rest := _after_reply(text, last)):
        return None
    # The template closes the turn in its own way, which is mostly with the EOS that was sampled.
    sampled = last.sampled[:-1] if last.sampled[-1] in vocabulary.eos_ids else last.sampled
    return [*last.prompt.tokens, *sampled, *vocabulary.encode_continuation(vocabulary.expand(rest, media[known:]))]


def _after_reply(text: str, last: PreviousTurn) -> str | None:
    """What follows the last reply. Many templates trim a reply, or put a space before it."""
    if not text.startswith(last.prompt.text):
        return None
    rest = text[len(last.prompt.text) :]
    forms = [(rest, last.reply)] * bool(last.reply) + [(rest.lstrip(" "), last.reply.lstrip(" "))]
    for written, reply in (*forms, (rest.lstrip(), last.reply.lstrip()), (rest.lstrip(), last.reply.strip())):
        if written.startswith(reply):
            return written[len(reply) :]
    return None
