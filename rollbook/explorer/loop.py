"""The explorer's loop: follow the trainer's weights, evaluate when due, and keep the buffer supplied."""

import asyncio
import logging
from collections.abc import Awaitable

from rollbook import engines
from rollbook.config import Config
from rollbook.coordinator import doorbell, rollout_scheduler, run_state
from rollbook.coordinator.engine_metrics import Reporter
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import RunDatasets
from rollbook.engines.base import Engine
from rollbook.errors import RollbookError
from rollbook.experience import Task
from rollbook.explorer import evaluation
from rollbook.explorer.rollout import Rollout, RolloutRunner
from rollbook.explorer.rollout_manager import RolloutManager
from rollbook.explorer.watchdog import watchdog
from rollbook.sync.colocation import ExplorerGpuLock
from rollbook.sync.subscriber import Subscriber

log = logging.getLogger(__name__)

_NEWS = (run_state.PUBLISHED, run_state.FINISHED, run_state.EVALUATED, run_state.HALTED, run_state.PLAN)


async def explore(config: Config, worker: Worker, tasks: RunDatasets, expect_trainer: bool) -> None:
    """Run until the trainer has finished and its last weights are evaluated. Cancel it to stop early."""
    outdated = worker.storage.write(rollout_scheduler.start_exploring, worker.plan, len(tasks.train))
    worker.doing = "loading the model"
    await (turns := ExplorerGpuLock(config)).take()
    async with engines.open_engine(config) as engine, watchdog(engine, config):
        rollouts, subscriber = _RolloutsInTurn(config, engine, turns), Subscriber(config, worker)
        reporter = Reporter(worker, engine.take_metrics)

        async def evaluate(version: int) -> None:
            await turns.take()
            async with reporter.leaving_out():
                await evaluation.evaluate(config, worker, rollouts, tasks.eval, version)

        if (
            tasks.eval and worker.storage.read(run_state.get, run_state.EVALUATED) is None
        ):  # however far the trainer has got
            await evaluate(0)
        with RolloutManager(config, worker, rollouts, tasks.train) as producer:
            while True:
                news = await asyncio.to_thread(worker.storage.read, run_state.get_many, *_NEWS)
                published, finished, evaluated, halted, plan = news
                stored = [task.done() for task in producer.running.values()]
                if plan and any(stored):
                    await reporter.report(now=all(stored))
                    doorbell.ring([plan["trainer"]])
                if halted:
                    raise RollbookError(halted)
                if final := finished not in (None, outdated):
                    producer.cancel()
                if all(stored) and turns.is_asked_for():
                    await turns.give_up(engine)
                if subscriber.is_behind(published):
                    await turns.take()
                    if not await subscriber.follow(published, engine):
                        await subscriber.pause()
                        continue
                if tasks.eval and config.evaluation.is_due(engine.version, evaluated, final):
                    await evaluate(engine.version)
                if final:
                    return
                if await producer.refill(engine.version) and not expect_trainer:
                    log.info("every task is stored, and no trainer is running")
                    return
                if not producer.running:
                    await reporter.report(now=True)
                    await turns.give_up(engine)
                await subscriber.doorbell.interrupt(producer.pause())


class _RolloutsInTurn(RolloutRunner):
    """A rollout first takes the explorer's turn at the GPU, so the engine wakes only when there is work for it."""

    def __init__(self, config: Config, engine: Engine, turns: ExplorerGpuLock) -> None:
        super().__init__(config, engine)
        self._turns = turns

    def start(self, task: Task, group_id: str, size: int, evaluating: bool = False) -> Awaitable[Rollout]:
        return self._in_turn(super().start(task, group_id, size, evaluating))

    async def _in_turn(self, rollout: Awaitable[Rollout]) -> Rollout:
        await self._turns.take()
        return await rollout
