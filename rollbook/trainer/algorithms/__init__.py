"""An algorithm defines the advantages and the loss. No module here imports torch, so that configs validate quickly."""

from rollbook.trainer.algorithms.base import Algorithm, Tokens, by_episode
from rollbook.trainer.algorithms.grpo import GRPO

__all__ = ["GRPO", "Algorithm", "Tokens", "by_episode"]
