"""Try a workflow or a reward again when it fails."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollbook.errors import ConfigError
from rollbook.explorer.engines.base import EngineLost

T = TypeVar("T")


class PermanentFailure(Exception):
    """The same call would fail in the same way, so its episode fails without another try."""


async def retried(attempt: Callable[[], Awaitable[T]], retries: int) -> T | Exception:
    """Return the result, or the last try's exception.

    A mistake in the config would fail every task, and a lost engine is no task's fault, so both are raised.
    """
    tries = 0
    while True:
        try:
            return await attempt()
        except (ConfigError, EngineLost):
            raise
        except Exception as error:
            if (tries := tries + 1) > retries or isinstance(error, PermanentFailure):
                return error
        await asyncio.sleep(0.05 * 2 ** min(tries, 8))
