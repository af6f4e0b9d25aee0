"""vLLM as an engine. It is asked for token ids and logprobs alone; endings and versions are decided here.

A sync stops the running requests, and sends each again with what it has sampled so far. So a token's version is known
for certain, and no cache outlives its weights.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np

from rollbook import media
from rollbook.config import Config
from rollbook.engines.base import Generation, LanguageEngine, Request, SequenceState
from rollbook.errors import ConfigError, EngineLost
from rollbook.policy.pretrained import load_text_config, load_tokenizer
from rollbook.policy.state_dict import WeightLoadError
from rollbook.sync import colocation
from rollbook.sync.weights import WeightsRef
from rollbook.utils.concurrency import in_thread, with_timeout

log = logging.getLogger(__name__)

MAX_TRIES = 3  # of one request that vLLM fails, before the explorer ends so that it is started again
CHECK_EVERY = 2.0  # seconds
SILENCE = 600.0  # seconds without a token for any request, or for any other call, after which vLLM counts as dead
_NOT_FINITE = -9999.0  # what a server reports in place of a logprob of NaN or minus infinity
_ARCHITECTURE = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")

Outcomes = list[dict[str, Any]]  # of each worker's last call of the transfer backend


class RequestRejected(ValueError):
    """vLLM refuses a request's images, as when there are too many. No other error of vLLM's reaches a workflow.

    A prompt's tokens have been checked by then, so the refusal of a request without images is vLLM's own fault.
    """


def raise_failure(outcomes: Outcomes) -> None:
    for outcome in filter(None, outcomes):
        if outcome["kind"] == "damaged":
            raise WeightLoadError(outcome["failure"])
        if outcome["kind"] == "unsuited":
            raise ConfigError(f"vLLM cannot serve this run: {outcome['failure']}.")
        raise EngineLost(f"vLLM failed as it took new weights: {outcome['failure']}.")


@dataclass(frozen=True)
class StreamChunk:
    tokens: Sequence[int]
    logprobs: Sequence[float]
    prompt: Sequence[int] | None  # as vLLM ran it, in a stream's first piece at least


class Backend(Protocol):
    """vLLM's own calls, which are the same in a process and over HTTP. Any of them may raise EngineLost."""

    async def open(self, opening: dict[str, Any]) -> None: ...

    def stream(
        self, tokens: list[int], images: list[np.ndarray], sampling: dict[str, Any]
    ) -> AsyncGenerator[StreamChunk, None]:
        """Closing it aborts the request. It may raise RequestRejected."""

    async def update(self, weights: dict[str, Any]) -> Outcomes:
        """Pause, clear every cache, have the workers read the weights, and resume."""

    async def check(self) -> None:
        """Raises EngineLost unless vLLM is alive, and has had no weights but ours since `open`."""

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...

    async def close(self) -> None: ...


class VllmEngine(LanguageEngine):
    def __init__(self, config: Config, backend: Callable[[int], Backend]) -> None:
        """`backend` takes the context's length."""
        self.vocabulary, self.max_model_len = load_tokenizer(config.model)
        self._text_config, self._lora = load_text_config(config.model), config.model.lora
        self._backend = backend(self.max_model_len)
        self._serving, self._lost = asyncio.Event(), asyncio.get_running_loop().create_future()
        self._streams: set[asyncio.Task[None]] = set()
        self._heard, self._takes_turns = time.monotonic(), colocation.is_colocated(config)
        self._aborted: dict[Request, asyncio.Future[None]] = {}
        self._busy_seconds, self._busy_until, self._tokens = 0.0, time.monotonic(), 0

    async def open(self) -> None:
        opening = {
            "architecture": {key: getattr(self._text_config, key, None) for key in _ARCHITECTURE},
            "max_model_len": self.max_model_len,
            "lora_scale": self._lora.alpha / self._lora.rank if self._lora else 0.0,
            "takes_turns": self._takes_turns,
        }
        await self._backend.open(opening)
        self._heard = time.monotonic()
        self._serving.set()

    async def generate(self, request: Request) -> Generation:
        reply = SequenceState(request, self, self._text_config.vocab_size)
        aborted = self._aborted[request] = asyncio.get_running_loop().create_future()
        generating = asyncio.create_task(self._generate(reply))
        try:
            await asyncio.wait([generating, aborted], return_when=asyncio.FIRST_COMPLETED)
            return generating.result() if generating.done() else reply.ended("abort", "abort")
        finally:
            generating.cancel()
            del self._aborted[request]

    def abort(self, request: Request) -> None:
        if (aborted := self._aborted.get(request)) and not aborted.done():
            aborted.set_result(None)

    async def load(self, weights: WeightsRef) -> None:
        """A transfer that breaks off leaves a mix of versions, so requests then wait until a later one succeeds."""
        was_serving = self._serving.is_set()
        self._serving.clear()
        for stream in self._streams:
            stream.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)
        await self._backend.check()
        outcomes: Outcomes = await self._control("took new weights", self._backend.update(asdict(weights)))
        if was_serving and all(each.get("intact") for each in outcomes):
            self._serving.set()
        raise_failure(outcomes)
        self.version = weights.version
        self._serving.set()

    async def watch(self) -> None:
        while not self._lost.done():
            await self._backend.check()
            if not self._streams:
                self._heard = time.monotonic()
            elif time.monotonic() - self._heard > SILENCE:
                raise EngineLost(f"vLLM has sent no token for {SILENCE:.0f} s.")
            await asyncio.wait([self._lost], timeout=CHECK_EVERY)
        raise self._lost.result()

    async def sleep(self) -> None:
        await self._control("went to sleep", self._backend.sleep())

    async def wake(self) -> None:
        await self._control("woke", self._backend.wake())

    async def close(self) -> None:
        await self._backend.close()

    def take_metrics(self) -> dict[str, float]:
        """vLLM keeps its preemptions and its memory to its own processes."""
        self._count_busy_time()
        metrics = {"seconds": self._busy_seconds, "tokens": float(self._tokens)}
        self._busy_seconds, self._tokens = 0.0, 0
        return metrics

    def _count_busy_time(self) -> None:
        """Call it before `_streams` changes."""
        since, self._busy_until = self._busy_until, time.monotonic()
        self._busy_seconds += self._busy_until - since if self._streams else 0.0

    async def _control(self, doing: str, call: Awaitable[Any]) -> Any:
        try:
            return await with_timeout(SILENCE, call)
        except Exception as error:
            await self._backend.check()
            raise EngineLost(f"vLLM failed as it {doing}: {error}") from error

    async def _generate(self, reply: SequenceState) -> Generation:
        request = reply.request
        images = media.from_inputs(request.inputs)
        prompt = await in_thread(lambda: self._unexpanded(request.tokens, images)) if images else list(request.tokens)
        failures = 0
        while True:
            stream = await self._run_stream(reply, prompt, [each.pixels for each in images])
            failure = None if stream.cancelled() else stream.exception()
            try:
                if not stream.cancelled():
                    await self._backend.check()  # tokens from weights that are not ours must not pass
                if reply.ending:
                    return reply.ending
                if isinstance(failure, RequestRejected | ConfigError | EngineLost):
                    raise failure
                if not stream.cancelled():  # else a sync has stopped it, which is no failure
                    failures += 1
                    await _before_resending(failure, failures)
            except EngineLost as error:
                self._serving.clear()
                if not self._lost.done():
                    self._lost.set_result(error)

    async def _run_stream(
        self, reply: SequenceState, prompt: list[int], images: list[np.ndarray]
    ) -> asyncio.Task[None]:
        """Send the request when vLLM is serving, and return its task when that has ended or a sync has cancelled it."""

        def forget(stream: asyncio.Task[None]) -> None:
            self._count_busy_time()
            self._streams.discard(stream)

        while self._lost.done() or not self._serving.is_set():
            self._serving.clear()
            await self._serving.wait()
        self._count_busy_time()
        self._streams.add(stream := asyncio.create_task(self._stream(reply, prompt, images)))
        stream.add_done_callback(forget)
        try:
            await asyncio.wait([stream])
        finally:
            stream.cancel()
        return stream

    async def _stream(self, reply: SequenceState, prompt: list[int], images: list[np.ndarray]) -> None:
        request, version, sampled = reply.request, self.version, reply.tokens.copy()
        async with aclosing(self._backend.stream(prompt + sampled, images, self._sampling(reply))) as pieces:
            async for piece in pieces:
                self._heard = time.monotonic()
                if images and piece.prompt and list(piece.prompt) != [*request.tokens, *sampled]:
                    raise ConfigError(
                        "vLLM makes other tokens of an image than the trainer does. A server needs "
                        "model.policy.processor as its --mm-processor-kwargs; else use the torch engine."
                    )
                for token, logprob in zip(piece.tokens, piece.logprobs, strict=True):
                    if not logprob > _NOT_FINITE:
                        raise FloatingPointError("its logits are not finite")
                    self._tokens += 1
                    reply.add(token, logprob if request.temperature else 0.0, version)
                    if reply.ending:
                        return

    def _sampling(self, reply: SequenceState) -> dict[str, Any]:
        request, processor = reply.request, self.vocabulary.processor
        return {
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "seed": (request.seed + len(reply.tokens)) % 2**63,
            "max_tokens": reply.max_new_tokens - len(reply.tokens),
            "logprobs": 0,  # of the sampled token alone
            "detokenize": False,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.vocabulary.eos_ids),
            "logit_bias": dict.fromkeys(processor.placeholders, -100.0) if processor else None,
        }

    def _unexpanded(self, tokens: Sequence[int], images: list[media.MediaItem]) -> list[int]:
        """vLLM wants each image's marker, and writes the image's tokens itself."""
        if not (processor := self.vocabulary.processor):
            raise ValueError("this model takes text only")
        if any(each.kind == "video" for each in images):
            raise ConfigError("Rollbook sends no video to vLLM. Set explorer.engine to torch.")
        prompt, marker = list(tokens), self.vocabulary.encode(processor.markers["image"])
        for place, image in reversed(processor.locate(np.array(tokens), images)):
            start = place - processor.span(image).start
            prompt[start : start + len(processor.ids(image))] = marker
        return prompt


async def _before_resending(failure: BaseException | None, failures: int) -> None:
    """A request that vLLM has failed, or ended early, is sent again with what it has sampled so far."""
    cause = f"{type(failure).__name__}: {failure}" if failure else "it aborted the request"
    if failures >= MAX_TRIES:
        raise EngineLost(f"vLLM has failed one request {failures} times; its own log may say more. {cause}")
    log.debug("vLLM failed a request, which is sent again: %s", cause)
    await asyncio.sleep(0.1 * 4**failures)
