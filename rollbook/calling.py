"""Call users' code, sync or async, so that it can neither stall the explorer's event loop nor run for ever.

Threads here are daemons, and none comes from a pool: stuck calls would use a pool up and block the process's exit.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Lane:
    """One thread for the calls on one object, which may then hold things that belong to a thread."""

    def __enter__(self) -> Self:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        _start(self._work)
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)

    def start(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()


async def call(function: Callable[..., Any], *arguments: Any, timeout: float | None, lane: Lane | None = None) -> Any:
    """The function's result. Raises TimeoutError after `timeout` seconds; a stuck thread is then left behind.

    A sync function runs in a thread. Async ones all run on one loop beside the explorer's, so they can share clients.
    """

    async def run() -> Any:
        if inspect.iscoroutinefunction(function):
            return await on_shared_loop(function(*arguments))
        result = await in_thread(functools.partial(function, *arguments), lane)
        return await on_shared_loop(result) if inspect.isawaitable(result) else result

    return await within(timeout, run())


async def within(timeout: float | None, awaitable: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            return await _tamed(awaitable)
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"no result after {timeout:g} s") from error
        raise


def in_thread(function: Callable[[], Any], lane: Lane | None = None) -> Awaitable[Any]:
    return asyncio.wrap_future(_submit(function, lane))


def _submit(function: Callable[[], Any], lane: Lane | None = None) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # a future cannot carry it
            future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    (lane.start if lane else _start)(run)
    return future


def on_shared_loop(awaitable: Awaitable[Any]) -> Awaitable[Any]:
    with _starting:
        loop = _shared_loop(os.getpid())
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_tamed(awaitable), loop))


async def on_own_loop(awaitable: Awaitable[Any]) -> Any:
    """Await it in a thread with a loop of its own, where a blocking call holds up nothing else."""
    loop = _new_loop()
    task = loop.create_task(_tamed(awaitable))

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))
        if not task.cancelled():
            task.exception()  # after a time-out nobody else looks, and asyncio would complain

    try:
        await in_thread(run)
    except asyncio.CancelledError:
        with contextlib.suppress(RuntimeError):  # it has just ended
            loop.call_soon_threadsafe(task.cancel)
        raise
    return task.result()


async def _tamed(awaitable: Awaitable[Any]) -> Any:
    """Make ordinary failures of the two exceptions that would end more than this call."""
    try:
        return await awaitable
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("something that it awaited was cancelled") from error


@functools.cache
def _shared_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = _new_loop()
    _start(loop.run_forever)
    return loop


class _Unpooled(ThreadPoolExecutor):
    """For users' own `asyncio.to_thread` calls."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        return _submit(functools.partial(function, *arguments, **options))


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Unpooled())
    return loop


def _start(job: Callable[[], None]) -> None:
    threading.Thread(target=job, daemon=True).start()


_starting = threading.Lock()
