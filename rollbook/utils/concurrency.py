"""Call user code, sync or async, with timeouts and retries, and so that it cannot stall the explorer's event loop.

Every thread here is a daemon, and none comes from a pool. A stuck call therefore neither uses up a pool nor keeps the
process from exiting, as it would with `asyncio.to_thread`.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from rollbook.errors import ConfigError, EngineLost

T = TypeVar("T")
Job = Callable[[], None]

_background_loop_lock = threading.Lock()
_innermost_timeout: contextvars.ContextVar["_PausableTimeout | None"] = contextvars.ContextVar("timeout", default=None)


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
    outer_timeout = _innermost_timeout.get()
    try:
        async with asyncio.timeout(timeout) as limit:
            _innermost_timeout.set(_PausableTimeout(limit) if timeout else None)
            return await _wrap_exit_errors(awaitable)
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"no result after {timeout:g} s") from error
        raise
    finally:
        _innermost_timeout.set(outer_timeout)


@contextlib.contextmanager
def timeout_paused() -> Iterator[None]:
    """Stop the clock of the innermost `with_timeout`, for work that has a time limit of its own."""
    if timeout := _innermost_timeout.get():
        timeout.add_pauses(1)
    try:
        yield
    finally:
        if timeout:
            timeout.add_pauses(-1)


class _PausableTimeout:
    """Lets any number of threads pause a timeout at once."""

    def __init__(self, limit: asyncio.Timeout) -> None:
        self._limit, self._loop = limit, asyncio.get_running_loop()
        self._pauses, self._remaining_seconds = 0, 0.0

    def add_pauses(self, count: int) -> None:
        def apply() -> None:
            self._pauses += count
            if (deadline := self._limit.when()) is not None:
                self._remaining_seconds = deadline - self._loop.time()
            with contextlib.suppress(RuntimeError):  # The call has already ended.
                self._limit.reschedule(None if self._pauses else self._loop.time() + self._remaining_seconds)

        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(apply)


async def call_user_code(function: Callable[..., Any], *arguments: object, timeout: float | None) -> Any:
    """Return the function's result, or raise TimeoutError after `timeout` seconds and abandon its thread.

    A sync function runs in a new thread. Async functions all run on the shared loop, so that they can share clients.
    """

    async def call() -> object:
        if inspect.iscoroutinefunction(function):
            result = function(*arguments)
        else:
            result = await in_thread(functools.partial(contextvars.copy_context().run, function, *arguments))
        return await on_shared_loop(result) if inspect.isawaitable(result) else result

    return await with_timeout(timeout, call())


class SerialExecutor:
    """Runs the calls on one object, such as an environment, one at a time in a thread of their own.

    Async calls all run in one task: on that thread's event loop, or with `shared_loop` on the loop that all user code
    shares. The loop keeps running between calls, so a connection that the object holds stays alive.
    """

    def __init__(self, shared_loop: bool = False) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._runner = None if shared_loop else asyncio.Runner(loop_factory=_new_loop)
        self._task: _SingleTask | None = None  # The first async call starts it.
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
            if inspect.isawaitable(result) and not self._task:
                self._task = _SingleTask(self._runner.get_loop() if self._runner else background_loop())
            return result

        async def run() -> object:
            result = await asyncio.wrap_future(_submit(job, self._jobs.put))
            return await self._task.run(result) if self._task and inspect.isawaitable(result) else result

        async with self._lock:
            return await with_timeout(timeout, run())

    def _run_jobs(self) -> None:
        while job := self._next_job():
            job()
        if self._task:
            self._task.stop()
        if self._runner:
            self._runner.close()

    def _next_job(self) -> Job | None:
        """Wait for a job. The event loop runs only meanwhile, so a sync call is free to run a loop of its own."""
        if self._runner and self._task:
            return self._runner.run(asyncio.to_thread(self._jobs.get))
        return self._jobs.get()


class _SingleTask:
    """Awaits calls one after another in the same task, as a cancel scope that spans several of them requires."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: asyncio.Queue[tuple[Awaitable[object], asyncio.Future[object]] | None] = asyncio.Queue()
        self._serving = asyncio.run_coroutine_threadsafe(self._serve(), loop)

    def run(self, call: Awaitable[object]) -> Awaitable[object]:
        """Return the call's result to any event loop. Cancelling the wait interrupts the call, but not the task."""

        async def enqueue() -> object:
            outcome = self._loop.create_future()
            self._calls.put_nowait((call, outcome))
            return await outcome

        return on_loop(self._loop, enqueue())

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._calls.put_nowait, None)

    async def _serve(self) -> None:
        while True:
            # A task group that the object left open cancels this task if a child fails. `close` must still run here.
            with contextlib.suppress(asyncio.CancelledError):
                if not (queued := await self._calls.get()):
                    return
                await self._await_call(*queued)

    async def _await_call(self, call: Awaitable[object], outcome: asyncio.Future[object]) -> None:
        def interrupt(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The call has already ended.
                limit.reschedule(0)

        if outcome.cancelled():
            return
        with contextlib.suppress(asyncio.InvalidStateError):  # The caller has stopped waiting.
            try:
                async with asyncio.timeout(None) as limit:
                    outcome.add_done_callback(interrupt)
                    result = await _wrap_exit_errors(call)
            except asyncio.CancelledError:
                outcome.set_exception(RuntimeError("it was cancelled, as when one of its background tasks fails"))
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(result)


def in_thread(function: Callable[[], T]) -> Awaitable[T]:
    return asyncio.wrap_future(_submit(function, _start_thread))


def background_loop(name: str = "user code") -> asyncio.AbstractEventLoop:
    """Return this process's event loop of that name, which runs in a thread of its own until the process ends."""
    with _background_loop_lock:
        return _start_loop(name, os.getpid())


def on_loop(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[T]) -> Awaitable[T]:
    """Run the awaitable on another thread's event loop."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_wrap_exit_errors(awaitable), loop))


def on_shared_loop(awaitable: Awaitable[T]) -> Awaitable[T]:
    """Run the awaitable on the event loop that all user code shares, which is not the explorer's own."""
    return on_loop(background_loop(), awaitable)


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
def _start_loop(name: str, pid: int) -> asyncio.AbstractEventLoop:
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
