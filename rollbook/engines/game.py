"""Batches the decisions of concurrent games: all that wait when the loop next comes round go in one forward pass."""

import asyncio
import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from rollbook.engines.base import Engine
from rollbook.policy.game import GamePolicy
from rollbook.policy.state_dict import copy_into
from rollbook.sync.weights import WeightsRef
from rollbook.utils.concurrency import in_thread


class _Question(NamedTuple):
    observation: np.ndarray
    legal: np.ndarray
    noise: float
    answer: "asyncio.Future[tuple[int, float, int]]"


class GameEngine(Engine):
    """The network is small, so it runs on the event loop: a thread's hand-over would cost more than the pass."""

    def __init__(self, policy: GamePolicy) -> None:
        # Games keep the interpreter busy, and the thread that stores groups needs its lock back after every row.
        sys.setswitchinterval(1e-4)
        self._policy = policy
        self._waiting: defaultdict[tuple[float, object, object], list[_Question]] = defaultdict(list)

    def decide(
        self, observation: np.ndarray, legal: np.ndarray, noise: float, temperature: float
    ) -> "asyncio.Future[tuple[int, float, int]]":
        """The action, its logprob and the version that chose it. `noise` is uniform in [0, 1)."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_all)
        question = _Question(observation, legal, noise, loop.create_future())
        self._waiting[temperature, observation.shape, legal.shape].append(question)
        return question.answer

    async def load(self, weights: WeightsRef) -> None:
        copy_into(self._policy.module, await in_thread(lambda: dict(weights.read())))
        self.version = weights.version

    def _answer_all(self) -> None:
        waiting, self._waiting = self._waiting, defaultdict(list)
        for (temperature, _, _), questions in waiting.items():
            questions = [each for each in questions if not each.answer.done()]  # a time-out cancels one
            try:
                if questions:
                    self._answer(questions, temperature)
            except Exception as error:
                for question in questions:
                    question.answer.set_exception(error)

    @torch.inference_mode()
    def _answer(self, questions: list[_Question], temperature: float) -> None:
        observations, legal, noise, answers = zip(*questions, strict=True)
        allowed = np.array(legal)
        logprobs = self._policy.distribution(np.array(observations), allowed, temperature).cpu().numpy()
        if not np.isfinite(logprobs).all():
            raise FloatingPointError("the network's output is not finite")
        cumulative = (np.exp(logprobs, dtype=np.float64) * allowed).cumsum(axis=1)
        actions = (cumulative > np.array(noise)[:, None] * cumulative[:, -1:]).argmax(axis=1)
        columns = (actions, logprobs[np.arange(len(actions)), actions], cumulative[:, -1])
        for answer, action, logprob, mass in zip(answers, *(column.tolist() for column in columns), strict=True):
            if mass:
                answer.set_result((action, logprob, self.version))
            else:
                answer.set_exception(ValueError("no action is legal"))
