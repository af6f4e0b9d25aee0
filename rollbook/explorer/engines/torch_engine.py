"""Continuous batching over a transformers model: requests join and leave between any two tokens."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from rollbook.experience import FinishReason
from rollbook.explorer.chat import Chat
from rollbook.explorer.engines import Generation, Request
from rollbook.explorer.engines.decoders import Cursor, TreeDecoder, plain_logits
from rollbook.policy.distribution import Sampling, sample
from rollbook.policy.language import LanguagePolicy
from rollbook.sync.weights import Weights


class _Job:
    def __init__(self, request: Request, policy: LanguagePolicy) -> None:
        self.request, self.prompt_length = request, len(request.tokens)
        self.room = min(request.max_tokens, policy.max_model_len - self.prompt_length)
        places = policy.places(tokens := np.array(request.tokens), request.inputs)
        self.cursor = Cursor((policy.keys(tokens, places) if policy.shares_prefixes else tokens).tolist(), places)
        self.prompt_hash = hash(tuple(self.cursor.tokens))
        self.sampling = Sampling(request.temperature, request.top_p, request.top_k)
        self.rng = np.random.default_rng(request.seed)
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.done: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()

    def finish(self, finish_reason: FinishReason, stop_reason: str) -> None:
        tokens = self.cursor.tokens[self.prompt_length :]
        self.done.set_result(Generation(tokens, self.logprobs, self.versions, finish_reason, stop_reason))


class TorchEngine:
    """Scheduling runs on the event loop, and the model on one thread beside it."""

    session = Chat

    def __init__(self, policy: LanguagePolicy, max_batch: int = 128, cache_tokens: int = 32_768) -> None:
        self.vocabulary, self.max_model_len, self.version = policy.vocabulary, policy.max_model_len, 0
        self._policy, self._max_batch, self._cache_tokens = policy, max_batch, cache_tokens
        policy.only_sample()
        self._decoder = TreeDecoder(policy, cache_tokens)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._jobs: dict[Request, _Job] = {}
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._driver: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Generation:
        if not 0 < len(request.tokens) < self.max_model_len or request.max_tokens < 1:
            raise ValueError(f"a prompt of {len(request.tokens)} tokens cannot be answered in {self.max_model_len}")
        if not 0 <= min(request.tokens) <= max(request.tokens) < self._policy.size:
            raise ValueError("the prompt holds a token id that the model does not have")
        job = self._jobs[request] = _Job(request, self._policy)
        self._waiting.append(job)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await job.done
        finally:
            del self._jobs[request]

    def abort(self, request: Request) -> None:
        if (job := self._jobs.get(request)) and not job.done.done():
            job.finish("abort", "abort")

    async def load(self, weights: Weights) -> None:
        await asyncio.wrap_future(self._thread.submit(self._load, weights))

    async def _drive(self) -> None:
        while batch := self._schedule():
            try:
                version, drawn = await asyncio.wrap_future(self._thread.submit(self._step, batch))
            except Exception as error:
                for job in batch:
                    if not job.done.done():
                        job.done.set_exception(error)
                continue
            for job, (token, logprob) in zip(batch, drawn, strict=True):
                if not job.done.done():
                    self._advance(job, token, logprob, version)

    def _schedule(self) -> list[_Job]:
        """Retire what has finished, and admit what the batch and the cache have room for."""
        running = [job for job in self._running if not job.done.done()]
        while self._waiting and len(running) < self._max_batch:
            if self._waiting[0].done.done():
                self._waiting.popleft()
            elif not running or _most_slots([*running, self._waiting[0]]) <= self._cache_tokens:
                running.append(self._waiting.popleft())
            else:
                break
        self._running = running
        return running

    def _advance(self, job: _Job, token: int, logprob: float, version: int) -> None:
        job.cursor.tokens.append(token)
        job.logprobs.append(logprob)
        job.versions.append(version)
        if token in self.vocabulary.eos_ids:
            job.finish("stop", "eos")
        elif stop := self._stop_string(job):
            job.finish("stop", stop)
        elif len(job.logprobs) == job.room:
            job.finish("length", "max_response_tokens" if job.room == job.request.max_tokens else "max_model_len")

    def _stop_string(self, job: _Job) -> str | None:
        if not job.request.stop:
            return None
        reach = min(len(job.logprobs), 1 + max(len(stop.encode()) for stop in job.request.stop))  # a token has a byte
        tail = self.vocabulary.decode(job.cursor.tokens[-reach:])
        return min((stop for stop in job.request.stop if stop in tail), key=tail.find, default=None)

    @torch.inference_mode()
    def _step(self, batch: list[_Job]) -> tuple[int, list[tuple[int, float]]]:
        cursors = [job.cursor for job in batch]
        if self._policy.shares_prefixes:
            try:
                logits, rows = self._decoder.step(cursors)
            except Exception:
                self._decoder.clear()  # it holds slots that were never filled
                raise
        else:
            logits, rows = torch.stack([plain_logits(self._policy, each) for each in cursors]), list(range(len(batch)))
        return self.version, sample(logits, rows, [job.sampling for job in batch], [job.rng for job in batch])

    def _load(self, weights: Weights) -> None:
        weights.copy_to(self._policy.module)
        self.version = weights.version
        self._decoder.clear()
        for job in self._running:
            job.cursor.forget()


def _most_slots(jobs: list[_Job]) -> int:
    """The most that these jobs can need of the cache. A group's members share their prompt."""
    return sum(job.room for job in jobs) + sum({job.prompt_hash: job.prompt_length for job in jobs}.values())
