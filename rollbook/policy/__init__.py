"""The models that both sides run. This module imports no torch, so that a config is checked quickly."""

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
    """A transformers model that predicts the next token."""

    share_prefixes: bool = True  # false takes the plain padded path
    freeze_vision: bool = False  # train the text decoder and the output head alone
    processor: dict[str, Any] = {}  # noqa: RUF012  # settings for a vision-language model's processor

    def load(self, model: "ModelConfig", device: "torch.device") -> Policy:
        from rollbook.policy.pretrained import load_language_policy

        return load_language_policy(model, self, device)


class GamePolicyConfig(Options):
    """A network that maps observations and legal moves to logits. `model.path`, if set, holds its first weights."""

    network: Any

    @field_validator("network")
    @classmethod
    def _is_named(cls, spec: Any) -> Any:
        plugins.split("network", spec)
        return spec

    def load(self, model: "ModelConfig", device: "torch.device") -> Policy:
        from rollbook.policy.game import GamePolicy

        return GamePolicy(self.network, Path(model.path) if model.path else None, device)


def load_player(folder: str | os.PathLike[str]) -> Callable[[np.ndarray, np.ndarray], int]:
    """A trained game policy, as a function from an observation and the legal moves to its likeliest action."""
    from rollbook.policy.game import GamePolicy

    policy = GamePolicy.saved_in(Path(folder))
    policy.module.requires_grad_(False)
    return lambda seen, legal: int(policy.distribution(np.array([seen]), np.array([legal], np.bool_), 1.0).argmax())
