"""What each of a run's processes sets up first: its log, and how it answers signals."""

import logging
import os
import signal
import threading

from rollbook.config import Config
from rollbook.errors import hide_passwords
from rollbook.utils.text import escape_control_characters

log = logging.getLogger("rollbook")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(hide_passwords(super().format(record)))


def start_logging(config: Config, name: str) -> None:
    """Progress goes to the terminal. `logs/<name>.log` has it too, and the tracebacks."""
    log.setLevel(logging.DEBUG)
    log.propagate = False
    terminal, file = logging.StreamHandler(), logging.FileHandler(config.run_dir / "logs" / f"{name}.log", "a", "utf-8")
    terminal.setLevel(logging.INFO)
    terminal.setFormatter(_Formatter(f"%(asctime)s {name:8} %(message)s", "%H:%M:%S"))
    file.setFormatter(_Formatter("%(asctime)s %(process)d %(levelname)s %(message)s"))
    log.handlers = [terminal, file]


def stop_on_signals(stopping: threading.Event) -> list[int]:
    """SIGTERM or Ctrl-C sets `stopping`, and a second Ctrl-C ends the process. The list gains each signal."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            os._exit(128 + number)
        received.append(number)
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return received
