"""A sampler and operators whose results show any lost or repeated work, and which say when they are running."""

import os
from pathlib import Path

from rollbook.data.curriculum import Curriculum

MARKS_VARIABLE = "CHAOS_MARKS"  # It names the folder in which the chaos run waits for a mark, to kill at that moment.


def _mark(moment):
    if folder := os.environ.get(MARKS_VARIABLE):
        Path(folder, moment).touch()


class MarkedCurriculum(Curriculum):
    def __call__(self, task, history, rng):
        _mark("draw")
        return super().__call__(task, history, rng)


def count_groups(experiences, state):
    """Give each group the next number, and put it in the group's records too."""
    _mark("operator")
    state["count"] = number = state.get("count", 0) + 1
    return [record.replace(info=record.info | {"number": number}) for record in experiences]


def count_batches_of_groups(groups, state):
    return list(map(count_groups, groups, state))


def subtract_running_mean(experiences, state):
    """Make every reward, and so the weights, depend on all earlier groups."""
    baseline = state.get("mean", 0.0)
    state["mean"] = 0.8 * baseline + 0.2 * sum(record.reward for record in experiences) / len(experiences)
    return [record.replace(reward=record.reward - baseline * (record.reward > baseline)) for record in experiences]


def add_answers(experiences, task, add_group):
    """Add two examples for each task with an odd answer, and drop the rollouts of half of those tasks."""
    if task.answer % 2:
        for answer in (str(task.answer), f"{task.answer} 1"):
            add_group([{"role": "user", "content": task.prompt}, {"role": "assistant", "content": answer}])
    return [] if task.answer % 4 == 1 else experiences
