"""A child process for work that is heavy, is not thread-safe, or may have to be stopped by force."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from rollbook.errors import ConfigError, describe_failure

RAY_ADDRESS = "ROLLBOOK_RAY_ADDRESS"  # the variable by which a side knows that the Ray launcher has started it


class SubprocessWorker:
    """Runs module-level functions, one at a time. What they keep in their modules lasts until the process is lost.

    The process starts with the first call, starts anew after a crash or a time-out, and ends with its parent.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            process, connection = self._child = self._child or _start()
            try:
                connection.send((function, arguments))
                if not connection.poll(timeout):
                    self.close()
                    raise TimeoutError(f"no result after {timeout:g} s, so its process was ended")
                result, failure = connection.recv()
            except (EOFError, ConnectionError):
                self.close()
                raise RuntimeError(f"its process ended with exit code {process.returncode}") from None
        if failure:
            raise failure
        return result

    def close(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            with process, connection:
                process.kill()


def outcome_of(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    """The result and the failure, for another process. It may not be able to rebuild a user's exception class."""
    try:
        return pickle.dumps((function(*arguments), None))
    except Exception as error:
        failure = ConfigError(error) if isinstance(error, ConfigError) else RuntimeError(describe_failure(error))
        failure.add_note(traceback.format_exc())
        return pickle.dumps((None, failure))


def _start() -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=env), ours


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        try:
            function, arguments = connection.recv()
        except (EOFError, ConnectionError):
            return
        connection.send_bytes(outcome_of(function, arguments))


def _end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
