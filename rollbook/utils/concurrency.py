"""Call user code, sync or async, with timeouts and retries, and so that it cannot stall the explorer's event loop.

Every thread here is a daemon, and none comes from a pool. A stuck call therefore neither uses up a pool nor keeps the
process from exiting, as it would with `asyncio.to_thread`.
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

T = TypeVar("T")
Job = Callable[[], None]

_shared_loop_lock = threading.Lock()


class PermanentFailure(Exception):
    """The same call would fail in the same way again, so its episode fails without a retry."""


async def with_retries(attempt: Callable[[], Awaitable[T]], retries: int) -> T | Exception:
    """Return the result of the first attempt that succeeds, or else the last attempt's exception.

    ConfigError and EngineLost are raised instead: the first would fail every task, and the second is no task's fault.
    """
    failures = 0
    while True:
        try:
            return await attempt()
        except (ConfigError, EngineLost):
            raise
        except Exception as error:
            failures += 1
            if failures > retries or isinstance(error, PermanentFailure):
                return error
        await asyncio.sleep(0.05 * 2 ** min(failures, 8))


async def with_timeout(timeout: float | None, awaitable: Awaitable[T]) -> T:
    """Return the result, or raise a TimeoutError that names the limit after `timeout` seconds."""
    try:
        async with asyncio.timeout(timeout) as limit:
            return await _wrap_exit_errors(awaitable)
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"no result after {timeout:g} s") from error
        raise


async def call_user_code(function: Callable[..., Any], *arguments: object, timeout: float | None) -> Any:
    """Return the function's result, or raise TimeoutError after `timeout` seconds and abandon its thread.

    A sync function runs in a new thread. Async functions all run on the shared loop, so that they can share clients.
    """
    if inspect.iscoroutinefunction(function):
        return await with_timeout(timeout, on_shared_loop(function(*arguments)))
    return await with_timeout(timeout, _await_result(in_thread(functools.partial(function, *arguments))))


class SerialExecutor:
    """Runs the calls on one object, such as an environment, one at a time in a thread of their own.

    Async calls run on that thread's event loop, or with `shared_loop` on the loop that all user code shares.
    """

    def __init__(self, shared_loop: bool = False) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._runner = None if shared_loop else asyncio.Runner(loop_factory=_new_loop)
        self._lock = asyncio.Lock()

    def __enter__(self) -> Self:
        _start_thread(self._run_jobs)
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)

    async def call(self, function: Callable[..., Any], *arguments: object, timeout: float | None = None) -> Any:
        """Return the function's result. The timeout starts when the previous call has returned or timed out.

        A call that times out while a stuck one still occupies the thread is never made.
        """

        def job() -> object:
            result = function(*arguments)
            if self._runner and inspect.isawaitable(result):
                return self._runner.run(with_timeout(timeout, result))
            return result

        async with self._lock:
            return await with_timeout(timeout, _await_result(asyncio.wrap_future(_submit(job, self._jobs.put))))

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            job()
        if self._runner:
            self._runner.close()


def in_thread(function: Callable[[], T]) -> Awaitable[T]:
    return asyncio.wrap_future(_submit(function, _start_thread))


def on_shared_loop(awaitable: Awaitable[T]) -> Awaitable[T]:
    """Run the awaitable on the event loop that all user code shares, which is not the explorer's own."""
    with _shared_loop_lock:
        loop = _shared_loop(os.getpid())
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_wrap_exit_errors(awaitable), loop))


async def on_own_loop(awaitable: Awaitable[T]) -> T:
    """Run the awaitable on a new event loop in a new thread, where a blocking call holds up nothing else."""
    loop = _new_loop()
    task = loop.create_task(_wrap_exit_errors(awaitable))

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))
        if not task.cancelled():
            task.exception()  # After a timeout nobody else retrieves the exception, and asyncio would log that.

    try:
        await in_thread(run)
    except asyncio.CancelledError:
        with contextlib.suppress(RuntimeError):  # The loop may have just closed.
            loop.call_soon_threadsafe(task.cancel)
        raise
    return task.result()


async def _await_result(call: Awaitable[object]) -> object:
    """Await a call in a thread. If the call returns an awaitable, await that too, on the shared loop."""
    result = await call
    return await on_shared_loop(result) if inspect.isawaitable(result) else result


async def _wrap_exit_errors(awaitable: Awaitable[T]) -> T:
    """Turn SystemExit and a stray CancelledError into RuntimeError, since they would end more than this one call."""
    try:
        return await awaitable
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("something that it awaited was cancelled") from error


def _submit(function: Callable[[], T], schedule: Callable[[Job], None]) -> Future[T]:
    """Pass `schedule` a job that calls the function, and return the future of its result."""
    future: Future[T] = Future()

    def job() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function())
        except StopIteration as error:  # An asyncio future cannot carry this exception.
            future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    schedule(job)
    return future


@functools.cache
def _shared_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Start one loop for each process id, because a fork does not inherit the thread that runs its parent's loop."""
    loop = _new_loop()
    _start_thread(loop.run_forever)
    return loop


class _ThreadPerCallExecutor(ThreadPoolExecutor):
    """Gives each `asyncio.to_thread` call in user code a daemon thread of its own."""

    def submit(self, function: Callable[..., T], /, *arguments: object, **keywords: object) -> Future[T]:
        return _submit(functools.partial(function, *arguments, **keywords), _start_thread)


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadPerCallExecutor())
    return loop


def _start_thread(job: Job) -> None:
    threading.Thread(target=job, daemon=True).start()
