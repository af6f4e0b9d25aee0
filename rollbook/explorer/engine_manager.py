"""Look after the explorer's engine: its share of the GPU, its weights, its metrics, and whether it is alive."""

import asyncio
import faulthandler
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

from rollbook import engines
from rollbook.config import Config
from rollbook.coordinator import doorbell
from rollbook.coordinator.engine_metrics import Reporter
from rollbook.coordinator.workers import Worker
from rollbook.engines.base import Engine
from rollbook.explorer.turns import Kind, Turns
from rollbook.sync.colocation import ExplorerGpuLock
from rollbook.sync.publisher import Announcement
from rollbook.sync.subscriber import RETRY_AFTER, Subscriber
from rollbook.sync.weights import WeightsRef


class EngineManager:
    """Coordinates an engine with the trainer. The GPU lock has no effect unless the two are colocated."""

    def __init__(self, config: Config, worker: Worker, engine: Engine, gpu_lock: ExplorerGpuLock) -> None:
        self.engine = engine
        self._gpu_lock = gpu_lock
        self._subscriber = Subscriber(config, worker)
        self._reporter = Reporter(worker, engine.take_metrics)
        self.turns = Turns()
        self.turns.versions["training"] = engine.version
        self.turns.close("evaluation")
        self._switching = asyncio.Lock()
        self._published: Announcement | None = None

    @property
    def version(self) -> int:
        """The version that training episodes sample from. During an evaluation, the engine may hold another."""
        return self.turns.versions["training"]

    async def wake(self) -> None:
        """Wait until a colocated trainer has released the GPU, and wake the engine."""
        await self._gpu_lock.take()

    async def release_gpu(self) -> None:
        """Report the idle engine's metrics, and release the GPU to a colocated trainer."""
        await self._reporter.report(now=True)
        await self._gpu_lock.give_up(self.engine)

    async def yield_gpu_if_requested(self) -> None:
        if self._gpu_lock.is_requested():
            await self._gpu_lock.give_up(self.engine)

    async def notify_trainer(self, trainer_id: str, is_idle: bool) -> None:
        """Tell the trainer that new groups are stored. The engine's metrics go first, so that its step logs them."""
        await self._reporter.report(now=is_idle)
        doorbell.ring([trainer_id])

    async def sync_weights(self, published: Announcement | None) -> bool:
        """Load the published weights if they are new. If that fails, wait until a retry is due and return False."""
        self._published = published
        if not self._subscriber.is_behind(published):
            return True
        async with self._switching:
            if await self._switch_to_training():
                return True
        await self._subscriber.pause()
        return False

    async def take_turns_during(
        self, evaluate: Callable[[], Coroutine[object, object, None]], version: int, saved: Callable[[], WeightsRef]
    ) -> None:
        """Run an evaluation of `version`, and load its `saved` weights or the newest whenever calls wait for them."""
        async with self._switching:
            self.turns.versions["evaluation"] = version
            self._admit_evaluation_if_loaded()
        evaluating = asyncio.create_task(evaluate())
        waiting = asyncio.create_task(self.turns.next_waiting())
        try:
            while True:
                await asyncio.wait([evaluating, waiting], return_when=asyncio.FIRST_COMPLETED)
                if evaluating.done():
                    return evaluating.result()
                await self._give_turn(waiting.result(), saved)
                waiting = asyncio.create_task(self.turns.next_waiting())
        finally:
            evaluating.cancel()
            waiting.cancel()
            self.turns.close("evaluation")
            del self.turns.versions["evaluation"]
            if "training" not in self.turns.admitted:
                self._subscriber.invalidate()

    async def wait_unless_new_weights(self, waiting: Coroutine[object, object, None]) -> None:
        """Await `waiting`, but return early if the trainer publishes weights."""
        await self._subscriber.doorbell.interrupt(waiting)

    @asynccontextmanager
    async def evaluating(self) -> AsyncIterator[None]:
        """Wake the engine, and keep what it generates in the block out of the training step's metrics."""
        await self.wake()
        async with self._reporter.leaving_out():
            yield

    async def _give_turn(self, kind: Kind, saved: Callable[[], WeightsRef]) -> None:
        async def load_saved() -> bool:
            await self.engine.load(saved())
            return True

        async with self._switching:
            if kind in self.turns.admitted:  # A weight sync has just admitted it.
                return
            if kind == "evaluation":
                await self.turns.switch("evaluation", load_saved)
                return
            self._subscriber.invalidate()
            if await self._switch_to_training():
                return
        await asyncio.sleep(RETRY_AFTER)

    async def _switch_to_training(self) -> bool:
        async def load_newest() -> bool:
            if is_loaded := await self._subscriber.sync_weights(self._published, self.engine):
                self.turns.versions["training"] = self.engine.version
            return is_loaded

        if not self._subscriber.is_behind(self._published):  # Another task has loaded them while this one waited.
            return True
        await self.wake()
        if is_loaded := await self.turns.switch("training", load_newest):
            self._admit_evaluation_if_loaded()
        return is_loaded

    def _admit_evaluation_if_loaded(self) -> None:
        if "training" in self.turns.admitted and self.turns.versions.get("evaluation") == self.version:
            self.turns.admit("evaluation")


@asynccontextmanager
async def manage_engine(config: Config, worker: Worker) -> AsyncIterator[EngineManager]:
    """Start the configured engine as soon as the GPU is free, and run the block under the watchdog."""
    worker.status = "loading the model"
    gpu_lock = ExplorerGpuLock(config)
    await gpu_lock.take()
    async with engines.open_engine(config) as engine, watchdog(engine, config):
        yield EngineManager(config, worker, engine, gpu_lock)


@asynccontextmanager
async def watchdog(engine: Engine, config: Config) -> AsyncIterator[None]:
    """Raise EngineLost from the block when the engine dies, so that the launcher can restart the explorer."""
    try:
        async with asyncio.TaskGroup() as task_group:
            engine_watcher = task_group.create_task(engine.watch())
            gil_watcher = task_group.create_task(_exit_if_gil_is_held(config.explorer.timeout + 30))
            yield
            engine_watcher.cancel()
            gil_watcher.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


async def _exit_if_gil_is_held(seconds: float) -> None:
    """Print all stacks and exit if the event loop stalls for `seconds`. Code that holds the GIL escapes timeouts."""
    try:
        while True:
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
            await asyncio.sleep(1)
    finally:
        faulthandler.cancel_dump_traceback_later()
