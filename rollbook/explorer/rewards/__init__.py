"""The built-in rewards: plain functions of a response and a task."""

from rollbook.explorer.rewards.maths import math

__all__ = ["math"]
