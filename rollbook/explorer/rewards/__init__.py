"""The built-in rewards."""

from rollbook.explorer.rewards.llm_judge import LlmJudge
from rollbook.explorer.rewards.maths import math
from rollbook.explorer.rewards.trl_style import Trl

__all__ = ["LlmJudge", "Trl", "math"]
