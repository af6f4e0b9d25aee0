"""Turns written conversations into records: SFT and DPO examples, expert data, and what operators add.

Each assistant turn is trained once, in the context that the model is given in use. Turns share a record for as long as
each prompt extends the turn before it. Where the chat template rewrites the history, the episode gets another record.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import numpy as np

from rollbook import media
from rollbook.buffer.conversation import conversation_of, layout_of
from rollbook.config.schema import ModelConfig
from rollbook.data.chat_formats import to_messages, to_tool_schemas
from rollbook.data.dataset import TaskDataset
from rollbook.data.turns import Turn, UnwritableTurn, continue_turn, join_prefill, with_reasoning_field, write_turn
from rollbook.errors import ConfigError
from rollbook.experience import Experience, Group, Task
from rollbook.policy import thinking
from rollbook.policy.messages import Message, Tools, text_of
from rollbook.policy.tokenizer import ChatTokenizer, abridge
from rollbook.policy.vision import media_io

log = logging.getLogger(__name__)

Turns = dict[int, Turn]  # keyed by the index of the turn's message


def records_from_messages(
    model: str,
    messages: Sequence[Message],
    tools: Tools = (),
    *,
    task_id: str | None = None,
    episode_id: str = "example",
    reward: float | None = None,
    **model_settings: Any,
) -> list[Experience]:
    """Return the records that train `model` on a conversation's assistant turns, as SFT would.

    `model` is a name or a folder, as in `model.path`. `model_settings` are other keys of the config's `model` section,
    such as `chat_template_kwargs`. The tokenizer is loaded once, and the weights never.
    """
    tokenizer, max_tokens = _cached_tokenizer(ModelConfig(path=str(model), **model_settings).model_dump_json())
    return tokenize_messages(
        tokenizer, messages, tools, max_tokens=max_tokens, task_id=task_id, episode_id=episode_id, reward=reward
    )


@functools.lru_cache(4)
def _cached_tokenizer(settings_json: str) -> tuple[ChatTokenizer, int]:
    from rollbook.policy.pretrained import load_tokenizer  # transformers is slow to import.

    return load_tokenizer(ModelConfig.model_validate_json(settings_json))


def tokenize_messages(
    tokenizer: ChatTokenizer,
    messages: Sequence[Message],
    tools: Tools = (),
    *,
    max_tokens: int,
    task_id: str | None = None,
    episode_id: str = "example",
    reward: float | None = None,
) -> list[Experience]:
    """Return the records of one episode, which train the assistant turns that do not have `"weight": 0`.

    A record of more than `max_tokens` is marked as truncated, and ends the episode. Its tokens are all kept, unless it
    is far longer. Invalid messages raise ValueError, and a template that cannot write them raises ConfigError.
    """
    tools = to_tool_schemas(list(tools))
    messages = to_messages("messages", [dict(message) for message in messages], "user")
    if any(map(_is_cut_off, messages)):
        raise ValueError("a response ends inside its thinking, so it would teach the model to give no answer")
    messages = [with_reasoning_field(tokenizer.template, media_io.load_media(message)) for message in messages]
    if tools or any(message["role"] == "tool" for message in messages):
        tokenizer.check_tools(tools)
    num_turns = sum(message["role"] != "system" and not _is_prefill(message) for message in messages)
    texts = [_readable_text(tokenizer, message, shows_role=num_turns > 2) for message in messages]

    records: list[Experience] = []
    start, conversation = 0, None
    for turns, first_tokens in _turns_by_record(tokenizer, messages, tools, max_tokens):
        first, end = min(turns, default=len(messages)), max(turns, default=len(messages) - 1) + 1
        prompt, response = "\n\n".join(texts[start:first]), "\n\n".join(texts[first:end])
        start = end
        all_media = media_io.media_of(messages[:end])
        if first_tokens is None:
            tokens, mask, shown_media = _encode(tokenizer, list(turns.values()), all_media)
        else:
            tokens, mask, shown_media = first_tokens, [False] * len(first_tokens), []
            prompt, response = abridge(prompt), abridge(response)
        fits = first_tokens is None and len(tokens) <= max_tokens
        record = Experience(
            tokens=np.array(tokens, np.int32),
            action_mask=np.array(mask, np.bool_),
            finish_reason="stop" if fits else "length",
            stop_reason="eos" if fits else "max_model_len",
            info={"num_turns": num_turns} if num_turns > 2 else {},
            inputs=media.to_inputs(shown_media),
            prompt=prompt,
            response=response,
            task_id=task_id,
            episode_id=episode_id,
            turn=len(records),
            reward=reward,
        )
        if fits and turns and num_turns <= 2 and not messages[first].get("tool_calls"):
            record = record.replace(message_layout=layout_of(messages[:first], tools, prompt, None))
        elif fits and turns:
            layout = layout_of(messages[:end], tools, prompt + response, conversation, list(turns))
            record = record.replace(message_layout=layout)
            conversation = conversation_of(record, conversation)
        records.append(record)
        if not fits:
            break
    return records


def tokenize_example(task: Task, group_id: str, tokenizer: ChatTokenizer, max_tokens: int) -> Group:
    """Tokenize an SFT example into a group of one episode, or a preference pair into two with the rewards 1 and 0.

    An example that cannot be tokenized becomes one empty record with the finish reason `error`.
    """
    try:
        records = _example_records(task, group_id, tokenizer, max_tokens)
    except Exception as error:  # A chat template may raise anything, and so may an image decoder.
        if isinstance(error, ConfigError) and not isinstance(error, UnwritableTurn):
            raise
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


def check_template(dataset: TaskDataset, tokenizer: ChatTokenizer, max_tokens: int) -> None:
    """Try the chat template on one row of each kind, so that it fails before the first step and not hours later."""
    for row in dataset.sample_rows.values():
        try:
            _example_records(dataset[row], "sample", tokenizer, max_tokens)
        except ConfigError as error:
            raise ConfigError(f"{dataset.source_name}, row {row + 1}: {error}") from error
        except Exception:  # This is a fault of the row, which is reported and dropped when its turn comes.
            continue


def is_trainable(example: Group) -> bool:
    return all(record.finish_reason == "stop" and record.action_mask.any() for record in example.experiences)


def _example_records(task: Task, group_id: str, tokenizer: ChatTokenizer, max_tokens: int) -> list[Experience]:
    responses = task.answer or [[]]
    rewards: Sequence[float | None] = (1.0, 0.0) if task.answer else (None,)
    records = []
    for number, (response, reward) in enumerate(zip(responses, rewards, strict=True)):
        records += tokenize_messages(
            tokenizer,
            [*task.prompt, *response],
            task.tools,
            max_tokens=max_tokens,
            task_id=task.id,
            episode_id=f"{group_id}/{number}",
            reward=reward,
        )
    return records


def _turns_by_record(
    tokenizer: ChatTokenizer, messages: Sequence[Message], tools: Tools, max_tokens: int
) -> Iterator[tuple[Turns, list[int] | None]]:
    """Yield the trained turns of each record, and its first tokens if it is too long to tokenize whole.

    A conversation with nothing to train has one record without turns.
    """
    turns: Turns = {}
    for index, turn in _trained_turns(tokenizer, messages, tools):
        if turns and not turn.prompt.startswith("".join(turns[max(turns)])):
            yield turns, None
            turns = {}
        turns[index] = turn
        if (first_tokens := tokenizer.overflow_prefix("".join(turn), max_tokens)) is not None:
            yield turns, first_tokens
            return
    yield turns, None


def _trained_turns(tokenizer: ChatTokenizer, messages: Sequence[Message], tools: Tools) -> Iterator[tuple[int, Turn]]:
    history: list[Message] = []
    for index, message in enumerate(messages):
        continues = message["role"] == "assistant" and bool(history) and _is_prefill(history[-1])
        # The model is never asked to speak first, so an opening message from the assistant is only context.
        if history and message["role"] == "assistant" and message.get("weight") != 0 and not _is_prefill(message):
            try:
                yield index, (continue_turn if continues else write_turn)(tokenizer, history, message, tools)
            except jinja2.TemplateError:
                if any(earlier["role"] == "user" for earlier in history):
                    raise
        history.append(join_prefill(history.pop(), message) if continues else message)


def _is_prefill(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("prefix") is True


def _is_cut_off(message: Message) -> bool:
    """Return whether a message is a trained response that never closes its thinking."""
    is_trained = message["role"] == "assistant" and message.get("weight") != 0 and not _is_prefill(message)
    return is_trained and thinking.is_unclosed(text_of(message, {}))


def _encode(
    tokenizer: ChatTokenizer, turns: Sequence[Turn], all_media: Sequence[media.MediaItem]
) -> tuple[list[int], list[bool], Sequence[media.MediaItem]]:
    """Return the tokens and the mask of turns that extend each other, and the images and videos that they show."""
    tokens: list[int] = []
    mask: list[bool] = []
    text_end = media_end = 0
    for prompt, response in turns:
        for text, is_trained in ((prompt[text_end:], False), (response, True)):
            count = tokenizer.processor.count_markers(text) if tokenizer.processor else len(all_media)
            text = tokenizer.expand_media_tokens(text, all_media[media_end : media_end + count])
            media_end += count
            ids = tokenizer.encode_continuation(text) if tokens else tokenizer.encode_prompt(text)
            tokens += ids
            mask += [is_trained] * len(ids)
        text_end = len(prompt) + len(response)
    return tokens, mask, all_media[:media_end]


def _readable_text(tokenizer: ChatTokenizer, message: Message, shows_role: bool) -> str:
    """Return a message as a record's `prompt` or `response` shows it."""
    has_reasoning = bool(message.get("reasoning_content"))
    text = tokenizer.template.inline_text(message) if has_reasoning else text_of(message, media_io.MARKERS)
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    text = " ".join(filter(None, [text, *(f"{function['name']}({function['arguments']})" for function in functions)]))
    return f"{message['role']}: {text}" if shows_role else text
