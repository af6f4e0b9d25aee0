"""What the explorer needs of an engine. This module imports no torch, so that a config is checked quickly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
from pydantic import Field

from rollbook.errors import ConfigError
from rollbook.experience import FinishReason
from rollbook.plugins import Options
from rollbook.policy.vocabulary import Vocabulary

if TYPE_CHECKING:
    from rollbook.config import Config
    from rollbook.explorer.session import Session
    from rollbook.sync.weights import Weights


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    tokens: Sequence[int]
    max_tokens: int
    seed: int  # of this request's sampling noise
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Sequence[str] = ()
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Generation:
    tokens: list[int]  # as sampled, with the EOS or the stop string
    logprobs: list[float]
    versions: list[int]  # of the weights that sampled each token
    finish_reason: FinishReason
    stop_reason: str


class Engine(Protocol):
    version: int

    @property
    def session(self) -> "Callable[..., Session]":
        """The class of what a workflow gets: a chat, or a game's table."""

    async def load(self, weights: "Weights") -> None:
        """Switch weights. Running requests carry on under the new ones, and nothing cached survives."""


class LanguageEngine(Engine, Protocol):
    vocabulary: Vocabulary
    max_model_len: int

    async def generate(self, request: Request) -> Generation:
        """Concurrent calls are batched. A prompt must leave room in the context for one token."""

    def abort(self, request: Request) -> None:
        """Make a running `generate` return what it has, with the finish reason `abort`."""


class Torch(Options):
    """The built-in engine, on CPU or CUDA."""

    max_batch: int = Field(128, ge=1)  # sequences that decode together
    cache_tokens: int = Field(32_768, ge=1)  # tokens whose keys and values are held; one longer request still runs

    def start(self, config: "Config") -> Engine:
        from rollbook.policy.game import GamePolicy
        from rollbook.policy.loading import load_policy

        if isinstance(policy := load_policy(config, config.explorer.device), GamePolicy):
            from rollbook.explorer.engines.decisions import DecisionEngine

            if config.explorer.top_k or config.explorer.top_p < 1:
                raise ConfigError("A game policy samples by temperature alone. Remove explorer.top_k and top_p.")
            return DecisionEngine(policy)
        from rollbook.explorer.engines.torch_engine import TorchEngine  # transformers is slow to import

        return TorchEngine(policy, self.max_batch, self.cache_tokens)
