"""Operators for the whole runs of these tests."""

import asyncio
import os
import random
import signal
from pathlib import Path


def number_in_order(experiences, state, task, metrics):
    """Give each group the next number. Any write that is lost, repeated or reordered changes the later numbers."""
    state["count"] = number = state.get("count", 0) + 1
    metrics["number"] = number
    return [record.replace(info=record.info | {"number": number, "answer": task.answer}) for record in experiences]


async def slow_number(experiences, state):
    number = state.get("count", 0) + 1
    await asyncio.sleep(random.uniform(0, 0.01))
    state["count"] = number
    return [record.replace(reward=record.reward * (1 + number / 100)) for record in experiences]


def drop_worst_of_batch(groups, kill_file=""):
    """Depend on which groups share a call. Once the file exists, kill this process in the middle of a wave."""
    task_numbers = [int(group[0].task_id.split(":")[1]) for group in groups]
    if Path(kill_file).is_file() and int(Path(kill_file).read_text()) in task_numbers:
        Path(kill_file).unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    worst = max(task_numbers) if len(groups) > 2 else None
    info = {"batch": task_numbers}
    return [
        [] if number == worst else [record.replace(info=record.info | info) for record in group]
        for number, group in zip(task_numbers, groups, strict=True)
    ]


def write_answers(experiences, task, add_group):
    """Add two examples for every other task, and drop the rollouts of every fourth."""
    if task.answer % 2:
        for answer in (str(task.answer), f"{task.answer} 1"):
            add_group([{"role": "user", "content": task.prompt}, {"role": "assistant", "content": answer}])
    return [] if task.answer % 4 == 1 else experiences
