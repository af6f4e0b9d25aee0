"""Tokenizes SFT and preference examples, with a loss mask on the assistant's turns.

The turns are located by rendering, so the chat template needs no `{% generation %}` markers.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollbook import media
from rollbook.data.dataset import TaskDataset
from rollbook.errors import ConfigError
from rollbook.experience import Experience, Group, Task
from rollbook.policy.tokenizer import ChatTokenizer, Message, abridge, text_of
from rollbook.policy.vision import media_io
from rollbook.utils.token_arrays import shared_prefix

log = logging.getLogger(__name__)

Tools = Sequence[Mapping[str, Any]]

_PLACEHOLDER = "\ue000\ue001"  # private-use characters, which real text is unlikely to begin or end with


def tokenize_example(task: Task, group_id: str, tokenizer: ChatTokenizer, max_tokens: int) -> Group:
    """Tokenize an SFT example into a group of one record, or a preference pair into two with the rewards 1 and 0.

    An example that cannot be tokenized becomes one empty record with the finish reason `error`.
    """
    try:
        if task.answer is None:
            records = records_from_messages(tokenizer, task.prompt, task.tools, max_tokens=max_tokens, task_id=task.id)
        else:
            records = [
                tokenize_conversation(tokenizer, [*task.prompt, *response], task.tools, max_tokens, task.id, reward)
                for response, reward in zip(task.answer, (1.0, 0.0), strict=True)
            ]
    except ConfigError:
        raise
    except Exception as error:  # A chat template may raise anything, and so may an image decoder.
        log.warning("The example %s (rows count from 0) cannot be used: %s", task.id, error)
        failure = Experience(
            tokens=np.zeros(0),
            action_mask=np.zeros(0),
            finish_reason="error",
            stop_reason=type(error).__name__,
            info={"error": str(error)},
            task_id=task.id,
        )
        records = [failure]
    return Group(id=group_id, experiences=records)


def check_template(dataset: TaskDataset, tokenizer: ChatTokenizer) -> None:
    """Try the chat template on one row of each kind, so that it fails before the first step and not hours later."""
    for row in dataset.sample_rows.values():
        try:
            tokenize_example(dataset[row], "sample", tokenizer, 0)
        except ConfigError as error:
            raise ConfigError(f"{dataset.source_name}, row {row + 1}: {error}") from error


def records_from_messages(
    tokenizer: ChatTokenizer,
    messages: Sequence[Message],
    tools: Tools = (),
    *,
    max_tokens: int,
    task_id: str | None = None,
    episode_id: str = "example",
    reward: float | None = None,
) -> list[Experience]:
    """Return the records of one episode that train a written conversation's assistant turns."""
    record = tokenize_conversation(tokenizer, messages, tools, max_tokens, task_id, reward)
    return [record]


def tokenize_conversation(
    tokenizer: ChatTokenizer,
    messages: Sequence[Message],
    tools: Tools,
    max_tokens: int,
    task_id: str | None = None,
    reward: float | None = None,
) -> Experience:
    """Return a conversation as one record whose mask covers the assistant turns that do not have `"weight": 0`.

    A conversation of more than `max_tokens` is marked as truncated. Its tokens are all kept, unless it is far longer.
    """
    messages = [media_io.load_media(message) for message in messages]
    if tools or any(message["role"] == "tool" for message in messages):
        tokenizer.check_tools(tools)
    text = tokenizer.render(messages, tools, finished=True)
    trained_turns = [index for index, message in enumerate(messages) if _is_trained(message)]
    prompt, response = _readable_texts(messages, trained_turns[0] if trained_turns else len(messages))
    all_media = remaining_media = media_io.media_of(messages)

    first_tokens = tokenizer.overflow_prefix(text, max_tokens)
    if first_tokens is None:
        # The edges cut the text into segments, which are alternately context and a trained turn.
        edges = [edge for index in trained_turns for edge in _turn_span(tokenizer, messages, index, tools, text)]
        tokens, mask = [], []
        for number, (start, end) in enumerate(zip([0, *edges], edges, strict=False)):
            media_count = (
                tokenizer.processor.count_markers(text[start:end]) if tokenizer.processor else len(remaining_media)
            )
            segment = tokenizer.expand_media_tokens(text[start:end], remaining_media[:media_count])
            remaining_media = remaining_media[media_count:]
            ids = tokenizer.encode_continuation(segment) if number else tokenizer.encode_prompt(segment)
            tokens += ids
            mask += [number % 2 == 1] * len(ids)
    else:
        tokens, mask = first_tokens, [False] * len(first_tokens)
        prompt, response = abridge(prompt), abridge(response)

    fits = first_tokens is None and len(tokens) <= max_tokens
    num_turns = _count_turns(messages)
    return Experience(
        tokens=np.array(tokens, np.int32),
        action_mask=np.array(mask, np.bool_),
        finish_reason="stop" if fits else "length",
        stop_reason="eos" if fits else "max_model_len",
        info={"num_turns": num_turns} if num_turns > 2 else {},
        inputs=media.to_inputs(all_media[: len(all_media) - len(remaining_media)]),
        prompt=prompt,
        response=response,
        task_id=task_id,
        reward=reward,
    )


def _turn_span(
    tokenizer: ChatTokenizer, messages: Sequence[Message], index: int, tools: Tools, text: str
) -> tuple[int, int]:
    """Return the character range of an assistant turn in `text`, from where generation would begin through its EOS.

    The turn is found by rendering again with a placeholder as its content, and comparing the two texts. That works even
    for a template that rewrites earlier turns.
    """
    replaced = [*messages[:index], {**messages[index], "content": _PLACEHOLDER}, *messages[index + 1 :]]
    other_text = tokenizer.render(replaced, tools, finished=True)
    start = _common_prefix_length(text, other_text)
    content_end = max(start, len(text) - _common_prefix_length(text[::-1], other_text[::-1]))
    if index and text.startswith(generation_prompt := tokenizer.render(messages[:index], tools)):
        start = min(start, len(generation_prompt))
    eos_texts = [tokenizer.decode([eos_id]) for eos_id in tokenizer.eos_ids]
    eos_matches = [(text.find(eos, content_end), eos) for eos in eos_texts]
    eos_start, eos = min((match for match in eos_matches if match[0] >= 0), default=(content_end, ""))
    calls = messages[index].get("tool_calls") or ()
    if not eos or (text[content_end:eos_start].strip() and not calls):
        raise ConfigError(
            "The chat template does not end the assistant's turn with one of the model's EOS tokens, so the model "
            "would never learn to stop. Set model.chat_template to one that does, or add the template's closing token "
            "to eos_token_id in the model's generation_config.json."
        )
    end = eos_start + len(eos)
    if not all(call["function"]["name"] in text[start:end] for call in calls):
        raise ConfigError(
            "The model's chat template leaves out the tool calls that these examples make. "
            "Set model.chat_template to one that writes them, such as configs/tools.jinja."
        )
    return start, end


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _count_turns(messages: Sequence[Message]) -> int:
    return sum(message["role"] != "system" for message in messages)


def _readable_texts(messages: Sequence[Message], response_start: int) -> tuple[str, str]:
    """Return the `prompt` and `response` texts of a record. With several turns, each message is labelled by role."""
    shows_roles = _count_turns(messages) > 2
    texts = []
    for message in messages:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [f"{function['name']}({function['arguments']})" for function in functions]
        text = " ".join(filter(None, [text_of(message, media_io.MARKERS), *calls]))
        texts.append(f"{message['role']}: {text}" if shows_roles else text)
    return "\n\n".join(texts[:response_start]), "\n\n".join(texts[response_start:])


def _common_prefix_length(left: str, right: str) -> int:
    code_points = [np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4") for text in (left, right)]
    return shared_prefix(*code_points)
