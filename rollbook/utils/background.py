"""Run one function in a thread of its own."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def in_background(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Start the call, and return its future. The thread ends with the call, and the process waits for it at exit."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function, *args, **kwargs)
    executor.shutdown(wait=False)
    return future
