"""The logging and the signal handlers that every process of a run sets up first."""

import logging
import os
import signal
import sys
import threading

from rollbook.config import Config
from rollbook.errors import hide_passwords
from rollbook.utils.text import escape_control_characters

log = logging.getLogger("rollbook")


class _Formatter(logging.Formatter):
    """Hides passwords and escapes control characters, in tracebacks too."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(hide_passwords(super().format(record)))


class _StderrHandler(logging.StreamHandler):
    """Writes to whatever `sys.stderr` is at the time. A progress bar replaces it, to keep the lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def start_logging(config: Config, name: str) -> None:
    """Log progress to the terminal and to `logs/<name>.log`. Only the file also gets tracebacks."""
    log.setLevel(logging.DEBUG)
    log.propagate = False
    terminal = _StderrHandler()
    terminal.setLevel(logging.INFO)
    terminal.setFormatter(_Formatter(f"%(asctime)s {name:8} %(message)s", "%H:%M:%S"))
    file = logging.FileHandler(config.run_dir / "logs" / f"{name}.log", "a", "utf-8")
    file.setFormatter(_Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    log.handlers = [terminal, file]


def stop_on_signals(stopping: threading.Event) -> list[int]:
    """Set `stopping` on SIGTERM or Ctrl-C, and exit on a second Ctrl-C. The returned list collects the signals."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            os._exit(128 + number)
        received.append(number)
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return received
