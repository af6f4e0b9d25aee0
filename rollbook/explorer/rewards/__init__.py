"""The built-in rewards."""

from rollbook.explorer.rewards.code_reward import Code, code
from rollbook.explorer.rewards.llm_judge import LlmJudge
from rollbook.explorer.rewards.math_reward import math
from rollbook.explorer.rewards.trl_adapter import Trl

__all__ = ["Code", "LlmJudge", "Trl", "code", "math"]
