"""The processes that evaluate expressions. Only a process can be stopped in the middle of a long computation.

One server forks a worker whenever none is idle, which takes milliseconds. A worker that is slow
drops to the lowest CPU priority and gives up its slot, so any number of stalled requests leave the others room to run.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

MAX_ACTIVE_WORKERS = 64  # not counting the stalled ones
MAX_IDLE_WORKERS = 4

Values = dict[str, list[list[str] | None]]


class Pool:
    """Safe to share between threads. Its processes start with the first request, and end when their owner does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_ACTIVE_WORKERS)
        self._idle: list[socket.socket] = []
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def evaluate(self, expression: str, timeout: float) -> Values | None:
        """The result of `evaluator.evaluate`. Raises TimeoutError `timeout` seconds after the worker stalls."""
        with contextlib.ExitStack() as cleanup:
            with self._slots:
                worker = cleanup.enter_context(self._take_worker())
                replies = cleanup.enter_context(worker.makefile("rb"))
                worker.sendall(json.dumps([expression, timeout]).encode() + b"\n")
                reply = replies.readline()
            if reply == b"stalled\n":
                worker.settimeout(timeout)  # at its low priority, the worker may be slow even to end
                if not (reply := replies.readline()):
                    raise TimeoutError(f"the math parser had no result after {timeout:g} s")
            elif not reply:
                raise RuntimeError("the math parser's process ended unexpectedly")
            else:
                self._keep(worker)
        values: Values | None = json.loads(reply)
        return values

    def _keep(self, worker: socket.socket) -> None:
        with self._lock:
            if len(self._idle) < MAX_IDLE_WORKERS:
                self._idle.append(worker.dup())

    def _take_worker(self) -> socket.socket:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._server is None or self._server[0].poll() is not None:
                self._server = _start_server()
            ours, theirs = socket.socketpair()
            ours.settimeout(None)  # whatever default a user's code has set
            with theirs:
                theirs.settimeout(None)
                socket.send_fds(self._server[1], [b"w"], [theirs.fileno()])
            return ours


def _start_server() -> tuple["subprocess.Popen[bytes]", socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.settimeout(None)
        command = [sys.executable, "-P", "-m", "rollbook.answers.worker"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=env), ours


_pools: dict[int, Pool] = {}  # by process id, so that a fork does not share its parent's workers


def shared_pool() -> Pool:
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), Pool())
