"""A reward scores one finished reply. It returns a number, None for "not judged", or named parts to be summed."""

from rollbook import Task
from rollbook.explorer.rewards import math


def reward(response: str, task: Task) -> float:
    return math(response, task)
