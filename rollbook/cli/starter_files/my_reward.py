"""A reward scores one finished response. It returns a number, a dict of numbers to sum, or None for no reward."""

from rollbook import Task
from rollbook.explorer.rewards import math


def reward(response: str, task: Task) -> float:
    return math(response, task)
