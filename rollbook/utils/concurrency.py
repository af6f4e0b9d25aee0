"""Try a workflow or a reward again when it fails.

Call users' code, sync or async, so that it can neither stall the explorer's event loop nor run for ever.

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
from typing import Any, Self, TypeVar

from rollbook.errors import ConfigError, EngineLost

_starting = threading.Lock()  # so that two threads do not each start a shared loop


class SerialExecutor:
    """One thread, with an event loop, for the calls on one object. They run one at a time, and hold up nothing else."""

    def __init__(self, shared_loop: bool = False) -> None:
        """With `shared_loop`, async calls run on the loop that all users' code shares."""
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._runner = None if shared_loop else asyncio.Runner(loop_factory=_new_loop)
        self._turn = asyncio.Lock()

    def __enter__(self) -> Self:
        _start(self._work)
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)

    async def call(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
        """Its time starts when the call before it has ended. One that times out before it starts is never made."""

        def job() -> Any:
            result = function(*arguments)
            return (
                self._runner.run(with_timeout(timeout, result))
                if self._runner and inspect.isawaitable(result)
                else result
            )

        async with self._turn:
            return await with_timeout(timeout, _await_result(asyncio.wrap_future(_submit(job, self._jobs.put))))

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
        if self._runner:
            self._runner.close()


async def call_user_code(function: Callable[..., Any], *arguments: Any, timeout: float | None) -> Any:
    """The function's result. Raises TimeoutError after `timeout` seconds; a stuck thread is then left behind.

    A sync function runs in a thread. Async ones all run on one loop beside the explorer's, so they can share clients.
    """
    if inspect.iscoroutinefunction(function):
        return await with_timeout(timeout, on_shared_loop(function(*arguments)))
    return await with_timeout(timeout, _await_result(in_thread(functools.partial(function, *arguments))))


async def _await_result(calling: Awaitable[Any]) -> Any:
    result = await calling
    return await on_shared_loop(result) if inspect.isawaitable(result) else result


async def with_timeout(timeout: float | None, awaitable: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            return await _wrap_exit_errors(awaitable)
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"no result after {timeout:g} s") from error
        raise


def in_thread(function: Callable[[], Any]) -> Awaitable[Any]:
    return asyncio.wrap_future(_submit(function, _start))


def _submit(function: Callable[[], Any], start: Callable[[Callable[[], None]], None]) -> Future[Any]:
    future: Future[Any] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function())
        except StopIteration as error:  # a future cannot carry it
            future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    start(run)
    return future


def on_shared_loop(awaitable: Awaitable[Any]) -> Awaitable[Any]:
    with _starting:
        loop = _shared_loop(os.getpid())
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_wrap_exit_errors(awaitable), loop))


async def on_own_loop(awaitable: Awaitable[Any]) -> Any:
    """Await it in a thread with a loop of its own, where a blocking call holds up nothing else."""
    loop = _new_loop()
    task = loop.create_task(_wrap_exit_errors(awaitable))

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


async def _wrap_exit_errors(awaitable: Awaitable[Any]) -> Any:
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
    """One for each process id, because a fork does not inherit the thread that runs its parent's."""
    loop = _new_loop()
    _start(loop.run_forever)
    return loop


class _Unpooled(ThreadPoolExecutor):
    """For users' own `asyncio.to_thread` calls."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        return _submit(functools.partial(function, *arguments, **options), _start)


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Unpooled())
    return loop


def _start(job: Callable[[], None]) -> None:
    threading.Thread(target=job, daemon=True).start()


T = TypeVar("T")


class PermanentFailure(Exception):
    """The same call would fail in the same way, so its episode fails without another try."""


async def with_retries(attempt: Callable[[], Awaitable[T]], retries: int) -> T | Exception:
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
