"""Generate with vLLM. It only supplies token ids and logprobs, and this module decides finish reasons and versions.

A weight sync stops the running requests, and resubmits each with its tokens so far. So the version that sampled each
token is known for certain, and no cache outlives the weights that filled it.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from rollbook import media
from rollbook.config import Config
from rollbook.engines.base import Generation, LanguageEngine, Request, SequenceState
from rollbook.errors import ConfigError, EngineLost
from rollbook.policy.pretrained import load_text_config, load_tokenizer
from rollbook.policy.state_dict import WeightLoadError
from rollbook.sync import colocation
from rollbook.sync.file_transport import WeightFiles
from rollbook.sync.weights import WeightsRef
from rollbook.utils.concurrency import in_thread, with_timeout

log = logging.getLogger(__name__)

MAX_TRIES = 3  # When vLLM fails one request this often, the explorer exits so that it can be restarted.
HEALTH_CHECK_SECONDS = 2.0
TIMEOUT_SECONDS = 600.0  # vLLM counts as dead if no request gets a token, or a call hangs, for this long.
# For a Mistral model, vLLM would otherwise read the files in Mistral's own format, which the trainer does not use.
HF_FORMAT_ARGUMENTS = ("tokenizer_mode", "config_format", "load_format")
_NON_FINITE_LOGPROB = -9999.0  # A server reports this in place of a logprob of NaN or minus infinity.
_ARCHITECTURE_KEYS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")

T = TypeVar("T")
Outcomes = list[dict[str, Any]]  # each vLLM worker's error in its last weight transfer call, or an empty dict


class RequestRejected(ValueError):
    """vLLM has rejected a request's images, for example as too many. This is the only vLLM error that a caller sees.

    A prompt's tokens are validated before they are sent, so rejecting a request without images is vLLM's own fault.
    """


def raise_worker_error(outcomes: Outcomes) -> None:
    """Raise the first error that one of vLLM's workers has reported, if there is any."""
    for outcome in filter(None, outcomes):
        if outcome["kind"] == "damaged":
            raise WeightLoadError(outcome["failure"])
        if outcome["kind"] == "unsuited":
            raise ConfigError(f"vLLM cannot serve this run: {outcome['failure']}.")
        raise EngineLost(f"vLLM failed while loading new weights: {outcome['failure']}.")


@dataclass(frozen=True)
class StreamChunk:
    tokens: Sequence[int]
    logprobs: Sequence[float]
    prompt: Sequence[int] | None  # The prompt as vLLM ran it. Only a stream's first chunk is sure to have it.


class Backend(Protocol):
    """The calls to vLLM, which runs either inside the explorer or as a server. Any of them may raise EngineLost."""

    async def open(self, init_info: dict[str, Any]) -> None: ...

    def stream(
        self, tokens: list[int], images: list[np.ndarray], sampling: dict[str, Any]
    ) -> AsyncGenerator[StreamChunk, None]:
        """Yield a request's tokens as they are sampled, or raise RequestRejected. Closing the stream aborts it."""

    async def update(self, weights: dict[str, Any]) -> Outcomes:
        """Pause generation, clear every cache, have vLLM's workers load the weights, and resume."""

    async def call_workers(self, method: str) -> list[Any]:
        """Call a method of `into_vllm.Extension` in each of vLLM's workers, and return the results."""

    async def check(self) -> None:
        """Raise EngineLost if vLLM has died, or if another client may have replaced its weights since `open`."""

    async def sleep(self, level: int) -> None:
        """Free the GPU's memory. Level 1 moves the weights to the host, and level 2 discards them."""

    async def wake(self) -> None: ...

    async def close(self) -> None: ...


class VllmEngine(LanguageEngine):
    def __init__(self, config: Config, make_backends: Callable[[int], Sequence[Backend]]) -> None:
        """`make_backends` is called with `max_model_len`, which is known only once the model's config has been read."""
        self.tokenizer, self.max_model_len = load_tokenizer(config.model)
        self._lora = config.model.lora
        self._text_config = load_text_config(config.model)
        self._backends = make_backends(self.max_model_len)
        self._serving = asyncio.Event()
        self._lost: asyncio.Future[EngineLost] = asyncio.get_running_loop().create_future()
        self._streams: set[asyncio.Task[None]] = set()
        self._last_token_time = time.monotonic()
        self._colocated = colocation.is_colocated(config)
        self._every_step_publishes = config.sync.lockstep and config.sync.interval == 1
        self._weights, self._weight_files = WeightsRef(0), WeightFiles(config.run_dir)
        self._weights_are_discarded = False
        self._loading = asyncio.Lock()
        self._seeds_requests = True
        self._aborted: dict[Request, asyncio.Future[None]] = {}
        self._metrics = {"seconds": 0.0, "tokens": 0.0}
        self._counted_until = time.monotonic()

    async def open(self) -> None:
        init_info = {
            "architecture": {key: getattr(self._text_config, key, None) for key in _ARCHITECTURE_KEYS},
            "max_model_len": self.max_model_len,
            "lora_scale": self._lora.alpha / self._lora.rank if self._lora else 0.0,
            "colocated": self._colocated,
        }
        await _all(backend.open(init_info | {"seed": secrets.randbits(63)}) for backend in self._backends)
        answers = await _all(backend.call_workers("rollbook_seeds_are_cheap") for backend in self._backends)
        self._seeds_requests = all(map(all, answers))
        self._last_token_time = time.monotonic()
        self._serving.set()

    async def generate(self, request: Request) -> Generation:
        check_temperature(request.temperature)
        response = SequenceState(request, self, self._text_config.vocab_size)
        aborted = self._aborted[request] = asyncio.get_running_loop().create_future()
        generating = asyncio.create_task(self._generate(response))
        try:
            await asyncio.wait([generating, aborted], return_when=asyncio.FIRST_COMPLETED)
            return generating.result() if generating.done() else response.to_generation("abort", "abort")
        finally:
            generating.cancel()
            del self._aborted[request]

    def abort(self, request: Request) -> None:
        if (aborted := self._aborted.get(request)) and not aborted.done():
            aborted.set_result(None)

    async def load(self, weights: WeightsRef) -> None:
        """Load new weights. A transfer that fails midway leaves mixed versions, so requests wait for the next one."""
        async with self._loading:
            await self._load(weights)

    async def _load(self, weights: WeightsRef) -> None:
        was_serving = self._serving.is_set()
        self._serving.clear()
        for stream in self._streams:
            stream.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)
        await self._check()
        self._weights_are_discarded = False  # If this load fails, requests must wait for the trainer's next weights.
        reference = asdict(weights) | {"servers": len(self._backends)}  # It may hold a key, so it is never logged.
        updates = (backend.update(reference) for backend in self._backends)
        outcomes = list(itertools.chain(*await self._control("loading new weights", updates)))
        if was_serving and all(outcome.get("intact") for outcome in outcomes):
            self._serving.set()
        raise_worker_error(outcomes)
        self._weights, self.version = weights, weights.version
        self._serving.set()

    async def watch(self) -> None:
        while not self._lost.done():
            await self._check()
            if not self._streams:
                self._last_token_time = time.monotonic()
            elif time.monotonic() - self._last_token_time > TIMEOUT_SECONDS:
                raise EngineLost(f"vLLM has sent no token for {TIMEOUT_SECONDS:.0f} s.")
            await asyncio.wait([self._lost], timeout=HEALTH_CHECK_SECONDS)
        raise self._lost.result()

    async def sleep(self) -> None:
        """Discard the weights if the trainer is about to replace them, and they can be read again if it does not."""
        async with self._loading:  # The weights may still be loading for a request that has since been cancelled.
            is_on_disk = not (self._weights.address or self._weights.shared_in)
            discards = self._every_step_publishes and is_on_disk
            if discards and self._serving.is_set():
                self._weights_are_discarded = True
                self._serving.clear()
            await self._control("going to sleep", (backend.sleep(2 if discards else 1) for backend in self._backends))

    async def wake(self) -> None:
        await self._control("waking up", (backend.wake() for backend in self._backends))

    async def close(self) -> None:
        await _all(backend.close() for backend in self._backends)

    def take_metrics(self) -> dict[str, float]:
        """Return `seconds` and `tokens`. Preemptions and memory use are known only inside vLLM's own processes."""
        self._count_busy_time()
        metrics, self._metrics = self._metrics, dict.fromkeys(self._metrics, 0.0)
        return metrics

    def _count_busy_time(self) -> None:
        """Count the time since the last call if a request was running. Call this before every change to `_streams`."""
        now = time.monotonic()
        if self._streams:
            self._metrics["seconds"] += now - self._counted_until
        self._counted_until = now

    async def _control(self, activity: str, calls: Iterable[Awaitable[T]]) -> list[T]:
        """Await a control call to each backend, and turn a failure or a timeout into EngineLost."""
        try:
            return await with_timeout(TIMEOUT_SECONDS, _all(calls))
        except Exception as error:
            await self._check()
            raise EngineLost(f"vLLM failed while {activity}: {error}") from error

    async def _check(self) -> None:
        await _all(backend.check() for backend in self._backends)

    def _backend_for(self, request: Request) -> Backend:
        """Keep an episode on one server, which has its earlier turns in the prefix cache."""
        return self._backends[request.episode % len(self._backends)]

    async def _restore_discarded_weights(self) -> None:
        """Read the same weights again, because the engine has been woken and given no new ones."""
        async with self._loading:
            if self._weights_are_discarded:
                try:
                    with self._weight_files.reading(self.version):
                        await self._load(self._weights)
                except (WeightLoadError, EngineLost) as error:
                    self._report_lost(EngineLost(f"vLLM could not read version {self.version} again: {error}"))

    def _report_lost(self, error: EngineLost) -> None:
        """Make `watch` raise the error. Requests stay pending, so that no episode is blamed for it."""
        self._serving.clear()
        if not self._lost.done():
            self._lost.set_result(error)

    async def _generate(self, response: SequenceState) -> Generation:
        """Submit the request, and resubmit it after each weight sync or failure, until its response ends."""
        request = response.request
        images = media.from_inputs(request.inputs)
        prompt = (
            await in_thread(lambda: self._collapse_images(request.tokens, images)) if images else list(request.tokens)
        )
        failures = 0
        while True:
            stream = await self._run_stream(response, prompt, [image.pixels for image in images])
            failure = None if stream.cancelled() else stream.exception()
            try:
                if not stream.cancelled():
                    await self._backend_for(request).check()  # Another client's weights may have sampled these.
                if response.result:
                    return response.result
                if isinstance(failure, RequestRejected | ConfigError | EngineLost):
                    raise failure
                if not stream.cancelled():  # A weight sync cancels streams, which is not a failure.
                    failures += 1
                    await _back_off(failure, failures)
            except EngineLost as error:
                self._report_lost(error)

    async def _run_stream(
        self, response: SequenceState, prompt: list[int], images: list[np.ndarray]
    ) -> asyncio.Task[None]:
        """Submit the request once vLLM is serving. Return the stream's task after it has ended or been cancelled."""

        def unregister(stream: asyncio.Task[None]) -> None:
            self._count_busy_time()
            self._streams.discard(stream)

        if self._weights_are_discarded:
            await asyncio.shield(self._restore_discarded_weights())  # One request's end must not interrupt it.
        while self._lost.done() or not self._serving.is_set():
            self._serving.clear()
            await self._serving.wait()
        self._count_busy_time()
        stream = asyncio.create_task(self._stream(response, prompt, images))
        self._streams.add(stream)
        stream.add_done_callback(unregister)
        try:
            await asyncio.wait([stream])
        finally:
            stream.cancel()
        return stream

    async def _stream(self, response: SequenceState, prompt: list[int], images: list[np.ndarray]) -> None:
        request, version = response.request, self.version
        sampled = response.tokens.copy()
        backend = self._backend_for(request)
        async with aclosing(backend.stream(prompt + sampled, images, self._sampling_params(response))) as chunks:
            async for chunk in chunks:
                self._last_token_time = time.monotonic()
                if images and chunk.prompt and list(chunk.prompt) != [*request.tokens, *sampled]:
                    raise ConfigError(
                        "vLLM's tokens for an image differ from the trainer's. Pass model.policy.processor to the "
                        "server as --mm-processor-kwargs, or use the torch engine."
                    )
                for token, logprob in zip(chunk.tokens, chunk.logprobs, strict=True):
                    if not logprob > _NON_FINITE_LOGPROB:
                        raise FloatingPointError("its logits are not finite")
                    self._metrics["tokens"] += 1
                    response.extend([token], [logprob if request.temperature else 0.0], version)
                    if response.result:
                        return

    def _sampling_params(self, response: SequenceState) -> dict[str, Any]:
        request, processor = response.request, self.tokenizer.processor
        return {
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "seed": (request.seed + len(response.tokens)) % 2**63 if self._seeds_requests else None,
            "max_tokens": response.max_new_tokens - len(response.tokens),
            "logprobs": 0,  # This asks for the logprob of the sampled token alone.
            "detokenize": False,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.tokenizer.eos_ids),
            "logit_bias": dict.fromkeys(processor.placeholders, -100.0) if processor else None,
        }

    def _collapse_images(self, tokens: Sequence[int], images: list[media.MediaItem]) -> list[int]:
        """Replace each image's tokens with its marker, because vLLM expands the markers itself."""
        if not (processor := self.tokenizer.processor):
            raise ValueError("this model takes text only")
        if any(image.kind == "video" for image in images):
            raise ConfigError("Rollbook does not support video with vLLM. Set explorer.engine to torch.")
        prompt, marker = list(tokens), self.tokenizer.encode(processor.markers["image"])
        for position, image in reversed(processor.locate(np.array(tokens), images)):
            start = position - processor.span(image).start
            prompt[start : start + len(processor.token_ids(image))] = marker
        return prompt


def check_temperature(temperature: float | None) -> None:
    """vLLM would raise a lower temperature in silence, and the trainer would then score another distribution."""
    if temperature and not 0.01 <= temperature <= 2:
        raise ValueError("With vLLM, the temperature must be 0, or between 0.01 and 2.")


async def _all(calls: Iterable[Awaitable[T]]) -> list[T]:
    return await asyncio.gather(*calls)


async def _back_off(failure: BaseException | None, failures: int) -> None:
    """Wait before resubmitting a request that vLLM has failed or dropped. Raise EngineLost after `MAX_TRIES`."""
    cause = f"{type(failure).__name__}: {failure}" if failure else "it aborted the request"
    if failures >= MAX_TRIES:
        raise EngineLost(f"vLLM has failed one request {failures} times; its own log may say more. {cause}")
    log.debug("vLLM failed a request, which will be resubmitted: %s", cause)
    await asyncio.sleep(0.1 * 4**failures)
