"""Watch a run from a thread of the command that runs it: show its progress, and announce who joins it or dies."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rollbook.buffer.storages.base import T
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.errors import RollbookError
from rollbook.launcher import run_dir
from rollbook.monitors.loading import downloaded_bytes
from rollbook.monitors.progress import LiveWorker, Progress, read_progress

log = logging.getLogger("rollbook")

POLL_INTERVAL = 1.0  # seconds
LINE_INTERVAL = 30.0  # seconds between the progress lines that take the place of the bar in a pipe or a file
DOWNLOAD_INTERVAL = 10.0  # seconds
PROGRESS_PREFIX = "Progress: "
_LEFT = "left:"  # With a worker's id, this is the key of the mark that it has left the run on purpose.


def on_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def try_read(folder: Path, transaction: Callable[..., T], *arguments: object) -> T | None:
    """Read from a run's buffer, or return None if it cannot be opened just now.

    The buffer is opened anew each time, because a queue and its saved copy replace each other.
    """
    with contextlib.suppress(RollbookError), run_dir.open_readonly(str(folder)) as storage:
        return storage.read(transaction, *arguments)
    return None


def mark_as_left(db: Database, worker_id: str) -> None:
    """Record that a worker is leaving on purpose. A dead worker's row is removed too, so the rows cannot tell."""
    run_state.put(db, _LEFT + worker_id, True)


@contextlib.contextmanager
def watch(run: Path, model_path: str | None, stopping: threading.Event, has_children: bool = False) -> Iterator[None]:
    """Report on a run, given its folder or its SQLite file, during the block.

    `has_children` says that the block starts processes that write to the same terminal.
    """
    with contextlib.ExitStack() as stack:
        show: Callable[[Progress], None] = _ProgressLines().update
        if on_terminal():
            from rollbook.monitors.terminal import terminal_display

            display = stack.enter_context(terminal_display())
            if has_children:
                stack.enter_context(display.relaying_children())
            show = display.update
        done = threading.Event()
        thread = threading.Thread(target=_poll, args=(run, model_path, show, stopping, done), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(POLL_INTERVAL)  # It may be waiting for a database that is gone.


def _poll(
    run: Path,
    model_path: str | None,
    show: Callable[[Progress], None],
    stopping: threading.Event,
    done: threading.Event,
) -> None:
    progress, download = Progress(), _DownloadLines(model_path)
    while not done.wait(POLL_INTERVAL):
        earlier_workers = progress.workers
        progress = try_read(run, read_progress) or progress
        if done.is_set():
            return
        if not stopping.is_set():
            _announce_explorers(run, earlier_workers, progress.workers)
        download.update()
        show(progress)


def _announce_explorers(folder: Path, earlier: Sequence[LiveWorker], current: Sequence[LiveWorker]) -> None:
    before, now = ({worker.id: worker for worker in seen if worker.role == "explorer"} for seen in (earlier, current))
    for explorer in (now[key] for key in now.keys() - before.keys() if now[key].pid != os.getpid()):
        log.info("An explorer has joined: %s. The run has %d explorer(s).", explorer, len(now))
    for explorer in (before[key] for key in before.keys() - now.keys()):
        if (marks := try_read(folder, run_state.get_many, _LEFT + explorer.id, run_state.FINISHED)) is None:
            continue
        has_left, finished = marks
        if not has_left:
            message = "An explorer has died: %s, which was %s. Its tasks will be run again. The run has %d explorer(s)."
            log.warning(message, explorer, explorer.status, len(now))
        elif not finished:
            log.info("An explorer has left: %s. The run has %d explorer(s).", explorer, len(now))


class _ProgressLines:
    def __init__(self) -> None:
        self._next_time = time.monotonic() + LINE_INTERVAL

    def update(self, progress: Progress) -> None:
        if progress.workers and time.monotonic() >= self._next_time:
            self._next_time = time.monotonic() + LINE_INTERVAL
            activities = [f"{label} {status}" for label, status in progress.activities()]
            parts = [progress.steps_text(), progress.metrics_text(), *activities]
            log.info("%s%s", PROGRESS_PREFIX, "; ".join(filter(None, parts)))


class _DownloadLines:
    def __init__(self, model_path: str | None) -> None:
        self._model_path = model_path
        self._size: int | None = None
        self._next_time = time.monotonic()

    def update(self) -> None:
        if not self._model_path or os.path.isabs(self._model_path) or time.monotonic() < self._next_time:
            return
        earlier_size, self._size = self._size, downloaded_bytes(self._model_path)
        if earlier_size is not None and self._size is not None and self._size > earlier_size:
            self._next_time = time.monotonic() + DOWNLOAD_INTERVAL
            log.info("Downloading %s: %.2f GB so far", self._model_path, self._size / 1e9)
