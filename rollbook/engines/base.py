"""What the explorer needs of an engine."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from rollbook.experience import FinishReason

if TYPE_CHECKING:
    from rollbook.policy.tokenizer import ChatTokenizer
    from rollbook.sync.weights import WeightsRef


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


class Engine(ABC):
    version = 0

    @abstractmethod
    async def load(self, weights: "WeightsRef") -> None:
        """Switch weights. Running requests carry on under the new ones, and nothing cached survives."""

    async def open(self) -> None: ...  # noqa: B027

    async def close(self) -> None: ...  # noqa: B027

    async def sleep(self) -> None:  # noqa: B027
        """Give up the GPU's working memory. Nothing is running, and nothing is asked until `wake`."""

    async def wake(self) -> None: ...  # noqa: B027

    async def watch(self) -> None:
        """Raises EngineLost when the engine dies. Its requests wait meanwhile, so that no episode is blamed."""
        await asyncio.Event().wait()

    def take_metrics(self) -> dict[str, float]:
        """Return `seconds`, `tokens`, `preemptions` and `peak_memory_bytes` since the last call, as far as known."""
        return {}


class LanguageEngine(Engine):
    vocabulary: "ChatTokenizer"
    max_model_len: int

    @abstractmethod
    async def generate(self, request: Request) -> Generation:
        """Concurrent calls are batched. A prompt must leave room in the context for one token."""

    @abstractmethod
    def abort(self, request: Request) -> None:
        """Make a running `generate` return what it has, with the finish reason `abort`."""


class ModelLimits(Protocol):
    vocabulary: "ChatTokenizer"
    max_model_len: int


class SequenceState:
    """A generation as it grows. All engines leave it to this to say how a reply has ended."""

    def __init__(self, request: Request, engine: ModelLimits, vocabulary_size: int) -> None:
        if not 0 < len(request.tokens) < engine.max_model_len or request.max_tokens < 1:
            raise ValueError(f"a prompt of {len(request.tokens)} tokens cannot be answered in {engine.max_model_len}")
        if not 0 <= min(request.tokens) <= max(request.tokens) < vocabulary_size:
            raise ValueError("the prompt holds a token id that the model does not have")
        self.request, self._vocabulary = request, engine.vocabulary
        self.max_new_tokens = min(request.max_tokens, engine.max_model_len - len(request.tokens))
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.ending: Generation | None = None

    def add(self, token: int, logprob: float, version: int) -> None:
        """Sets `ending` if this token is the last."""
        self.extend([token], [logprob], version)

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> int:
        """Add tokens up to the response's end, and return how many were added. Sets `ending` if that was reached."""
        # Decoding is slow, so single tokens are searched for a stop string only if the whole run of them holds one.
        may_stop = len(tokens) == 1 or self._stop_string(tokens) is not None
        for count, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True), 1):
            self.tokens.append(token)
            self.logprobs.append(logprob)
            self.versions.append(version)
            if token in self._vocabulary.eos_ids:
                self.ending = self.ended("stop", "eos")
            elif may_stop and (stop := self._stop_string([])):
                self.ending = self.ended("stop", stop)
            elif len(self.tokens) == self.max_new_tokens:
                limit = "max_response_tokens" if self.max_new_tokens == self.request.max_tokens else "max_model_len"
                self.ending = self.ended("length", limit)
            if self.ending:
                return count
        return len(tokens)

    def ended(self, finish_reason: FinishReason, stop_reason: str) -> Generation:
        return Generation(self.tokens.copy(), self.logprobs.copy(), self.versions.copy(), finish_reason, stop_reason)

    def _stop_string(self, new_tokens: list[int]) -> str | None:
        if not (stops := self.request.stop):
            return None
        reach = 1 + max(len(stop.encode()) for stop in stops)  # a token has a byte at least
        tail = self._vocabulary.decode(self.tokens[-reach:] + new_tokens)
        return min((stop for stop in stops if stop in tail), key=tail.find, default=None)
