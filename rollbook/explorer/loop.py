"""The explorer's loop: follow the trainer's weights, evaluate when due, and keep the buffer supplied."""

import asyncio
import faulthandler
import logging
import resource
import sys
import time

from rollbook import plugins
from rollbook.buffer.control import reserving, state
from rollbook.buffer.control.worker import Worker
from rollbook.config import Config
from rollbook.data.schedule import RunTasks
from rollbook.errors import RollbookError
from rollbook.explorer import evaluation
from rollbook.explorer.producer import Producer
from rollbook.explorer.rollout import Rollouts
from rollbook.sync.checkpoint import Subscriber
from rollbook.waiting import Wait

log = logging.getLogger(__name__)

RECHECK = 0.25  # seconds between looks for room that another process has freed


async def explore(config: Config, worker: Worker, tasks: RunTasks, expect_trainer: bool) -> None:
    """Run until the trainer has finished and its last weights are evaluated. Cancel it to stop early."""
    outdated = worker.storage.write(reserving.begin, worker.plan, len(tasks.train))
    _allow_open_files(4 * config.explorer.concurrency + 1024)  # an episode's own event loop takes three
    worker.doing = "loading the model"
    engine = plugins.build("engine", config.explorer.engine).start(config)
    rollouts = Rollouts(config, engine)
    producer, subscriber = Producer(config, worker, rollouts, tasks.train), Subscriber(config, worker)
    watchdog = asyncio.create_task(_watch(config.explorer.timeout + 30))
    wait, seen, recheck = Wait(), None, 0.0
    try:
        while True:
            keys = (state.PUBLISHED, state.FINISHED, state.EVALUATED, state.HALTED)
            published, finished, evaluated, halted = await asyncio.to_thread(worker.storage.read, state.get_many, *keys)
            if halted:
                raise RollbookError(halted)
            if final := finished not in (None, outdated):
                producer.cancel()
            if not await subscriber.follow(published, engine):
                await asyncio.sleep(wait.pause(lambda: f"whole weights; {worker.report_on('trainer')}"))
                continue
            if tasks.eval and config.evaluation.is_due(engine.version, evaluated, final):
                await evaluation.evaluate(config, worker, rollouts, tasks.eval, engine.version)
            if final:
                return
            if producer.collect() or seen != (engine.version, producer.free_slots):
                wait, recheck = Wait(), 0.0
            if time.monotonic() >= recheck:
                if await producer.refill(engine.version) and not expect_trainer:
                    log.info("every task is stored, and no trainer is running")
                    return
                seen, recheck = (engine.version, producer.free_slots), time.monotonic() + RECHECK
            worker.doing = f"running {len(producer.running)} task(s)" if producer.running else "waiting for room"
            await producer.pause(wait)
    finally:
        producer.cancel()
        watchdog.cancel()


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, count), hard), hard))


async def _watch(limit: float) -> None:
    """Code that holds the interpreter's lock escapes all time-outs. The process then shows where it is, and ends."""
    try:
        while True:
            faulthandler.dump_traceback_later(limit, exit=True, file=sys.__stderr__ or 2)
            await asyncio.sleep(1)
    finally:
        faulthandler.cancel_dump_traceback_later()
