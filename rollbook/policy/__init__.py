"""The models that the explorer and the trainer run. This module imports no torch, so a config is validated quickly."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import field_validator

from rollbook import plugins
from rollbook.plugins import Options
from rollbook.policy.base import Policy

if TYPE_CHECKING:
    import torch

    from rollbook.config.schema import ModelConfig

__all__ = ["load_player"]


class LanguagePolicyConfig(Options):
    """The policy is a transformers model that predicts the next token."""

    share_prefixes: bool = True  # If false, the model runs on padded batches instead of a prefix tree.
    freeze_vision: bool = False  # If true, only the text decoder and the output head train.
    processor: dict[str, Any] = {}  # noqa: RUF012  # settings for a vision-language model's processor

    def load(self, model: "ModelConfig", device: "torch.device", sharded: bool = False) -> Policy:
        from rollbook.policy.pretrained import load_language_policy

        return load_language_policy(model, self, device, sharded)


class GamePolicyConfig(Options):
    """The policy is a network from observations and legal moves to logits. `model.path` may hold initial weights."""

    network: Any

    @field_validator("network")
    @classmethod
    def _check_spec(cls, spec: plugins.Spec) -> plugins.Spec:
        plugins.split("network", spec)
        return spec

    def load(self, model: "ModelConfig", device: "torch.device") -> Policy:
        from rollbook.policy.game import GamePolicy

        return GamePolicy(self.network, Path(model.path) if model.path else None, device)


def load_player(folder: str | os.PathLike[str]) -> Callable[[np.ndarray, np.ndarray], int]:
    """Load a trained game policy as a function from an observation and the legal moves to the likeliest action."""
    from rollbook.policy.game import GamePolicy

    policy = GamePolicy.saved_in(Path(folder))
    policy.module.requires_grad_(False)

    def play(observation: np.ndarray, legal: np.ndarray) -> int:
        return int(policy.distribution(np.array([observation]), np.array([legal], np.bool_), 1.0).argmax())

    return play
