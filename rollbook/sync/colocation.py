"""Colocation: the trainer and the explorers alternate on one GPU, and the engines sleep while the trainer works.

The right to use the GPU is a lock on a file in `run_dir`. Explorers hold it in shared mode and the trainer exclusively,
and it is released if its holder dies. The trainer asks the explorers for it by locking a second file.
"""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import IO, Protocol

import torch

from rollbook import plugins
from rollbook.config import Config
from rollbook.utils import file_locks
from rollbook.utils.polling import Poller

VLLM_SHARE = 0.5  # By default, vLLM takes this fraction of a GPU that it shares with the trainer.
_GPU_LOCK = ".turn.lock"
_REQUEST_LOCK = ".asking.lock"
_POLL_SPEEDUP = 5  # Locks are polled this much more often than the buffer, since a try takes only microseconds.


class SleepingEngine(Protocol):
    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


def is_colocated(config: Config) -> bool:
    """Return whether the trainer and the engine alternate. By default, they do in lockstep on a shared GPU."""
    if config.purpose != "rollouts":
        return False
    if config.sync.take_turns is not None:
        return config.sync.take_turns
    return (config.sync.lockstep or config.serve.enabled) and share_a_gpu(config)


def share_a_gpu(config: Config) -> bool:
    """Return whether the config puts the explorer on a trainer's GPU. A vLLM server is assumed to have its own."""
    launcher = config.launcher
    devices = config.explorer.device, config.trainer.device
    _, engine_options = plugins.split("engine", config.explorer.engine)
    if "cpu" in devices or launcher.explorer.gpus >= 1 or engine_options.get("url"):
        return False
    if launcher.trainer.gpus >= 1 or (launcher.name == "ray" and not launcher.trainer.gpus):
        return False
    explorer_gpu, rank0_gpu = (int(device.partition(":")[2] or 0) for device in devices)
    overlaps = explorer_gpu < rank0_gpu + launcher.ranks and rank0_gpu < explorer_gpu + config.explorer.engine_gpus()
    return overlaps and torch.cuda.device_count() > 0


def default_vllm_share(config: Config) -> float | None:
    """Return the fraction of a shared GPU's memory that one vLLM engine may take, or None if it shares no GPU."""
    launcher = config.launcher
    if 0 < launcher.explorer.gpus < 1:
        return 0.9 * launcher.explorer.gpus
    engines = 1 if launcher.explorer.gpus else launcher.explorers
    if share_a_gpu(config) or is_colocated(config):
        return VLLM_SHARE / engines
    return 0.9 / engines if engines > 1 else None


def vllm_share_beside_trainer(config: Config) -> float:
    """Return the fraction of the trainer's GPU that the explorers' vLLM engines take together while they are awake."""
    name, options = plugins.split("engine", config.explorer.engine)
    if name != "vllm" or config.purpose != "rollouts" or not share_a_gpu(config):
        return 0.0
    share = options.get("gpu_memory_utilization") or default_vllm_share(config)
    assert share
    return float(share) * config.launcher.explorers


def changing_gpu_memory(config: Config) -> AbstractContextManager[object]:
    """Wait until no other worker on this machine is taking or freeing GPU memory, and keep them from it for a block.

    A starting vLLM engine sizes its cache by how much the whole GPU's free memory falls during a trial run. It
    would count another process's allocations as its own, and it fails if another process frees memory.
    """
    name, options = plugins.split("engine", config.explorer.engine)
    launcher = config.launcher
    has_neighbors = share_a_gpu(config) or (launcher.explorers > 1 and launcher.explorer.gpus < 1)
    if name != "vllm" or options.get("url") or not has_neighbors:
        return nullcontext()
    return file_locks.lock(config.run_dir / f".gpu-memory-{socket.gethostname()}.lock")


class TrainerGpuLock:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._folder = config.run_dir
        self.is_colocated = is_colocated(config)

    @contextmanager
    def take(self) -> Iterator[None]:
        """Hold the GPU for the block. First wait until every explorer has put its engine to sleep, or has ended."""
        with ExitStack() as held:
            for name in (_REQUEST_LOCK, _GPU_LOCK) if self.is_colocated else ():
                poller = Poller()
                while not (lock := file_locks.try_lock(self._folder / name, file_locks.EXCLUSIVE)):
                    time.sleep(
                        poller.next_delay("the explorer to finish its tasks and give up the GPU") / _POLL_SPEEDUP
                    )
                held.enter_context(lock)
            if not self.is_colocated and share_a_gpu(self._config):
                held.enter_context(changing_gpu_memory(self._config))
            yield


class ExplorerGpuLock:
    """An explorer takes this lock when it has work for its engine, and gives it up as soon as it has none."""

    def __init__(self, config: Config) -> None:
        self._folder = config.run_dir if is_colocated(config) else None
        self._gpu_lock: IO[str] | None = None
        self._sleeping: SleepingEngine | None = None
        self._mutex = asyncio.Lock()

    async def take(self) -> None:
        """Wait until the trainer has finished its step or has ended, and then wake the engine."""
        async with self._mutex:
            poller = Poller()
            while self._folder and not self._gpu_lock:
                if not self.is_requested():
                    self._gpu_lock = file_locks.try_lock(self._folder / _GPU_LOCK, file_locks.SHARED)
                if not self._gpu_lock:
                    await asyncio.sleep(poller.next_delay("the trainer to give up the GPU") / _POLL_SPEEDUP)
            if self._sleeping:
                await self._sleeping.wake()
                self._sleeping = None

    async def give_up(self, engine: SleepingEngine) -> None:
        """Put an idle engine to sleep until the next `take`, and release the GPU."""
        async with self._mutex:
            if self._gpu_lock:
                await engine.sleep()
                self._gpu_lock.close()
                self._gpu_lock = None
                self._sleeping = engine

    def is_requested(self) -> bool:
        """Return whether the trainer is waiting for the GPU or is using it."""
        return bool(self._folder and file_locks.is_held_exclusively(self._folder / _REQUEST_LOCK))
