"""A dataset's rows as groups to learn from: an SFT conversation is one record, and a preference pair is two.

A written conversation as token ids with a mask on the assistant's turns. The template needs no markers for this.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollbook import media
from rollbook.data import readers
from rollbook.data.dataset import TaskDataset
from rollbook.errors import ConfigError
from rollbook.experience import Experience, Group, Task
from rollbook.policy.tokenizer import ChatTokenizer, Message, abridge, text_of
from rollbook.policy.vision import media_io
from rollbook.utils.token_arrays import shared_prefix

Tools = Sequence[Mapping[str, Any]]
_STAND_IN = "\ue000\ue001"


def record_of(
    vocabulary: ChatTokenizer, given: Sequence[Message], tools: Tools, limit: int, **fields: Any
) -> Experience:
    """One that is longer than `limit` is marked as truncated. It is kept whole, unless it is far longer."""
    messages = [media_io.load(message) for message in given]
    if tools or any(message["role"] == "tool" for message in messages):
        vocabulary.check_tools(tools)
    text = vocabulary.render(messages, tools, finished=True)
    trained = [at for at, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
    beginning = vocabulary.overflow(text, limit)
    fits = beginning is None
    edges = [edge for at in trained for edge in _span(vocabulary, messages, at, tools, text)] if fits else []
    tokens = beginning or []
    mask = [False] * len(tokens)
    shown = waiting = media_io.media_of(messages)
    for number, (start, end) in enumerate(zip([0, *edges], edges, strict=False)):
        count = vocabulary.processor.count(text[start:end]) if vocabulary.processor else len(waiting)
        piece, waiting = vocabulary.expand(text[start:end], waiting[:count]), waiting[count:]
        ids = vocabulary.encode_continuation(piece) if number else vocabulary.encode_prompt(piece)
        tokens, mask = tokens + ids, mask + [number % 2 == 1] * len(ids)
    first = trained[0] if trained else len(messages)
    turns = sum(each["role"] != "system" for each in messages)
    texts = [f"{each['role']}: " * (turns > 2) + _text(each) for each in messages]
    said = ["\n\n".join(part) for part in (texts[:first], texts[first:])]
    said = said if fits else list(map(abridge, said))
    fits = fits and len(tokens) <= limit
    return Experience(
        tokens=np.array(tokens, np.int32),
        action_mask=np.array(mask, np.bool_),
        finish_reason="stop" if fits else "length",
        stop_reason="eos" if fits else "max_model_len",
        info={"num_turns": turns} if turns > 2 else {},
        inputs=media.to_inputs(shown[: len(shown) - len(waiting)]),
        **{"prompt": said[0], "response": said[1], **fields},
    )


def _span(vocabulary: ChatTokenizer, messages: Sequence[Message], at: int, tools: Tools, text: str) -> tuple[int, int]:
    """From where the model would begin to write, to the EOS that ends its turn.

    The content is found by rendering again with a stand-in for it, which also holds if the template rewrites the past.
    """
    other = vocabulary.render(
        [*messages[:at], {**messages[at], "content": _STAND_IN}, *messages[at + 1 :]], tools, True
    )
    start = _in_common(text, other)
    end = max(start, len(text) - _in_common(text[::-1], other[::-1]))
    if at and text.startswith(asked := vocabulary.render(messages[:at], tools)):
        start = min(start, len(asked))
    closings = [(text.find(eos, end), eos) for eos in map(vocabulary.decode, zip(vocabulary.eos_ids))]
    place, eos = min((each for each in closings if each[0] >= 0), default=(end, ""))
    calls = messages[at].get("tool_calls") or ()
    if not eos or (text[end:place].strip() and not calls):
        raise ConfigError(
            "The chat template does not end the assistant's turn with one of the model's EOS tokens, so the model "
            "would never learn to stop. Set model.chat_template to one that does, or add the template's closing token "
            "to eos_token_id in the model's generation_config.json."
        )
    end = place + len(eos)
    if not all(call["function"]["name"] in text[start:end] for call in calls):
        raise ConfigError(
            "The model's chat template leaves out the tool calls that these examples make. "
            "Set model.chat_template to one that writes them, such as configs/tools.jinja."
        )
    return start, end


def _in_common(left: str, right: str) -> int:
    return shared_prefix(*(np.frombuffer(each.encode("utf-32-le", "surrogatepass"), "<u4") for each in (left, right)))


def _text(message: Message) -> str:
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls") or ()]
    return " ".join(filter(None, [text_of(message, media_io.MARKERS), *calls]))


log = logging.getLogger(__name__)


def group_of(task: Task, group_id: str, vocabulary: ChatTokenizer, limit: int) -> Group:
    """`task` was read for `sft`, and has no answer, or for `preference`."""
    sides: Any = [([], None)] if task.answer is None else zip(task.answer, (1.0, 0.0), strict=True)
    try:
        records = [
            record_of(vocabulary, [*task.prompt, *reply], task.tools, limit, reward=reward, task_id=task.id)
            for reply, reward in sides
        ]
    except ConfigError:
        raise
    except Exception as error:  # a template may raise anything, and so may a picture's file
        log.warning("the example %s (rows count from 0) cannot be used: %s", task.id, error)
        facts = {"stop_reason": type(error).__name__, "info": {"error": str(error)}, "task_id": task.id}
        records = [Experience(tokens=np.zeros(0), action_mask=np.zeros(0), finish_reason="error", **facts)]  # type: ignore[arg-type]
    return Group(id=group_id, experiences=records)


def check_template(tasks: TaskDataset, vocabulary: ChatTokenizer) -> None:
    """Find out before the first step, and not thousands of rows later, that the template cannot serve some rows."""
    for row in tasks.specimens.values():
        try:
            group_of(tasks[row], "specimen", vocabulary, 0)
        except ConfigError as error:
            raise ConfigError(f"{readers.name_of(tasks.settings.path)}, row {row + 1}: {error}") from error
