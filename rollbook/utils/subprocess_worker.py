"""Run functions in a child process, for work that is heavy, is not thread-safe, or may have to be stopped by force."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle
from typing import NamedTuple, Protocol, TypeVar

from rollbook.errors import ConfigError, describe_failure

RAY_ADDRESS_VARIABLE = (
    "ROLLBOOK_RAY_ADDRESS"  # The Ray launcher sets this environment variable in the processes that it starts.
)
_FORK_REQUEST = "fork"

T = TypeVar("T")


class ProcessWorker(Protocol):
    """Runs module-level functions in another process, one at a time. Their modules keep their state between calls.

    The process starts with the first call, is replaced after a crash or a timeout, and ends when its owner does.
    """

    def run(self, timeout: float | None, function: Callable[..., T], *arguments: object) -> T:
        """Return the function's result, or end the process and raise TimeoutError after `timeout` seconds.

        A crash of the process, and any exception in the function but ConfigError, is raised as RuntimeError.
        """

    def close(self) -> None: ...


class _Child(NamedTuple):
    connection: Connection
    kill: Callable[[], int | None]  # It returns the exit code, which is unknown for a forked process.


class SubprocessWorker(ProcessWorker):
    """A `ProcessWorker` on this machine.

    A new interpreter takes about half a second to start. With `template`, the process is forked from that worker's
    process instead, which takes milliseconds and shares its memory.
    """

    def __init__(self, template: "SubprocessWorker | None" = None) -> None:
        self._start = template._fork if template else _spawn
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def run(self, timeout: float | None, function: Callable[..., T], *arguments: object) -> T:
        with self._connect() as connection:
            connection.send((function, arguments))
            if not connection.poll(timeout):
                self.close()
                raise TimeoutError(f"no result after {timeout:g} s, so its process was ended")
            result: T
            result, failure = connection.recv()
        if failure:
            raise failure
        return result

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Connection]:
        """Yield the connection for one request, after starting the process if there is none."""
        with self._lock:
            child = self._child = self._child or self._start()
            try:
                yield child.connection
            except (EOFError, ConnectionError):
                self._child = None
                raise RuntimeError(f"its process ended with exit code {child.kill()}") from None

    def _fork(self) -> _Child:
        parent_end, child_end = Pipe()
        with child_end, self._connect() as connection, socket.socket(fileno=os.dup(connection.fileno())) as channel:
            channel.setblocking(True)  # User code may have set a default timeout for sockets.
            connection.send(_FORK_REQUEST)
            socket.send_fds(channel, [b"\1"], [child_end.fileno()])
            pid = connection.recv()

        def kill() -> None:
            with parent_end, contextlib.suppress(ProcessLookupError):
                if not parent_end.poll():  # Otherwise it is about to exit, or has exited and its pid may be reused.
                    os.kill(pid, signal.SIGKILL)

        return _Child(parent_end, kill)


def call_and_pickle(function: Callable[..., object], arguments: tuple[object, ...]) -> bytes:
    """Call the function, and return the pickled pair of its result and its exception.

    The exception is converted to a known class, because the receiver may be unable to unpickle a user's own.
    """
    try:
        return pickle.dumps((function(*arguments), None))
    except Exception as error:
        failure = ConfigError(error) if isinstance(error, ConfigError) else RuntimeError(describe_failure(error))
        failure.add_note(traceback.format_exc())
        return pickle.dumps((None, failure))


def exit_with_parent() -> None:
    """Start a thread that ends this process when its parent ends, even by SIGKILL.

    The parent must hold the other end of standard input. If this process leads a process group, the whole group is
    killed, so that nothing that user code has started is left running.
    """

    def watch() -> None:
        while os.read(0, 1):
            pass
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _spawn() -> _Child:
    parent_end, child_end = Pipe()
    with child_end:
        command = [sys.executable, "-P", "-m", __name__, str(child_end.fileno())]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[child_end.fileno()], env=env)

    def kill() -> int:
        with process, parent_end:
            process.kill()
        return process.returncode

    return _Child(parent_end, kill)


def _serve(connection: Connection) -> None:
    """Answer requests until the connection closes. This is the child process's main loop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv()
            if request == _FORK_REQUEST:
                _serve_in_fork(connection)
            else:
                connection.send_bytes(call_and_pickle(*request))


def _serve_in_fork(connection: Connection) -> None:
    """Receive a new connection, fork a process that serves it, and send back that process's id."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forked processes.
    with Connection(recv_handle(connection)) as new_connection:
        with warnings.catch_warnings(action="ignore"):  # Python warns of the watching thread, but that holds no lock.
            pid = os.fork()
        if pid == 0:
            connection.close()
            _serve(new_connection)
            os._exit(0)
    connection.send(pid)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
