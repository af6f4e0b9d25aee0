"""The launcher that `train` starts: `rollbook run` in a child process, which writes its output to a file.

It has its own session, so the caller keeps its event loop and its signal handlers, and decides what an interrupt does.
"""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from pathlib import Path

from rollbook.buffer.liveness import is_same_process, process_start, this_host
from rollbook.config import Config, load_config

_OUTPUT_FILE = "logs/output.log"
_IDENTITY_FILE = "logs/.launcher"  # Through it, another process finds a launcher whose workers have not started yet.
_ERROR = re.compile(r"^error: (.*?)(?=^\d\d:\d\d:\d\d |^error: |\Z)", re.MULTILINE | re.DOTALL)
_FAILURE = re.compile(r"(?P<time>[\d:]{8}),\d+ \d+ ERROR (?P<message>.*, so the run stops\..*)")
_TAIL_BYTES = 2**16
_TAIL_LINES = 20


def start_launcher(
    folder: Path, config: Path | None, overrides: Sequence[tuple[str, object]], attached: bool
) -> subprocess.Popen[bytes]:
    """Start the launcher. If it is `attached`, it stops the run cleanly when this process ends."""
    output_file = folder / _OUTPUT_FILE
    output_file.parent.mkdir(parents=True, exist_ok=True)
    output_file.unlink(missing_ok=True)
    command = [sys.executable, "-P", "-m", "rollbook", "run", "--from-python", "--", str(folder)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(user_import_path())}
    with output_file.open("ab") as output:
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env, start_new_session=True
        )
    (folder / _IDENTITY_FILE).write_text(json.dumps([str(folder), this_host(), child.pid, process_start(child.pid)]))
    assert child.stdin
    request = {"config": config and str(config), "overrides": overrides, "attached": attached}
    child.stdin.write(f"{json.dumps(request)}\n".encode())  # On the command line, others could read a password.
    child.stdin.flush()
    return child


def receive_config() -> Config:
    """In the launcher, load the config that `start_launcher` has sent."""

    def stop_with_parent() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    request = json.loads(sys.stdin.buffer.readline())
    if request["attached"]:
        threading.Thread(target=stop_with_parent, daemon=True).start()
    return load_config(request["config"] and Path(request["config"]), list(map(tuple, request["overrides"])))


def user_import_path() -> list[str]:
    """Return `sys.path` without the interpreter's own folders, which would break a program that uses another Python."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    folders = map(os.path.abspath, sys.path)
    return [folder for folder in folders if os.path.exists(folder) and not folder.startswith(installed)]


def launcher_pid(folder: Path) -> int | None:
    """Return the process id of the run's launcher, if `train` has started one on this machine and it is running."""
    try:
        launched_folder, host, pid, started = json.loads((folder / _IDENTITY_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    is_here = (launched_folder, host) == (str(folder), this_host())
    return pid if is_here and started and is_same_process(pid, started) else None


def launcher_failure(folder: Path) -> str | None:
    """Return why the latest launcher has given up on a worker, whether `train` or `rollbook run` has started it."""
    latest_launch = _tail(folder / "logs/launcher.log").rpartition("The run directory is")[2]
    if not (failure := _FAILURE.search(latest_launch)):
        return None
    is_in_output = f"{failure['time']} launcher {failure['message']}" in _tail(folder / _OUTPUT_FILE)
    return OutputReader(folder, from_start=True).cause_of_failure() if is_in_output else failure["message"]


class OutputReader:
    """Reads the lines that the launcher and its workers print, as they appear."""

    def __init__(self, folder: Path, from_start: bool) -> None:
        self._path = folder / _OUTPUT_FILE
        self._position = 0 if from_start or not self._path.exists() else self._path.stat().st_size

    def new_lines(self) -> list[str]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._position)
            whole_lines, line_end, _ = file.read().rpartition(b"\n")
        self._position += len(whole_lines + line_end)
        return whole_lines.decode(errors="replace").split("\n") if line_end else []

    def cause_of_failure(self) -> str:
        """Return the message of the error that ended the run, or else the last lines of its output."""
        tail = _tail(self._path)
        if errors := _ERROR.findall(tail):
            return "\n".join(dict.fromkeys(error.strip() for error in errors))
        return "\n".join([f"The run has failed. Its output, in {self._path}, ends:", *tail.splitlines()[-_TAIL_LINES:]])


def _tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
