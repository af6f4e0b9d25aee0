"""Tokenize a conversation so that each prompt extends the token ids of the previous turn exactly as they were sampled.

Tokenizing the whole text again could split a response differently, and the turns would no longer share a prefix.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.media import MediaItem
from rollbook.policy.chat_template import is_prefill
from rollbook.policy.messages import Message
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.policy.vision.media_io import media_of


@dataclass(frozen=True)
class Prompt:
    text: str
    media: list[MediaItem]
    tokens: list[int]
    is_prefilled: bool  # The text ends inside the conversation's last message, which the model continues.
    overflows: bool = False  # The text is far too long for the model, and `tokens` holds only its beginning.

    @property
    def length(self) -> int:
        """The number of tokens to compare with a limit."""
        return sys.maxsize if self.overflows else len(self.tokens)


@dataclass(frozen=True)
class PreviousTurn:
    prompt: Prompt
    sampled: list[int]
    response: str
    message: Message  # the response as it was added to the conversation


def build(
    tokenizer: ChatTokenizer,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    previous: PreviousTurn | None,
    max_tokens: int = 2**20,
) -> Prompt:
    """Return the next turn's prompt. It is tokenized afresh if the template or the workflow rewrote earlier turns."""
    is_prefilled = is_prefill(messages) and not (previous and messages[-1] == previous.message)
    text = tokenizer.render_prompt(messages, tools) if is_prefilled else tokenizer.render(messages, tools)
    media = media_of(messages)
    if (beginning := tokenizer.overflow_prefix(text, max_tokens)) is not None:
        return Prompt(text, [], beginning, is_prefilled, overflows=True)
    if previous and (new_text := _text_after_response(text, previous)):
        media_count = len(previous.prompt.media)
        if media[:media_count] == previous.prompt.media:
            # The template closes the turn in its own way, which is usually with the EOS that was sampled.
            sampled = previous.sampled[:-1] if previous.sampled[-1] in tokenizer.eos_ids else previous.sampled
            new_tokens = tokenizer.encode_continuation(tokenizer.expand_media_tokens(new_text, media[media_count:]))
            return Prompt(text, media, [*previous.prompt.tokens, *sampled, *new_tokens], is_prefilled)
    return Prompt(text, media, tokenizer.encode_prompt(tokenizer.expand_media_tokens(text, media)), is_prefilled)


def _text_after_response(text: str, previous: PreviousTurn) -> str | None:
    """Return the text after the previous response, or None if `text` does not start with the previous turn."""
    if not text.startswith(previous.prompt.text):
        return None
    rest, response = text.removeprefix(previous.prompt.text), previous.response
    if response and rest.startswith(response):
        return rest.removeprefix(response)
    # Many templates trim a response, or put a space before it.
    for trimmed_rest, trimmed_response in (
        (rest.lstrip(" "), response.lstrip(" ")),
        (rest.lstrip(), response.lstrip()),
        (rest.lstrip(), response.strip()),
    ):
        if trimmed_rest.startswith(trimmed_response):
            return trimmed_rest.removeprefix(trimmed_response)
    return None
