"""The models that both sides run. This module imports no torch, so that a config is checked quickly."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from pydantic import field_validator

from rollbook import plugins
from rollbook.experience import Experience
from rollbook.plugins import Options

if TYPE_CHECKING:
    import torch

    from rollbook.config.sections import Model

__all__ = ["load_player"]


class Scores(NamedTuple):
    """For each token on some records' masks, one record after another."""

    logprobs: "torch.Tensor"
    entropy: "torch.Tensor | None" = None
    distribution: "torch.Tensor | None" = None  # the logprobs of all actions, where those are few
    hidden: "torch.Tensor | None" = None  # a language model's state before each token, if asked for with `hidden=True`


class Policy(Protocol):
    """What the trainer and weight sync need of a model, whether it reads text, images or a game's state.

    They also use what a language model has beyond this: `dtype`, `hidden_size` for a value head, `layers` for sharding,
    `checkpoint_layers`, `train_unsharded`, and `vocabulary` for written examples.
    """

    module: "torch.nn.Module"

    def refusal(self, record: Experience) -> str | None:
        """Why this record cannot be scored, in a word or two, or None if it can."""

    def micro_batches(self, records: Sequence[Experience], budget: int) -> list[list[int]]:
        """The records' positions, split so that each part computes about `budget` tokens at most."""

    def score(self, records: Sequence[Experience], entropy: bool = False) -> Scores:
        """One micro-batch under the current weights."""

    def save(self, folder: Path) -> None:
        """Write the model in the form that its users load."""


class Language(Options):
    """A transformers model that predicts the next token."""

    share_prefixes: bool = True  # false takes the plain padded path
    freeze_vision: bool = False  # train the text decoder and the output head alone
    processor: dict[str, Any] = {}  # noqa: RUF012  # settings for a vision-language model's processor

    def load(self, model: "Model", device: "torch.device") -> Policy:
        from rollbook.policy.pretrained import load_language

        return load_language(model, self, device)


class Game(Options):
    """A network that maps observations and legal moves to logits. `model.path`, if set, holds its first weights."""

    network: Any

    @field_validator("network")
    @classmethod
    def _is_named(cls, spec: Any) -> Any:
        plugins.split("network", spec)
        return spec

    def load(self, model: "Model", device: "torch.device") -> Policy:
        from rollbook.policy.game import GamePolicy

        return GamePolicy(self.network, Path(model.path) if model.path else None, device)


def load_player(folder: str | os.PathLike[str]) -> Callable[[np.ndarray, np.ndarray], int]:
    """A trained game policy, as a function from an observation and the legal moves to its likeliest action."""
    from rollbook.policy.game import GamePolicy

    policy = GamePolicy.saved_in(Path(folder))
    policy.module.requires_grad_(False)
    return lambda seen, legal: int(policy.distribution(np.array([seen]), np.array([legal], np.bool_), 1.0).argmax())
