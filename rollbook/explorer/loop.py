"""The explorer's loop: follow the trainer's weights, evaluate when due, and keep the buffer supplied."""

import asyncio
import logging

from rollbook.buffer.control import reserving, state
from rollbook.buffer.control.worker import Worker
from rollbook.config import Config
from rollbook.data.schedule import RunTasks
from rollbook.errors import RollbookError
from rollbook.explorer import engines, evaluation
from rollbook.explorer.producer import Producer
from rollbook.explorer.rollout import Rollouts
from rollbook.explorer.watching import watched
from rollbook.sync.publishing import Subscriber
from rollbook.sync.turns import ExplorerTurns

log = logging.getLogger(__name__)

_NEWS = (state.PUBLISHED, state.FINISHED, state.EVALUATED, state.HALTED)


async def explore(config: Config, worker: Worker, tasks: RunTasks, expect_trainer: bool) -> None:
    """Run until the trainer has finished and its last weights are evaluated. Cancel it to stop early."""
    outdated = worker.storage.write(reserving.begin, worker.plan, len(tasks.train))
    worker.doing = "loading the model"
    await (turns := ExplorerTurns(config)).take()
    async with engines.running(config) as engine, watched(engine, config):
        rollouts, subscriber = Rollouts(config, engine), Subscriber(config, worker)
        if tasks.eval and worker.storage.read(state.get, state.EVALUATED) is None:  # however far the trainer has got
            await evaluation.evaluate(config, worker, rollouts, tasks.eval, 0)
        with Producer(config, worker, rollouts, tasks.train) as producer:
            while True:
                news = await asyncio.to_thread(worker.storage.read, state.get_many, *_NEWS)
                published, finished, evaluated, halted = news
                if halted:
                    raise RollbookError(halted)
                if final := finished not in (None, outdated):
                    producer.cancel()
                if not producer.running and await turns.give_way(engine):
                    continue
                if not await subscriber.follow(published, engine):
                    continue
                if tasks.eval and config.evaluation.is_due(engine.version, evaluated, final):
                    await evaluation.evaluate(config, worker, rollouts, tasks.eval, engine.version)
                if final:
                    return
                if await producer.refill(engine.version) and not expect_trainer:
                    log.info("every task is stored, and no trainer is running")
                    return
                await producer.pause()
