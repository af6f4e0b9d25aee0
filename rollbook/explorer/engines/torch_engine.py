"""Continuous batching over a transformers model: requests join and leave between any two tokens."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from rollbook.calling import in_thread
from rollbook.explorer.chat import Chat
from rollbook.explorer.engines.base import Generation, LanguageEngine, Reply, Request
from rollbook.explorer.engines.decoders import Cursor, TreeDecoder, plain_logits
from rollbook.policy.distribution import Sampling, sample
from rollbook.policy.language import LanguagePolicy
from rollbook.sync.tensors import Tensors, copy_into
from rollbook.sync.weights import CPU, Weights


class _Job:
    def __init__(self, reply: Reply, policy: LanguagePolicy) -> None:
        self.reply, request = reply, reply.request
        places = policy.places(tokens := np.array(request.tokens), request.inputs)
        self.cursor = Cursor((policy.keys(tokens, places) if policy.shares_prefixes else tokens).tolist(), places)
        self.prompt_hash = hash(tuple(self.cursor.tokens))
        self.sampling = Sampling(request.temperature, request.top_p, request.top_k)
        self.rng = np.random.default_rng(request.seed)
        self.done: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()

    def advance(self, token: int, logprob: float, version: int) -> None:
        self.cursor.tokens.append(token)
        self.reply.add(token, logprob, version)
        if self.reply.ending:
            self.done.set_result(self.reply.ending)


class TorchEngine(LanguageEngine):
    """Scheduling runs on the event loop, and the model on one thread beside it."""

    session = Chat

    def __init__(self, policy: LanguagePolicy, max_batch: int = 128, cache_tokens: int = 32_768) -> None:
        self.vocabulary, self.max_model_len, self._device = (
            policy.vocabulary,
            policy.max_model_len,
            policy.module.device,
        )
        self._policy, self._max_batch, self._cache_tokens = policy, max_batch, cache_tokens
        policy.only_sample()
        self._decoder = TreeDecoder(policy, cache_tokens)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._jobs: dict[Request, _Job] = {}
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._driver: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Generation:
        job = self._jobs[request] = _Job(Reply(request, self, self._policy.size), self._policy)
        self._waiting.append(job)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await job.done
        finally:
            del self._jobs[request]

    def abort(self, request: Request) -> None:
        if (job := self._jobs.get(request)) and not job.done.done():
            job.done.set_result(job.reply.ended("abort", "abort"))

    async def load(self, weights: Weights) -> None:
        tensors = await in_thread(lambda: dict(weights.read(self._device)))  # all of them, before any is used
        await asyncio.wrap_future(self._thread.submit(self._load, tensors, weights.version))

    async def sleep(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._move, CPU))

    async def wake(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._move, self._device))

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
                    job.advance(token, logprob, version)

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

    def _move(self, device: torch.device) -> None:
        self._decoder.clear()
        self._policy.module.to(device)
        torch.cuda.empty_cache()

    def _load(self, tensors: Tensors, version: int) -> None:
        copy_into(self._policy.module, tensors)
        self.version = version
        self._decoder.clear()
        for job in self._running:
            job.cursor.forget()


def _most_slots(jobs: list[_Job]) -> int:
    """The most that these jobs can need of the cache. A group's members share their prompt."""
    prompts = {job.prompt_hash: len(job.reply.request.tokens) for job in jobs}
    return sum(job.reply.room for job in jobs) + sum(prompts.values())
