"""The explorer's loop: follow the trainer's weights, evaluate when due, and keep the buffer supplied."""

import asyncio
import logging
from collections.abc import Awaitable

from rollbook.buffer.control import reserving, state
from rollbook.buffer.control.worker import Worker
from rollbook.config import Config
from rollbook.data.schedule import RunTasks
from rollbook.errors import RollbookError
from rollbook.explorer import engines, evaluation
from rollbook.explorer.engines.base import Engine
from rollbook.explorer.producer import Producer
from rollbook.explorer.rollout import Rollout, Rollouts
from rollbook.explorer.watching import watched
from rollbook.sync import doorbell
from rollbook.sync.engine_metrics import Reporter
from rollbook.sync.subscriber import Subscriber
from rollbook.sync.turns import ExplorerTurns
from rollbook.task import Task

log = logging.getLogger(__name__)

_NEWS = (state.PUBLISHED, state.FINISHED, state.EVALUATED, state.HALTED, state.PLAN)


async def explore(config: Config, worker: Worker, tasks: RunTasks, expect_trainer: bool) -> None:
    """Run until the trainer has finished and its last weights are evaluated. Cancel it to stop early."""
    outdated = worker.storage.write(reserving.begin, worker.plan, len(tasks.train))
    worker.doing = "loading the model"
    await (turns := ExplorerTurns(config)).take()
    async with engines.running(config) as engine, watched(engine, config):
        rollouts, subscriber = _RolloutsInTurn(config, engine, turns), Subscriber(config, worker)
        reporter = Reporter(worker, engine.take_metrics)

        async def evaluate(version: int) -> None:
            await turns.take()
            async with reporter.leaving_out():
                await evaluation.evaluate(config, worker, rollouts, tasks.eval, version)

        if tasks.eval and worker.storage.read(state.get, state.EVALUATED) is None:  # however far the trainer has got
            await evaluate(0)
        with Producer(config, worker, rollouts, tasks.train) as producer:
            while True:
                news = await asyncio.to_thread(worker.storage.read, state.get_many, *_NEWS)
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


class _RolloutsInTurn(Rollouts):
    """A rollout first takes the explorer's turn at the GPU, so the engine wakes only when there is work for it."""

    def __init__(self, config: Config, engine: Engine, turns: ExplorerTurns) -> None:
        super().__init__(config, engine)
        self._turns = turns

    def start(self, task: Task, group_id: str, size: int, evaluating: bool = False) -> Awaitable[Rollout]:
        return self._in_turn(super().start(task, group_id, size, evaluating))

    async def _in_turn(self, rollout: Awaitable[Rollout]) -> Rollout:
        await self._turns.take()
        return await rollout
