"""Two sides on one GPU take turns at its memory: the engine sleeps while the trainer works.

A turn is a lock on a file in `run_dir`, which explorers share and the trainer has alone, and which ends with its
holder's process. The trainer asks for it by locking a second file.
"""

import asyncio
import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Protocol

import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.waiting import Wait

_TURN, _ASKING = ".turn.lock", ".asking.lock"


class Sleeper(Protocol):
    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


def are_taken(config: Config) -> bool:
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


class TrainerTurns:
    def __init__(self, config: Config) -> None:
        self._folder, self.are_taken = config.run_dir, are_taken(config)

    @contextmanager
    def take(self) -> Iterator[None]:
        """Blocks until every explorer has finished its tasks and put its engine to sleep, or has ended."""
        with ExitStack() as held:
            for name in (_ASKING, _TURN) if self.are_taken else ():
                wait = Wait()
                while not (lock := _lock(self._folder / name, fcntl.LOCK_EX)):
                    wait.sleep("the explorer to finish its tasks and give up the GPU")
                held.enter_context(lock)
            yield


class ExplorerTurns:
    def __init__(self, config: Config) -> None:
        self._folder = config.run_dir if are_taken(config) else None
        self._turn: IO[str] | None = None

    async def take(self) -> None:
        """Returns when the trainer has ended its step, or its process."""
        wait = Wait()
        while self._folder and not self._turn:
            self._turn = None if self._is_asked_for() else _lock(self._folder / _TURN, fcntl.LOCK_SH)
            await asyncio.sleep(0 if self._turn else wait.pause("the trainer to give up the GPU"))

    async def give_way(self, engine: Sleeper) -> bool:
        """Let the trainer have a turn if it asks, and say whether it did. The engine must be idle."""
        if not self._turn or not self._is_asked_for():
            return False
        await engine.sleep()
        self._turn.close()
        self._turn = None
        await self.take()
        await engine.wake()
        return True

    def _is_asked_for(self) -> bool:
        assert self._folder
        if lock := _lock(self._folder / _ASKING, fcntl.LOCK_SH):
            lock.close()
        return lock is None


def _lock(path: Path, kind: int) -> IO[str] | None:
    file = path.open("a+")
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
