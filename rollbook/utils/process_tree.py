"""Run a command under a guard process, which kills all that the command has started when it exits or is told to stop.

A process group would miss a child that starts a session of its own, as the shells of coding agents do, and nobody would
kill it if its owner were killed first. The guard runs this file as a script, so it imports nothing from Rollbook.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def guarded(command: Sequence[str], lifeline: int) -> list[str]:
    """Return the command line of a guard. It stops the command when the pipe `lifeline` is written to or closed."""
    return [sys.executable, "-P", __file__, str(lifeline), *command]


def _guard(lifeline: int, command: Sequence[str]) -> int:
    """Return the command's exit code as a shell reports it."""
    if sys.platform == "linux":  # An orphan then becomes a child of this process, where it can still be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    process = subprocess.Popen(command, process_group=0)  # If it signals its own group, the guard survives.

    def stop_when_told() -> None:
        os.read(lifeline, 1)
        process.kill()

    threading.Thread(target=stop_when_told, daemon=True).start()
    exit_code = process.wait()
    with contextlib.suppress(ProcessLookupError, PermissionError):  # Other systems have only the group to go by.
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # No child is left.
        while True:
            os.waitpid(-1, os.WNOHANG)
            for descendant in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            os.wait()
    return exit_code if exit_code >= 0 else 128 - exit_code


if __name__ == "__main__":
    sys.exit(_guard(int(sys.argv[1]), sys.argv[2:]))
