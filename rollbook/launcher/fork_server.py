"""Start the workers by forking one process that has imported torch and transformers, so that they are imported once.

The server is a new interpreter that runs no user code. It exits once the workers have started, and the launcher adopts
them, so they are its children as if it had started them itself. A worker that is restarted gets a new interpreter.
"""

import contextlib
import ctypes
import glob
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from rollbook import plugins
from rollbook.config import Config
from rollbook.launcher import preloading
from rollbook.launcher.local import LocalProcess, WorkerProcess, worker_command, worker_environment, worker_input

_GPU_DEVICES = ("/dev/nvidia*", "/dev/kfd", "/dev/dxg")
_PR_SET_CHILD_SUBREAPER = 36
_WORKER_MODULES = (
    "rollbook.cli.main",
    "rollbook.launcher.worker_main",
    "rollbook.explorer.loop",
    "rollbook.engines.torch.engine",
    "rollbook.trainer.loop",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


class ForkServer:
    """Its `start_process` forks until it is closed. It starts a new interpreter after that, or where it cannot fork."""

    def __init__(self, config: Config, counts: Mapping[str, int]) -> None:
        """`counts` has the number of workers of each role."""
        self._server: subprocess.Popen[bytes] | None = None
        self._socket, server_end = socket.socketpair()
        with server_end:
            if sum(counts.values()) > 1 and _can_fork(config) and _adopt_orphans(True):
                # A forked worker's command line can be no longer than the server's, so the server's is padded.
                command = [sys.executable, "-m", __name__, str(config.run_dir), " " * 32]
                env = worker_environment({})
                self._server = subprocess.Popen(command, stdin=server_end.fileno(), env=env, start_new_session=True)

    def start_process(self, role: str, worker_id: str, config: Config, variables: Mapping[str, str]) -> LocalProcess:
        if self._server:
            with contextlib.suppress(EOFError, ConnectionError):  # If an import has failed, the worker will say why.
                return ForkedProcess(self._socket, role, worker_id, config, variables)
        return WorkerProcess(role, worker_id, config, variables)

    def close(self) -> None:
        self._socket.close()
        if server := self._server:
            self._server = None
            server.kill()
            server.wait()
            _adopt_orphans(False)


class ForkedProcess:
    """A `WorkerProcess` that the server has forked. It can be polled once the server is closed."""

    def __init__(
        self, server: socket.socket, role: str, worker_id: str, config: Config, variables: Mapping[str, str]
    ) -> None:
        self._exit_code: int | None = None
        read_end, write_end = os.pipe()
        self._stdin = os.fdopen(write_end, "wb")
        with os.fdopen(read_end, "rb"), Connection(os.dup(server.fileno())) as connection:
            socket.send_fds(server, [b"\1"], [read_end, 1, 2])
            connection.send_bytes(json.dumps([worker_command(role, config), dict(variables)]).encode())
            self.pid = int(connection.recv_bytes())
        self._stdin.write(worker_input(worker_id, config))
        self._stdin.flush()

    def poll(self) -> int | None:
        return self._wait(os.WNOHANG)

    def terminate(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        with self._stdin, contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._wait(0)

    def _wait(self, options: int) -> int | None:
        if self._exit_code is None:
            pid, status = os.waitpid(self.pid, options)
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return self._exit_code


def _can_fork(config: Config) -> bool:
    """An import may initialize a GPU's driver, which then fails in a fork. vLLM sets torch up in its own way."""
    if config.launcher.explorer.threads or config.launcher.trainer.threads:
        return False  # torch and NumPy read OMP_NUM_THREADS on import, so a fork would keep the server's count.
    if config.launcher.ranks > 1:
        return False  # Tools tell ranks apart by their initial environment, which in a fork would be the server's.
    uses_torch_engine = plugins.split("engine", config.explorer.engine)[0] == "torch"
    has_gpu = any(map(glob.glob, _GPU_DEVICES))
    is_local = sys.platform == "linux" and config.launcher.name == "local"
    return is_local and not has_gpu and uses_torch_engine and preloading.uses_transformers(config)


def _adopt_orphans(enabled: bool) -> bool:
    """Set whether this process becomes the parent of a descendant whose own parent ends. Return whether that worked."""
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (enabled, 0, 0, 0))) == 0)


def _serve() -> list[str]:
    """Fork a worker for each request on standard input. This returns only in a worker, with its command."""
    preloading.import_libraries(*_WORKER_MODULES)
    with socket.socket(fileno=os.dup(0)) as channel, Connection(os.dup(0)) as connection:
        while streams := socket.recv_fds(channel, 1, 3)[1]:
            command, variables = json.loads(connection.recv_bytes())
            if is_worker := os.fork() == 0:
                os.setsid()
                for descriptor, stream in enumerate(streams):
                    os.dup2(stream, descriptor)
                os.environ.update(variables)
                np.random.seed()  # Otherwise all workers would draw the same numbers from NumPy's global generator.
                connection.send_bytes(str(os.getpid()).encode())
            for stream in streams:
                os.close(stream)
            if is_worker:
                return list(command)
    sys.exit()


def _set_command_line(command: list[str]) -> None:
    """Overwrite the arguments that `ps` and psutil read, so that they can tell the workers apart."""
    fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields_after_name[45:47])  # `arg_start` and `arg_end` in proc_pid_stat(5)
    ctypes.memmove(start, b"\0".join(map(os.fsencode, command)).ljust(end - start, b"\0"), end - start)


def _run(command: list[str]) -> None:
    """Run `python -m MODULE ARGUMENTS...` in this process."""
    _set_command_line(command)
    _, _, module, *sys.argv[1:] = command
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run(_serve())
