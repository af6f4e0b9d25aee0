"""Write an assistant's turn as a model would generate it: after the prompt that it gets in use, through a stop token.

A rendered conversation is no guide to that. Templates remove earlier reasoning, open the thinking only in the prompt,
or end a turn with the next role's marker. So each turn is rendered by itself, and checked for all its text.
"""

import functools
import json
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from rollbook.errors import ConfigError
from rollbook.policy.chat_template import ChatTemplate
from rollbook.policy.messages import Message, Tools, is_only_text, text_of
from rollbook.policy.template_profile import QUESTION
from rollbook.policy.thinking import THINK_TAGS
from rollbook.policy.tokenizer import ChatTokenizer

log = logging.getLogger(__name__)

_THINKING_SWITCHES = ("enable_thinking", "thinking")


class Turn(NamedTuple):
    prompt: str
    response: str


class UnwritableTurn(ConfigError):
    """The chat template cannot write what one turn holds."""


def with_reasoning_field(template: ChatTemplate, message: Message) -> Message:
    """Move reasoning in `<think>` tags into `reasoning_content`, if the model's family has other markers for it."""
    if message["role"] != "assistant" or template.thinking in (None, THINK_TAGS) or not is_only_text(message):
        return message
    reasoning, content = THINK_TAGS.split(text_of(message, {}))
    if reasoning is None or message.get("reasoning_content"):
        return message
    return {**message, "content": content} | ({"reasoning_content": reasoning} if reasoning else {})


def write_turn(tokenizer: ChatTokenizer, history: Sequence[Message], message: Message, tools: Tools) -> Turn:
    """Return the prompt for `history`, and the text that a model would have to generate to say `message`."""
    template = tokenizer.template
    reasoning, content = _reasoning_and_content(template, message)
    prompt = template.render(history, tools)
    if reasoning and _turns_thinking_off(template, prompt):
        template = _with_thinking_on(template)
        prompt = template.render(history, tools)
    response = _response_after(prompt, template, history, message, tools)

    calls = [call["function"] for call in message.get("tool_calls") or ()]
    written = reasoning + content + json.dumps(calls, ensure_ascii=False)
    stop_tokens = [text for eos_id in tokenizer.eos_ids if (text := tokenizer.decode([eos_id]))]
    response = _through_stop_token(response, written, stop_tokens) or (
        response + _next_role_marker(template, message, tools, stop_tokens)
    )

    escape = tokenizer.processor.escape_media_tokens if tokenizer.processor else str
    expected = {
        "the tool calls": [call["name"] for call in calls],
        "the reasoning": [reasoning],
        "the text beside a tool call" if calls else "a part of the response": [content],
    }
    for description, texts in expected.items():
        if not all(_contains(escape(response), escape(text), texts.count(text)) for text in texts):
            raise UnwritableTurn(
                f"The model's chat template leaves out {description} of this example, so that would not be trained. "
                "Remove it from the data, or set model.chat_template to one that writes it."
            )
    return Turn(prompt, response)


def continue_turn(tokenizer: ChatTokenizer, history: Sequence[Message], message: Message, tools: Tools) -> Turn:
    """Like `write_turn`, where `history` ends with a prefill and `message` is the rest of the same response."""
    whole = join_prefill(history[-1], message)
    turn, prompt = write_turn(tokenizer, history[:-1], whole, tools), tokenizer.render_prompt(history, tools)
    if whole.get("reasoning_content") and not text_of(history[-1], {}):  # The response must first close the thinking.
        if not "".join(turn).startswith(prompt):
            raise UnwritableTurn("The chat template cannot continue a prefill that holds only reasoning.")
        return Turn(prompt, "".join(turn).removeprefix(prompt))
    last_line = text_of(whole, {}).strip().rpartition("\n")[2]
    return Turn(prompt, text_of(message, {}).rstrip() + turn.response.rpartition(last_line)[2])


def join_prefill(prefill: Message, rest: Message) -> Message:
    if rest.get("reasoning_content"):
        raise ValueError("a response that continues a prefill cannot begin with reasoning")
    reasoning = {"reasoning_content": prefill["reasoning_content"]} if prefill.get("reasoning_content") else {}
    return {**rest, **reasoning, "content": text_of(prefill, {}) + text_of(rest, {})}


def _reasoning_and_content(template: ChatTemplate, message: Message) -> tuple[str, str]:
    text = text_of(message, {})
    if message.get("reasoning_content") or not template.thinking:
        return message.get("reasoning_content") or "", text
    reasoning, content = template.thinking.split(text)
    return (reasoning or "").strip(), content


def _thinking_markers(template: ChatTemplate, prompt: str) -> str:
    """Return the end of a prompt that opens the thinking, or that opens and closes it to turn it off."""
    return prompt[len(template.without_thinking_markers(prompt)) :]


def _turns_thinking_off(template: ChatTemplate, prompt: str) -> bool:
    return template.thinking is not None and template.thinking.close in _thinking_markers(template, prompt)


@functools.lru_cache(8)
def _with_thinking_on(template: ChatTemplate) -> ChatTemplate:
    """Return the template as it must be used for the model to reason, if only its default turns thinking off."""
    for switch in _THINKING_SWITCHES:
        if switch in template.variables:
            raise UnwritableTurn(
                f"This example has reasoning, but model.chat_template_kwargs.{switch} turns thinking off. "
                "Set it to true, or remove the reasoning from the data."
            )
        switched = template.with_variables(**{switch: True})
        if not _turns_thinking_off(switched, switched.render([QUESTION])):
            log.warning(
                "The chat template turns thinking off by default. Turns with reasoning are trained with "
                "`%s: true`, so the model will reason when you prompt it that way.",
                switch,
            )
            return switched
    raise UnwritableTurn(
        "This example has reasoning, but the chat template's prompt turns thinking off. Turn it on in "
        "model.chat_template_kwargs, set another model.chat_template, or remove the reasoning from the data."
    )


def _response_after(
    prompt: str, template: ChatTemplate, history: Sequence[Message], message: Message, tools: Tools
) -> str:
    """Return the turn as it continues `prompt`. Its thinking is written here if the template drops or misplaces it."""
    reasoning, content = _reasoning_and_content(template, message)
    markers, syntax = _thinking_markers(template, prompt), template.thinking
    text = _after_header(template, history, message, tools)
    if not syntax or syntax.headers:
        return text
    is_open = bool(markers) and syntax.close not in markers
    has_thinking = syntax.close in text and _contains(text.partition(syntax.close)[0], reasoning)
    if text.startswith(markers) and (has_thinking or not (reasoning or is_open)):
        return text.removeprefix(markers)

    answer = _after_header(template, history, {**message, "content": content, "reasoning_content": None}, tools)
    answer = re.sub(rf"\A\s*(?:{re.escape(syntax.open.strip())})?\s*{re.escape(syntax.close)}\s*", "", answer)
    if not reasoning and not is_open:
        return answer
    opening = markers or syntax.open + "\n" * (syntax is THINK_TAGS)
    newline = "\n" * opening.endswith("\n")
    block = f"{opening}{reasoning.strip()}{newline}{syntax.close}{2 * newline if syntax is THINK_TAGS else ''}"
    return block.removeprefix(markers) + answer.lstrip()


def _after_header(template: ChatTemplate, history: Sequence[Message], message: Message, tools: Tools) -> str:
    """Return what the template writes for `message` as the last one, after the header of its generation prompt."""
    # Some templates render the history in another way once a turn follows it. A lone question then stands in for it.
    for context in (history, [QUESTION]):
        header = template.without_thinking_markers(template.render(context, tools))
        text = template.render([*context, message], tools, finished=True)
        if text.startswith(header):
            return text.removeprefix(header)
    header, text = (rendered.partition(QUESTION["content"])[2] for rendered in (header, text))
    if not text.startswith(header.rstrip()):
        raise UnwritableTurn(
            f"The chat template prompts the model with {header!r}, but begins this example's turn with "
            f"{text[: len(header)]!r}. Set model.chat_template to one in which the two agree."
        )
    return text.removeprefix(header.rstrip()).lstrip()


def _through_stop_token(response: str, written: str, stop_tokens: Sequence[str]) -> str | None:
    """Cut the response after the first stop token that the template adds. Return None if it adds none."""
    pattern = "|".join(map(re.escape, stop_tokens)) or r"(?!)"
    added = list(re.finditer(pattern, response))[len(re.findall(pattern, written)) :]
    return response[: added[0].end()] if added else None


def _next_role_marker(template: ChatTemplate, message: Message, tools: Tools, stop_tokens: Sequence[str]) -> str:
    """Return the stop token with which the next message begins, for a template such as GLM's that closes no turn."""
    turn = {"role": "assistant", "content": "ProbeAnswer", "tool_calls": message.get("tool_calls")}
    follower = {"role": "tool" if message.get("tool_calls") else "user", "content": "ProbeResult"}
    alone, followed = (
        template.render(messages, tools, finished=True).partition("ProbeAnswer")[2]
        for messages in ([QUESTION, turn], [QUESTION, turn, follower])
    )
    between = followed.removeprefix(alone).partition("ProbeResult")[0]
    if between.lstrip().startswith(tuple(stop_tokens)):
        return _through_stop_token(between, "", stop_tokens) or ""
    raise ConfigError(
        "The chat template does not end the assistant's turn with one of the model's EOS tokens, so the model "
        "would never learn to stop. Set model.chat_template to one that does, or add the template's closing token "
        "to eos_token_id in the model's generation_config.json."
    )


def _contains(text: str, part: str, times: int = 1) -> bool:
    """Return whether `text` holds `part`. Whitespace is ignored, because templates trim it."""
    return "".join(text.split()).count("".join(part.split())) >= times
