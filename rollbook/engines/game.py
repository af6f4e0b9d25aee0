"""The engine for game policies. It batches the decisions of concurrent games, once per iteration of the event loop."""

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

Decision = tuple[int, float, int]  # the action, its logprob, and the version of the weights that chose it


class _Request(NamedTuple):
    observation: np.ndarray
    legal: np.ndarray
    noise: float
    result: asyncio.Future[Decision]


class GameEngine(Engine):
    """Runs the network on the event loop. It is so small that switching threads would cost more than a forward pass."""

    def __init__(self, policy: GamePolicy) -> None:
        # Games keep the interpreter busy, and the thread that stores groups needs the GIL back after every row.
        sys.setswitchinterval(1e-4)
        self._policy = policy
        # Requests share a batch if they have the same temperature and array shapes.
        self._batches: defaultdict[tuple[float, object, object], list[_Request]] = defaultdict(list)

    def decide(
        self, observation: np.ndarray, legal: np.ndarray, noise: float, temperature: float
    ) -> asyncio.Future[Decision]:
        """Sample one of the actions that the mask `legal` allows, by inverse CDF. `noise` is uniform in [0, 1)."""
        loop = asyncio.get_running_loop()
        if not self._batches:
            loop.call_soon(self._run_batches)
        request = _Request(observation, legal, noise, loop.create_future())
        self._batches[temperature, observation.shape, legal.shape].append(request)
        return request.result

    async def load(self, weights: WeightsRef) -> None:
        copy_into(self._policy.module, await in_thread(lambda: dict(weights.read())))
        self.version = weights.version

    def _run_batches(self) -> None:
        batches, self._batches = self._batches, defaultdict(list)
        for (temperature, _, _), batch in batches.items():
            requests = [request for request in batch if not request.result.done()]  # A timeout cancels a request.
            try:
                if requests:
                    self._run_batch(requests, temperature)
            except Exception as error:
                for request in requests:
                    request.result.set_exception(error)

    @torch.inference_mode()
    def _run_batch(self, requests: list[_Request], temperature: float) -> None:
        observations, legal, noise, results = zip(*requests, strict=True)
        is_legal = np.array(legal)
        logprobs = self._policy.distribution(np.array(observations), is_legal, temperature).cpu().numpy()
        if not np.isfinite(logprobs).all():
            raise FloatingPointError("the network's output is not finite")
        cumulative = (np.exp(logprobs, dtype=np.float64) * is_legal).cumsum(axis=1)
        actions = (cumulative > np.array(noise)[:, None] * cumulative[:, -1:]).argmax(axis=1)
        action_logprobs = logprobs[np.arange(len(actions)), actions].tolist()
        legal_masses = cumulative[:, -1].tolist()
        for result, action, logprob, mass in zip(results, actions.tolist(), action_logprobs, legal_masses, strict=True):
            if mass:
                result.set_result((action, logprob, self.version))
            else:
                result.set_exception(ValueError("no action is legal"))
