"""`Run`: a handle on a run's folder, whether the run is in progress or has ended, and whoever has started it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from rollbook.analysis.status import status
from rollbook.api.process import OutputReader, launcher_failure, launcher_pid
from rollbook.buffer.liveness import this_host
from rollbook.coordinator import run_state
from rollbook.errors import RollbookError, suggest
from rollbook.launcher import run_dir, watching
from rollbook.monitors import notebook
from rollbook.monitors.progress import LiveWorker, Progress, live_workers, read_progress

POLL_INTERVAL = 0.5  # seconds
_STOPPED_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM, -signal.SIGINT, -signal.SIGTERM)
_PROGRESS_LINE = re.compile(rf"\S+ +\w+ +{watching.PROGRESS_PREFIX}")
_STEP_LINE = re.compile(r"\S+ trainer +step \d")
_METRICS_SCHEMA = pa.schema({"step": pa.int64(), "name": pa.string(), "value": pa.float64()})


class Run:
    """A training run. `rollbook.train` and `rollbook.open_run` return one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.dir = Path(os.path.abspath(Path(folder).expanduser()))  # The run's folder, as an absolute path.
        self._launcher: subprocess.Popen[bytes] | None = None  # set if this process has started the run
        self._output = OutputReader(self.dir, from_start=False)

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"

    @property
    def model_dir(self) -> Path:
        """The folder of the trained model, for `from_pretrained`. It is written when the run finishes."""
        return self.dir / "model"

    def sql(self, query: str) -> pa.Table:
        """Run one read-only SELECT over the run's views, as `rollbook sql` does."""
        with run_dir.open_readonly(str(self.dir)) as storage, storage.query(query) as (names, rows):
            columns = list(zip(*rows, strict=True)) or [()] * len(names)
        return pa.Table.from_arrays(list(map(_to_array, columns)), names)

    def metrics(self, name: str | None = None) -> pa.Table:
        """Return the `step` and `value` of a metric, such as `rollout/reward`, or with no name, every metric."""
        condition = "" if name is None else "WHERE name = '{}'".format(name.replace("'", "''"))
        table = self.sql(f"SELECT step, name, value FROM metrics {condition} ORDER BY step, name").cast(_METRICS_SCHEMA)
        if name is None:
            return table
        if not table.num_rows and self.status()["state"] == "finished":  # Until then, the metric may yet appear.
            names = self.sql("SELECT DISTINCT name FROM metrics")["name"].to_pylist()
            raise RollbookError(f"The run has no metric '{name}'. {suggest(name, names)}")
        return table.drop_columns("name")

    def status(self) -> dict[str, Any]:
        """Return what `rollbook status --json` prints, such as `state`, `step` and `steps`."""
        with run_dir.open_readonly(str(self.dir)) as storage:
            return storage.read(status)

    def wait(self) -> "Run":
        """Show the run's progress until it ends. If it fails, raise RollbookError. An interrupt ends only the wait."""
        self._follow(until=lambda progress: False)
        if self._launcher:
            if self._launcher.wait() not in (0, *_STOPPED_CODES):
                raise RollbookError(self._output.cause_of_failure())
        elif halted := watching.try_read(self.dir, run_state.get, run_state.HALTED):
            raise RollbookError(halted)
        elif (failure := launcher_failure(self.dir)) and self.status()["state"] != "finished":
            raise RollbookError(failure)
        return self

    def stop(self) -> None:
        """Let the trainer finish its step and save, and wait for the run to end. Training it again resumes it."""
        self._signal(signal.SIGTERM)
        self._follow(until=lambda progress: False)

    def _attach(self, launcher: subprocess.Popen[bytes], wait: bool) -> None:
        """Follow a new launcher to its end, or without `wait`, until its trainer has accepted the settings."""
        self._launcher, self._output = launcher, OutputReader(self.dir, from_start=True)
        try:
            if not wait:
                self._follow(until=self._has_started)
            if wait or launcher.poll() is not None:
                self.wait()
            if launcher.returncode in _STOPPED_CODES:  # The caller's next line would expect a trained model.
                raise RollbookError(f"The run was stopped before it finished. {self._how_to_resume()}")
        except KeyboardInterrupt:
            launcher.send_signal(signal.SIGINT)
            try:
                self._follow(until=lambda progress: False)
            except KeyboardInterrupt:
                launcher.send_signal(signal.SIGINT)  # The second one ends the run at once.
                launcher.wait()
            raise KeyboardInterrupt(f"The run has stopped. {self._how_to_resume()}") from None
        finally:
            assert launcher.stdin
            launcher.stdin.close()

    def _how_to_resume(self) -> str:
        return f"To resume it, make the same call with run_dir={str(self.dir)!r}."

    def _has_started(self, progress: Progress) -> bool:
        return any(worker.role == "trainer" and worker.status != "starting" for worker in progress.workers)

    def _live_workers(self) -> list[LiveWorker]:
        return watching.try_read(self.dir, live_workers) or []

    def _is_running(self) -> bool:
        return launcher_pid(self.dir) is not None or bool(self._live_workers())

    def _signal(self, number: signal.Signals) -> None:
        if pid := launcher_pid(self.dir):
            pids = [pid]
        else:  # A launcher stops its other workers when one of them is stopped.
            workers = self._live_workers()
            pids = [worker.pid for worker in workers if worker.host == this_host()]
            if remote := [worker for worker in workers if worker.role == "trainer" and worker.pid not in pids]:
                raise RollbookError(f"The trainer is {remote[0]}. Stop it on that machine.")
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _follow(self, until: Callable[[Progress], bool]) -> None:
        """Show the run's output and its progress, until the condition holds or the run has ended."""
        progress = Progress()
        with self._open_display() as (display, hidden_lines):
            while True:
                is_running = self._launcher.poll() is None if self._launcher else self._is_running()
                progress = watching.try_read(self.dir, read_progress) or progress
                for line in self._output.new_lines():
                    if not any(pattern.match(line) for pattern in hidden_lines):
                        display.write(line)
                display.update(progress)
                if not is_running or until(progress):
                    return
                time.sleep(POLL_INTERVAL)

    @contextlib.contextmanager
    def _open_display(self) -> Iterator[tuple["_Display", Sequence[re.Pattern[str]]]]:
        """Yield the display that suits this process, and the kinds of log line that it makes unnecessary."""
        if _in_notebook():
            display = notebook.NotebookDisplay(lambda: watching.try_read(self.dir, notebook.read_curves) or {})
            yield display, (_PROGRESS_LINE, _STEP_LINE)
        elif watching.on_terminal():
            from rollbook.monitors.terminal import terminal_display

            with terminal_display() as terminal:
                yield terminal, (_PROGRESS_LINE,)
        else:
            yield _PlainDisplay(), ()


def open_run(path: str | os.PathLike[str]) -> Run:
    """Return the run in a folder. This loads none of the run's code."""
    run = Run(path)
    if launcher_pid(run.dir) is None:
        with run_dir.open_readonly(str(run.dir)):  # This raises if the folder holds no run.
            pass
    return run


class _Display(Protocol):
    def update(self, progress: Progress) -> None: ...

    def write(self, line: str) -> None: ...


class _PlainDisplay:
    def update(self, progress: Progress) -> None:
        """The launcher's own lines report the progress."""

    def write(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _to_array(values: Sequence[object]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # SQLite lets one column hold both numbers and text.
        return pa.array([None if value is None else str(value) for value in values])
