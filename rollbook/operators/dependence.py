"""Find the later turns of an episode that have a dropped turn in their context.

Training on those would still show the model the dropped text. A side call, such as one that asks for a title, or a turn
that has been cut from the history is in no later context, and is dropped alone.
"""

import itertools
import json
from collections.abc import Collection, Iterator

import numpy as np

from rollbook.buffer.conversation import Conversation, Message, conversations
from rollbook.experience import Experience, token_count
from rollbook.operators.step_rewards import RecordsByPosition

TAIL_TOKENS = 8  # Where the messages are unknown, a response is recognized by this many of its last tokens.


def dependent_turns(episode: RecordsByPosition, dropped: Collection[int]) -> list[int]:
    """Take an episode's records in turn order, and return the positions of those that depend on a dropped one."""
    rebuilt = conversations(episode.values()) or []
    first_prompt = next(iter(episode.values())).prompt
    tainted: list[Experience] = []
    dependent = []
    for (position, record), conversation in itertools.zip_longest(episode.items(), rebuilt):
        if position in dropped:
            tainted.append(record)
        elif any(_is_in_context(earlier, record, conversation, first_prompt) for earlier in reversed(tainted)):
            tainted.append(record)
            dependent.append(position)
    return dependent


def _is_in_context(earlier: Experience, later: Experience, conversation: Conversation | None, task_prompt: str) -> bool:
    """Compare tokens, and then text, because a template or a workflow may have rewritten the history."""
    context = later.tokens[~later.action_mask]
    if earlier.action_mask.any() and np.array_equal(later.tokens[: token_count(earlier)], earlier.tokens):
        return token_count(later) > token_count(earlier)
    thinking, _, answer = earlier.response.rpartition("</think>")
    if conversation is None:
        # Only the answer may be left in the history. It has at least one token for each word.
        length = min(TAIL_TOKENS, len(answer.split()) or TAIL_TOKENS) if thinking else TAIL_TOKENS
        tail = earlier.tokens[earlier.action_mask][-length - 1 : -1]  # The last token only ends the turn.
        return _contains(context, tail) or bool(answer.strip() and _squeeze(answer) in _squeeze(later.prompt))
    new_input = "" if earlier.prompt == task_prompt else _squeeze(earlier.prompt)
    texts = [(message["role"], _squeeze(text_of(message))) for message in conversation.messages[:-1]]
    whole = "".join(text for _, text in texts)
    written = [text for role, text in texts if role == "assistant"]
    written += [_squeeze(text) for message in conversation.messages[:-1] for text in _tool_arguments(message)]
    response = _squeeze(earlier.response)
    is_excerpted = any(text and text in response for text in written)
    return is_excerpted or any(part and part in whole for part in (_squeeze(answer), new_input))


def _contains(tokens: np.ndarray, run: np.ndarray) -> bool:
    if not 0 < len(run) <= len(tokens):
        return False
    return bool((np.lib.stride_tricks.sliding_window_view(tokens, len(run)) == run).all(axis=1).any())


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _tool_arguments(message: Message) -> Iterator[str]:
    """Yield the arguments of a message's tool calls, in each form in which the response may have spelled them."""
    for call in message.get("tool_calls") or ():
        arguments = call.get("function", call).get("arguments", {}) if isinstance(call, dict) else call
        if not isinstance(arguments, dict):
            yield str(arguments)
            continue
        yield json.dumps(arguments, ensure_ascii=False)
        yield from (value for value in arguments.values() if isinstance(value, str))


def _squeeze(text: str) -> str:
    return "".join(text.split())
