"""Call users' code, sync or async, so that it can neither stall the event loop nor run for ever."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


async def call(function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
    """The function's result. Raises TimeoutError after `timeout` seconds; a stuck thread is then left behind."""
    try:
        async with asyncio.timeout(timeout) as limit:
            if inspect.iscoroutinefunction(function):
                return await function(*arguments)
            result = await asyncio.wrap_future(_in_thread(function, arguments))
            return await result if inspect.isawaitable(result) else result
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"no result after {timeout:g} s") from error
        raise
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error


def _in_thread(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Future[Any]:
    """A daemon thread of its own: in a pool, stuck calls would use up the threads and block the process's exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except StopIteration as error:  # a future cannot carry it
            future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
