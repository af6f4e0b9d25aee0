"""Test operators on plain text, under the rules of a real run, with no model and no buffer.

Each byte of the text stands for one token.
"""

import asyncio
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook import plugins
from rollbook.experience import Experience, Group, Task
from rollbook.operators.operator import Job, Messages, Operator, Tools
from rollbook.operators.pipeline import Filtered, Pipeline

__all__ = ["OperatorResult", "make_group", "run_operator", "run_operators"]

TIMEOUT = 60.0  # seconds for one call
_END_OF_TURN = 256

_group_numbers = itertools.count()


@dataclass(frozen=True)
class OperatorResult:
    """What a run would store for one group."""

    kept: list[Experience]  # The records that would be trained on, with the operators' changes.
    dropped_by: list[str | None]  # For each record of the group, why it was dropped.
    metrics: dict[str, float]  # The `operator/` metrics, by name.
    added: list[Experience]  # One record for each added group. Its `response` has the assistant's messages.


def make_group(
    prompt: str,
    responses: Sequence[str | Sequence[str]],
    rewards: Sequence[float | None] | None = None,
    *,
    truncated: Iterable[int] = (),
    info: Mapping[str, Any] | None = None,
) -> Group:
    """Return a group with an episode for each response. The rewards default to 0.

    An episode of several turns is a list that alternates between the model's responses and the replies to them.
    `truncated` has the indices of the episodes whose last response hit the token limit.
    """
    rewards, truncated = [0.0] * len(responses) if rewards is None else rewards, set(truncated)
    if isinstance(responses, str) or len(rewards) != len(responses):
        raise ValueError("make_group takes a list of responses, and one reward for each of them.")
    task_id = f"test:{next(_group_numbers)}"
    records = []
    for index, (episode, reward) in enumerate(zip(responses, rewards, strict=True)):
        texts = [prompt, episode] if isinstance(episode, str) else [prompt, *episode]
        if len(texts) % 2:
            raise ValueError(f"Episode {index} must begin and end with a response of the model.")
        fields = {"task_id": task_id, "episode_id": f"{task_id}:0/{index}", "reward": reward, "info": info or {}}
        turns = [turn.replace(**fields) for turn in _sampled_turns(texts)]
        if index in truncated:
            turns[-1] = turns[-1].replace(finish_reason="length", stop_reason="max_response_tokens")
        records += turns
    return Group(id=f"{task_id}:0", experiences=records)


def run_operator(
    operator: Callable[..., object] | plugins.Spec, group: Group, task: Task | None = None
) -> OperatorResult:
    """Run one operator on one group. It may be a function, an object, or a spec as in the config."""
    return run_operators([operator], [group], [task])[0]


def run_operators(
    operators: Sequence[Callable[..., object] | plugins.Spec],
    groups: Sequence[Group],
    tasks: Sequence[Task | None] | None = None,
    *,
    truncated_reward: float | None = None,
    needs_reward: bool = True,
    **call_options: int,
) -> list[OperatorResult]:
    """Run operators on groups in order, with one state for them all, and return each group's result.

    `call_options` are the `concurrency`, `batch` and `retries` of the operators that are not given as specs. An
    operator that fails, or breaks a rule, raises the RollbookError that would stop a run.
    """
    options = plugins.CallOptions(**call_options)
    specs = [Operator(_name_of(item), item, options) if callable(item) else item for item in operators]
    pipeline = Pipeline(specs, truncated_reward, needs_reward, TIMEOUT)
    jobs = [Job(group, task) for group, task in zip(groups, tasks or [None] * len(groups), strict=True)]
    with ThreadPoolExecutor(1) as thread:  # The caller's thread may have a running event loop, as in a notebook.
        results = thread.submit(asyncio.run, pipeline.preview(jobs, _tokenize)).result()
    return [_as_result(filtered) for filtered in results]


def _name_of(operator: Callable[..., object]) -> str:
    target = operator.func if isinstance(operator, functools.partial) else operator
    if isinstance(target, type):
        raise TypeError(f"Pass an instance of the operator's class: {target.__name__}(...).")
    return getattr(target, "__name__", type(target).__name__)


def _sampled_turns(texts: Sequence[str]) -> list[Experience]:
    """Return the records of a conversation in which each turn's context is all that came before it."""
    tokens: list[int] = []
    records = []
    for turn, (prompt, response) in enumerate(zip(texts[::2], texts[1::2], strict=True)):
        context = tokens + _encode(prompt)
        tokens = context + _encode(response)
        mask = np.arange(len(tokens)) >= len(context)
        record = Experience(tokens=np.array(tokens), action_mask=mask, logprobs=-1.0 * mask, finish_reason="stop")
        records.append(record.replace(prompt=prompt, response=response, turn=turn, policy_version=0, stop_reason="eos"))
    return records


def _tokenize(messages: Messages, tools: Tools) -> list[Experience]:
    turns = [(message["role"] == "assistant", str(message.get("content") or "")) for message in messages]
    if not any(is_trained for is_trained, _ in turns):
        raise ValueError("the conversation has no assistant message to train on")
    record = Experience(
        tokens=np.array([token for _, text in turns for token in _encode(text)]),
        action_mask=np.array([is_trained for is_trained, text in turns for _ in _encode(text)]),
        finish_reason="stop",
        prompt="\n\n".join(text for is_trained, text in turns if not is_trained),
        response="\n\n".join(text for is_trained, text in turns if is_trained),
    )
    return [record]


def _encode(text: str) -> list[int]:
    return [*text.encode("utf-8", "surrogatepass"), _END_OF_TURN]


def _as_result(filtered: Filtered) -> OperatorResult:
    result = filtered.result
    return OperatorResult(
        kept=[record for record, reason in zip(result.records, result.dropped_by, strict=True) if not reason],
        dropped_by=list(result.dropped_by),
        metrics={name: value for name, value in result.metric_sums.items() if name.startswith("operator/")},
        added=[record for example in filtered.effects.added for record in example.records],
    )
