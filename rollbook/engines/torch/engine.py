"""Continuous batching over a transformers model: requests join and leave between any two batches.

The scheduler runs on the event loop, and the model on one thread beside it.
"""

import asyncio
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import torch

from rollbook.engines.base import Generation, LanguageEngine, Request, SequenceState
from rollbook.engines.torch.runner import ModelRunner
from rollbook.engines.torch.scheduler import Limits, Scheduler, Sizing
from rollbook.engines.torch.sequence import Burst, Sequence, TreePass
from rollbook.errors import EngineLost
from rollbook.policy import devices, parity
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.sampling import SamplingParams
from rollbook.policy.state_dict import WeightLoadError
from rollbook.sync.weights import WeightsRef
from rollbook.utils.concurrency import in_thread

log = logging.getLogger(__name__)

T = TypeVar("T")


class TorchEngine(LanguageEngine):
    def __init__(
        self,
        policy: LanguagePolicy,
        sizing: Sizing = Sizing(),  # noqa: B008
        samplings: Collection[SamplingParams] = (SamplingParams(),),
        use_bursts: bool | None = None,
    ) -> None:
        """CUDA graphs are built ahead for each of `samplings`. `use_bursts` defaults to true on a GPU."""
        self.tokenizer, self.max_model_len = policy.tokenizer, policy.max_model_len
        self._policy, self._sizing, self._device = policy, sizing, policy.module.device
        self._thread = ThreadPoolExecutor(1, "engine")
        self._lock = asyncio.Lock()  # It is held during a batch, a weight sync, `sleep` and `wake`.
        self._pending: dict[Request, tuple[Sequence, asyncio.Future[Generation]]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._failure: Future[None] = Future()
        self._metrics: Counter[str] = Counter()
        policy.prepare_for_inference()
        self._max_batch = sizing.limits(policy).max_batch
        if policy.shares_prefixes and (self._device.type == "cuda" if use_bursts is None else use_bursts):
            self._thread.submit(self._start_with_bursts, samplings).result()
        else:
            self._runner, self._scheduler = ModelRunner(policy), self._new_scheduler()

    async def generate(self, request: Request) -> Generation:
        sequence = Sequence(SequenceState(request, self, self._policy.vocab_size), self._policy)
        result: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()
        self._pending[request] = sequence, result
        self._scheduler.waiting.append(sequence)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await result
        finally:
            self.abort(request)  # This does nothing unless the caller was cancelled.
            del self._pending[request]

    def abort(self, request: Request) -> None:
        if request in self._pending:
            sequence, _ = self._pending[request]
            sequence.response.result = sequence.response.result or sequence.response.to_generation("abort", "abort")
            self._resolve_if_finished(sequence)

    async def load(self, weights: WeightsRef) -> None:
        copy_into = await in_thread(lambda: weights.fetch(self._device))
        async with self._lock:
            try:
                await self._on_thread(functools.partial(copy_into, self._policy.module))
            except WeightLoadError:
                raise
            except Exception as error:  # The model may now hold a mix of two versions.
                self._fail(error)
                raise
            self.version = weights.version
            self._scheduler.reset()

    async def sleep(self) -> None:
        """Free the KV cache and all activations. The weights and the CUDA graphs stay."""
        async with self._lock:
            self._scheduler.reset()
            await self._on_thread(self._runner.free)

    async def wake(self) -> None:
        async with self._lock:
            self._resize(self._current_limits())

    async def watch(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._failure))

    def take_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {**self._metrics, "preemptions": self._scheduler.preemptions}
        self._metrics, self._scheduler.preemptions = Counter(), 0
        if self._device.type == "cuda":
            metrics["peak_memory_bytes"] = devices.take_peak_bytes(self._device)
        return metrics

    async def _drive(self) -> None:
        """Run batches until no request is left. An error here is the engine's own, so no request is failed for it."""
        try:
            while await self._step():
                pass
        except Exception as error:
            self._fail(error)

    async def _step(self) -> bool:
        async with self._lock:
            started = time.monotonic()
            if self._failure.done() or not (batch := self._scheduler.schedule()):
                return False
            try:
                samples = await self._on_thread(functools.partial(self._runner.run, batch))
            except RuntimeError as error:
                if not (devices.is_out_of_memory(error) and self._shrink(batch)):
                    raise
                return True
            tokens = self._scheduler.commit(batch, samples, self.version)
            for sequence in batch.sequences:
                self._resolve_if_finished(sequence)
            self._metrics.update({"tokens": tokens, "seconds": time.monotonic() - started})
            return True

    def _resolve_if_finished(self, sequence: Sequence) -> None:
        if (generation := sequence.response.result) and (pending := self._pending.get(sequence.response.request)):
            waiting_sequence, result = pending
            if waiting_sequence is sequence and not result.done():
                result.set_result(generation)

    def _shrink(self, batch: TreePass | Burst) -> bool:
        """Preempt everything and lower the limits. Return False if they cannot go lower."""
        if (limits := self._scheduler.smaller_limits(batch)) is None:
            return False
        log.warning(
            "The engine ran out of memory. It carries on with at most %d sequences and %d cached tokens.",
            limits.max_batch,
            limits.cache_tokens,
        )
        self._scheduler.preemptions += len(self._scheduler.running)
        self._resize(limits)
        return True

    def _new_scheduler(self, burst_steps: int = 0) -> Scheduler:
        return Scheduler(self._current_limits(), burst_steps, keeps_states=self._policy.has_tree_recurrence)

    def _current_limits(self) -> Limits:
        """Size the cache by the memory that is free now. Keep the batch size that the CUDA graphs were built for."""
        return replace(self._sizing.limits(self._policy), max_batch=self._max_batch)

    def _resize(self, limits: Limits) -> None:
        self._scheduler.reset(limits)
        self._runner.free()
        self._runner.pool.limit(limits.cache_tokens)

    def _fail(self, error: Exception) -> None:
        if not self._failure.done():
            lost = EngineLost(f"The torch engine failed: {parity.summarize_error(error)}")
            lost.__cause__ = error
            self._failure.set_exception(lost)

    def _start_with_bursts(self, samplings: Collection[SamplingParams]) -> None:
        from rollbook.engines.torch import bursts, startup  # The compiler is slow to import.

        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Triton and CUDA graphs use the thread's current device.
        decoder = startup.choose_burst_decoder(self._policy, self._max_batch, samplings)
        torch.cuda.empty_cache()
        self._runner = ModelRunner(self._policy, decoder)
        self._scheduler = self._new_scheduler(bursts.STEPS if decoder else 0)

    async def _on_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(function))
