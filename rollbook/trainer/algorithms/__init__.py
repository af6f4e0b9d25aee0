"""An algorithm says how credit is given and what the loss is. None imports torch, so a config is checked quickly."""

from rollbook.trainer.algorithms.base import Algorithm, Tokens, by_episode
from rollbook.trainer.algorithms.grpo import GRPO

__all__ = ["GRPO", "Algorithm", "Tokens", "by_episode"]
