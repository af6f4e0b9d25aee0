"""End an explorer that can no longer work, so that it can be started again."""

import asyncio
import faulthandler
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollbook.config import Config
from rollbook.engines.base import Engine


@asynccontextmanager
async def watchdog(engine: Engine, config: Config) -> AsyncIterator[None]:
    """The block raises EngineLost when the engine dies, whatever it is waiting for."""
    try:
        async with asyncio.TaskGroup() as group:
            watchers = [group.create_task(each) for each in (engine.watch(), _watch_lock(config.explorer.timeout + 30))]
            yield
            for watcher in watchers:
                watcher.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


async def _watch_lock(limit: float) -> None:
    """Code that holds the interpreter's lock escapes all time-outs. The process then shows where it is, and ends."""
    try:
        while True:
            faulthandler.dump_traceback_later(limit, exit=True, file=sys.__stderr__ or 2)
            await asyncio.sleep(1)
    finally:
        faulthandler.cancel_dump_traceback_later()
