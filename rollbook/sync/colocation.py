"""Two sides on one GPU take turns at its memory: the engine sleeps while the trainer works.

A turn is a lock on a file in `run_dir`, which explorers share and the trainer has alone, and which ends with its
holder's process. The trainer asks for it by locking a second file.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Protocol

import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.utils import file_locks
from rollbook.utils.polling import Poller

_TURN, _ASKING = ".turn.lock", ".asking.lock"
_POLL_FASTER = 5  # than for the buffer, since trying a lock costs microseconds


class Sleeper(Protocol):
    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


def is_colocated(config: Config) -> bool:
    if config.purpose != "rollouts" or config.sync.take_turns is not None:
        return config.purpose == "rollouts" and bool(config.sync.take_turns)
    return config.sync.lockstep and share_a_gpu(config)


def share_a_gpu(config: Config) -> bool:
    """As far as the config tells. A vLLM server is taken to have GPUs of its own."""
    launcher, names = config.launcher, (config.explorer.device, config.trainer.device)
    if "cpu" in names or launcher.explorer.gpus >= 1 or plugins.split("engine", config.explorer.engine)[1].get("url"):
        return False
    if launcher.name == "ray" and not 0 < launcher.trainer.gpus < 1:
        return False
    explorers, first_ranks = (int(name.partition(":")[2] or 0) for name in names)
    return first_ranks <= explorers < first_ranks + launcher.ranks and torch.cuda.device_count() > 0


class TrainerGpuLock:
    def __init__(self, config: Config) -> None:
        self._folder, self.are_taken = config.run_dir, is_colocated(config)

    @contextmanager
    def take(self) -> Iterator[None]:
        """Blocks until every explorer has finished its tasks and put its engine to sleep, or has ended."""
        with ExitStack() as held:
            for name in (_ASKING, _TURN) if self.are_taken else ():
                wait = Poller()
                while not (lock := file_locks.try_lock(self._folder / name, file_locks.EXCLUSIVE)):
                    time.sleep(wait.pause("the explorer to finish its tasks and give up the GPU") / _POLL_FASTER)
                held.enter_context(lock)
            yield


class ExplorerGpuLock:
    """An explorer takes a turn when it has work for its engine, and gives it up as soon as it has none."""

    def __init__(self, config: Config) -> None:
        self._folder = config.run_dir if is_colocated(config) else None
        self._turn: IO[str] | None = None
        self._sleeping: Sleeper | None = None
        self._changing = asyncio.Lock()

    async def take(self) -> None:
        """Returns with the engine awake, when the trainer has ended its step or its process."""
        async with self._changing:
            wait = Poller()
            while self._folder and not self._turn:
                self._turn = (
                    None if self.is_asked_for() else file_locks.try_lock(self._folder / _TURN, file_locks.SHARED)
                )
                if not self._turn:
                    await asyncio.sleep(wait.pause("the trainer to give up the GPU") / _POLL_FASTER)
            if self._sleeping:
                await self._sleeping.wake()
                self._sleeping = None

    async def give_up(self, engine: Sleeper) -> None:
        """The engine must be idle. It sleeps until the next `take`."""
        async with self._changing:
            if self._turn:
                await engine.sleep()
                self._turn.close()
                self._turn, self._sleeping = None, engine

    def is_asked_for(self) -> bool:
        return bool(self._folder and file_locks.is_held_exclusively(self._folder / _ASKING))
