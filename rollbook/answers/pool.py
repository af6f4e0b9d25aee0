"""The processes that evaluate expressions. Only a process can be stopped in the middle of a long computation.

A worker is forked whenever none is idle. An expression that stalls its worker gives up its slot and starts over at the
lowest CPU priority, so that any number of stalled expressions do not hold up the others.
"""

import contextlib
import functools
import gc
import os
import queue
import signal
import sys
import threading

from rollbook.answers.evaluator import Values, evaluate
from rollbook.utils.subprocess_worker import SubprocessWorker

MAX_ACTIVE_WORKERS = 64  # Those that run at the lowest priority do not count.
MAX_IDLE_WORKERS = 4
STALL_SECONDS = 0.25  # This is CPU time. An ordinary answer needs a few milliseconds.


class Pool:
    """Threads may share a pool. Its processes start with the first request, and end when their owner does."""

    def __init__(self) -> None:
        self._template = SubprocessWorker()
        self._slots = threading.Semaphore(MAX_ACTIVE_WORKERS)
        self._idle: queue.LifoQueue[SubprocessWorker] = queue.LifoQueue(MAX_IDLE_WORKERS)

    def evaluate(self, expression: str, timeout: float) -> Values | None:
        """Return the result of `evaluator.evaluate`, or raise TimeoutError if a stall lasts `timeout` more seconds."""
        cpu_seconds = min(STALL_SECONDS, timeout)
        with self._slots, contextlib.suppress(RuntimeError):  # A stall ends the worker's process.
            return self._evaluate_in_slot(expression, cpu_seconds)
        with contextlib.closing(self._new_worker()) as worker:  # A process cannot raise its priority again.
            return worker.run(cpu_seconds + timeout, _evaluate_at_low_priority, expression)

    def _evaluate_in_slot(self, expression: str, cpu_seconds: float) -> Values | None:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._new_worker()
        values = worker.run(None, _evaluate_or_exit, expression, cpu_seconds)
        try:
            self._idle.put_nowait(worker)
        except queue.Full:
            worker.close()
        return values

    def _new_worker(self) -> SubprocessWorker:
        self._template.run(None, _prepare_template)
        return SubprocessWorker(self._template)


_pools: dict[int, Pool] = {}  # The key is the process id, so that a fork does not share its parent's workers.


def shared_pool() -> Pool:
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), Pool())


@functools.cache
def _prepare_template() -> None:
    sys.set_int_max_str_digits(0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    evaluate("x")  # This fills the caches that the workers inherit.
    gc.freeze()  # Garbage collection in a worker would otherwise copy the shared pages.


def _evaluate_or_exit(expression: str, cpu_seconds: float) -> Values | None:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # SIGPROF has no handler, so the kernel ends this process.
    try:
        return evaluate(expression)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _evaluate_at_low_priority(expression: str) -> Values | None:
    os.nice(19)
    return evaluate(expression)
