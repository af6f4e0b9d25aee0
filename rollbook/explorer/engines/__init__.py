"""What the explorer needs of an engine. This module imports no torch, so that a config is checked quickly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
from pydantic import Field

from rollbook.experience import FinishReason
from rollbook.plugins import Options
from rollbook.policy.vocabulary import Vocabulary

if TYPE_CHECKING:
    from rollbook.config import Config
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
    vocabulary: Vocabulary
    max_model_len: int
    version: int

    async def generate(self, request: Request) -> Generation:
        """Concurrent calls are batched. A prompt must leave room in the context for one token."""

    def abort(self, request: Request) -> None:
        """Make a running `generate` return what it has, with the finish reason `abort`."""

    async def load(self, weights: "Weights") -> None:
        """Switch weights. Running requests carry on under the new ones, and nothing cached survives."""


class Torch(Options):
    """The built-in engine, on CPU or CUDA."""

    max_batch: int = Field(128, ge=1)  # sequences that decode together
    cache_tokens: int = Field(32_768, ge=1)  # tokens whose keys and values are held; one longer request still runs

    def start(self, config: "Config") -> Engine:
        from rollbook.explorer.engines.torch_engine import TorchEngine
        from rollbook.policy.loading import load_policy

        return TorchEngine(load_policy(config, config.explorer.device), self.max_batch, self.cache_tokens)
