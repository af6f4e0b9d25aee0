"""Find out whether a batch reward scores a response by comparing it with the others in its group.

The mean of a rank or a majority vote is much the same for any model, and a response that is alone always wins. So
such a reward says nothing in an evaluation. Other batch rewards, such as most of TRL's, only score several at once.
"""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollbook.experience import TOKEN_ARRAYS
from rollbook.explorer.episode import Episode
from rollbook.explorer.judging import Judge
from rollbook.rounding import same_reward
from rollbook.task import Task

PROBED_TASKS = 3
RIVALS = 3  # responses to other tasks, which stand in for different answers
ROUNDS = 12  # A shift must recur this often, so that a reward with sampling noise is not mistaken for a ranking.
LEAST_SHIFT = 0.1  # of the largest score; batching changes a bfloat16 reward model's scores by less


async def is_relative(judge: Judge, finished: Sequence[tuple[Task, Episode]]) -> bool:
    """Score a few finished episodes alone and in a group, and see whether the company changes a score."""
    distinct = list({episode.records[-1].response: (task, episode) for task, episode in finished}.values())
    for task, episode in distinct[:PROBED_TASKS]:
        rivals = [other for _, other in distinct[: RIVALS + 1] if other is not episode][:RIVALS]
        groups = [[episode, _repeated(episode), *rivals]]
        if task.answer is not None:  # Responses that are all wrong tie under a ranking by correctness.
            groups += [[episode, _saying(episode, text)] for text in (str(task.answer), f"\\boxed{{{task.answer}}}")]
        for group in groups:
            if await _scores_shift(judge, task, group):
                return True
    return False


async def _scores_shift(judge: Judge, task: Task, episodes: list[Episode]) -> bool:
    recurring: set[tuple[int, int]] | None = None
    for _ in range(ROUNDS):
        # The first episode comes twice, so that a vote has a majority.
        groups = [[*episodes, episodes[0]], *([episode] for episode in episodes)]
        together, *singles = await asyncio.gather(*(judge.totals(task, group) for group in groups))
        shifts = _shifts([single[0] for single in singles], together[:-1])
        if not (recurring := shifts if recurring is None else recurring & shifts):
            return False
    return True


def _shifts(alone: Sequence[float | None], together: Sequence[float | None]) -> set[tuple[int, int]]:
    """The position and the direction of each change. A score that exists only in a group has the direction 0."""
    slack = LEAST_SHIFT * max((abs(score) for score in (*alone, *together) if score is not None), default=0)
    return {
        (position, 0 if before is None else int(np.sign(after - before)))
        for position, (before, after) in enumerate(zip(alone, together, strict=True))
        if after is not None and not same_reward(before, after, slack)
    }


def _repeated(episode: Episode) -> Episode:
    """The episode with its last response said twice, as a rival that differs in length."""
    last = episode.records[-1]
    positions = np.concatenate([np.arange(len(last.tokens)), np.flatnonzero(last.action_mask)])
    arrays = {name: array[positions] for name in TOKEN_ARRAYS if (array := getattr(last, name)) is not None}
    return _saying(episode, f"{last.response}\n{last.response}", **arrays)


def _saying(episode: Episode, response: str, **arrays: Any) -> Episode:
    *earlier, last = episode.records
    messages = [*episode.messages[:-1], {"role": "assistant", "content": response}]
    return dataclasses.replace(
        episode, records=[*earlier, last.replace(response=response, **arrays)], messages=messages
    )
