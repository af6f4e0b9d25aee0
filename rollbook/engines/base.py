"""The interface between the explorer and an engine, and the rules for ending a response that all engines share."""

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
    seed: int  # the seed of this request's sampling noise
    episode: int = 0  # The requests of one episode share this number, so that an engine can keep them on one server.
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Sequence[str] = ()
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # the prompt's images and videos, as arrays


@dataclass(frozen=True)
class Generation:
    tokens: list[int]  # the sampled tokens, including the EOS token or the stop string
    logprobs: list[float]
    versions: list[int]  # the version of the weights that sampled each token
    finish_reason: FinishReason
    stop_reason: str


class Engine(ABC):
    version = 0  # the version of the weights that are loaded

    @abstractmethod
    async def load(self, weights: "WeightsRef") -> None:
        """Switch to new weights and clear every cache. Running requests continue under the new weights."""

    async def open(self) -> None: ...  # noqa: B027

    async def close(self) -> None: ...  # noqa: B027

    async def sleep(self) -> None:  # noqa: B027
        """Free GPU memory for the trainer. The caller has no request running, and sends none until `wake`."""

    async def wake(self) -> None: ...  # noqa: B027

    async def watch(self) -> None:
        """Wait until the engine dies, then raise EngineLost. Its requests stay pending instead of failing."""
        await asyncio.Event().wait()

    def take_metrics(self) -> dict[str, float]:
        """Return those of `seconds`, `tokens`, `preemptions` and `peak_memory_bytes` known since the last call."""
        return {}


class LanguageEngine(Engine):
    tokenizer: "ChatTokenizer"
    max_model_len: int

    @abstractmethod
    async def generate(self, request: Request) -> Generation:
        """Sample a response. Concurrent calls are batched. The prompt must be shorter than `max_model_len`."""

    @abstractmethod
    def abort(self, request: Request) -> None:
        """Make a running `generate` return its tokens so far, with the finish reason `abort`."""


class ModelLimits(Protocol):
    """What `SequenceState` reads from an engine or a policy."""

    tokenizer: "ChatTokenizer"
    max_model_len: int


class SequenceState:
    """A response while it is being sampled. It decides when and why the response ends, so that all engines agree."""

    def __init__(self, request: Request, model: ModelLimits, vocab_size: int) -> None:
        if not 0 < len(request.tokens) < model.max_model_len or request.max_tokens < 1:
            raise ValueError(
                f"a prompt of {len(request.tokens)} tokens cannot be answered in a context of {model.max_model_len}"
            )
        if min(request.tokens) < 0:
            raise ValueError("the prompt has a negative token id, which is outside the model's vocabulary")
        if (token := max(request.tokens)) >= vocab_size:
            raise ValueError(
                f"the prompt has the token {model.tokenizer.decode([token])!r} (id {token}), which is outside the "
                f"model's vocabulary of {vocab_size} embeddings"
            )
        self.request = request
        self._tokenizer = model.tokenizer
        self.max_new_tokens = min(request.max_tokens, model.max_model_len - len(request.tokens))
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.result: Generation | None = None  # It is set when the response ends.

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> int:
        """Append tokens until the response ends, and return how many were appended."""
        # Detokenizing is slow, so each token is checked for a stop string only if the new tokens together contain one.
        may_stop = len(tokens) == 1 or self._stop_string(tokens) is not None
        for count, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True), 1):
            self.tokens.append(token)
            self.logprobs.append(logprob)
            self.versions.append(version)
            if token in self._tokenizer.eos_ids:
                self.result = self.to_generation("stop", "eos")
            elif may_stop and (stop := self._stop_string([])):
                self.result = self.to_generation("stop", stop)
            elif len(self.tokens) == self.max_new_tokens:
                limit = "max_response_tokens" if self.max_new_tokens == self.request.max_tokens else "max_model_len"
                self.result = self.to_generation("length", limit)
            if self.result:
                return count
        return len(tokens)

    def to_generation(self, finish_reason: FinishReason, stop_reason: str) -> Generation:
        return Generation(self.tokens.copy(), self.logprobs.copy(), self.versions.copy(), finish_reason, stop_reason)

    def _stop_string(self, new_tokens: list[int]) -> str | None:
        """Return the first stop string in the text of the response's last tokens followed by `new_tokens`."""
        if not (stops := self.request.stop):
            return None
        window = 1 + max(len(stop.encode()) for stop in stops)  # Each token is at least one byte long.
        tail = self._tokenizer.decode(self.tokens[-window:] + new_tokens)
        return min((stop for stop in stops if stop in tail), key=tail.find, default=None)
