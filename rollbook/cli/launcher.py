"""`rollbook run`: start both sides as processes, restart one that crashes, and end them together."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from rollbook.cli import belonging, runs, summary
from rollbook.cli.main import USER_ERROR
from rollbook.cli.sides import start_logging, stop_on_signals
from rollbook.config import Config, load_config
from rollbook.data.schedule import read_for

log = logging.getLogger("rollbook")

COMMANDS = {"explorer": "explore", "trainer": "train"}
GRACE = 600.0  # seconds for the trainer to finish its step and save
EXPLORER_GRACE = 10.0  # an explorer has nothing to save


def launch(path: Path, overrides: Sequence[str]) -> int:
    """Return the exit code: 0, that of the side that failed, or 128 plus the signal that stopped the run."""
    config = load_config(path, overrides)
    roles = list(COMMANDS) if config.purpose == "rollouts" else ["trainer"]
    for role in roles:  # so that a bad file is reported once, before anything starts
        read_for(role, config)
    runs.make_folder(config)
    start_logging(config, "launcher")
    stopping = threading.Event()
    received = stop_on_signals(stopping)
    with runs.hold_queue(config):
        with runs.open_to_work(config) as storage:  # likewise a buffer that cannot be reached, or is another run's
            belonging.check(config, storage)
        sides = {role: _start(role, path, config) for role in roles}
        log.info(
            "run folder %s; %s", config.run_dir, ", ".join(f"{role} is process {p.pid}" for role, p in sides.items())
        )
        try:
            code = _supervise(config, sides, stopping, path)
        finally:
            _stop(sides)
        if received:
            log.info("stopped by %s. The same command resumes the run.", signal.Signals(received[0]).name)
            return 128 + received[0]
        if not code:
            with runs.open_to_work(config) as storage:
                summary.show(config, storage)
    return code


def _supervise(config: Config, sides: dict[str, subprocess.Popen[bytes]], stopping: threading.Event, path: Path) -> int:
    """Wait until both sides have finished, one has failed for good, or `stopping` is set."""
    restarts = dict.fromkeys(sides, 0)
    while sides and not stopping.is_set():
        time.sleep(0.1)
        for role, process in list(sides.items()):
            if (code := process.poll()) is None:
                continue
            _kill(sides.pop(role))
            if code == 0 or stopping.is_set():
                continue
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
            deliberate = code in (USER_ERROR, 128 + signal.SIGTERM, 128 + signal.SIGINT)
            if deliberate or restarts[role] == config.max_restarts:
                log.error(
                    "the %s %s, so the run stops. Its log is %s", role, how, config.run_dir / "logs" / f"{role}.log"
                )
                return code if deliberate else 1
            restarts[role] += 1
            log.warning("the %s %s; restart %d of %d", role, how, restarts[role], config.max_restarts)
            sides[role] = _start(role, path, config)
    return 0


def _start(role: str, path: Path, config: Config) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches the launcher alone and the side's children can be found."""
    command = [sys.executable, "-m", "rollbook.cli", COMMANDS[role], "--launched", "--", str(path)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert process.stdin
    process.stdin.write(f"{config.model_dump_json()}\n".encode())
    process.stdin.flush()
    return process


def _stop(sides: dict[str, subprocess.Popen[bytes]]) -> None:
    if "trainer" in sides:
        log.info("stopping once the trainer has finished its step and saved; Ctrl-C twice ends it at once")
    for process in sides.values():
        process.terminate()
    for role, process in sides.items():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE if role == "trainer" else EXPLORER_GRACE)
        _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a side and everything that it started."""
    with process, contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
