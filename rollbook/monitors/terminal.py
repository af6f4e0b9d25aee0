"""The progress bar at the bottom of a terminal. Everything else that is printed scrolls above it."""

import contextlib
import io
import os
import re
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollbook.monitors.progress import Progress

SAMPLE_INTERVAL = 30.0  # seconds


class TerminalDisplay:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._started = time.monotonic()
        self._next_sample_time = 0.0
        self._sampled_step = 0

    def update(self, progress: Progress) -> None:
        now = time.monotonic()
        with contextlib.suppress(OSError):  # The run must go on if its terminal has been closed.
            if progress.sample and progress.step > self._sampled_step and now >= self._next_sample_time:
                self._sampled_step, self._next_sample_time = progress.step, now + SAMPLE_INTERVAL
                for label, text in progress.sample.parts():
                    self._live.console.print(Text.assemble((f"{label}: ", "cyan"), text))
            self._live.update(_render(progress, now - self._started), refresh=True)

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):  # The pipe must be drained even then, or the workers would block.
            self._live.console.print(Text.from_ansi(line))

    @contextlib.contextmanager
    def relaying_children(self) -> Iterator[None]:
        """Show the output of processes that start in the block above the bar, where they would write over it."""
        read_end, write_end = os.pipe()
        originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2) if os.isatty(descriptor)}
        for descriptor in originals:
            os.dup2(write_end, descriptor)
        os.close(write_end)
        relay = threading.Thread(target=self._relay, args=(read_end,), daemon=True)
        relay.start()
        try:
            yield
        finally:
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            relay.join(2)  # A process that outlives the run keeps the pipe open.

    def _relay(self, descriptor: int) -> None:
        with open(descriptor, errors="replace") as pipe:
            for line in pipe:
                self.write(line.removesuffix("\n"))


@contextlib.contextmanager
def terminal_display() -> Iterator[TerminalDisplay]:
    """Show the bar on standard error during the block, and remove it afterwards."""
    terminal = io.TextIOWrapper(io.FileIO(os.dup(sys.stderr.fileno()), "w"), sys.stderr.encoding, "backslashreplace")
    console = Console(file=terminal, soft_wrap=True)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
    live.start()
    console.show_cursor()  # A hidden cursor would stay hidden after a kill.
    try:
        yield TerminalDisplay(live)
    finally:
        with contextlib.suppress(OSError), terminal:
            live.stop()


def _render(progress: Progress, elapsed: float) -> RenderableType:
    rows = [_row(label, status, _fraction_in(status), "dim") for label, status in progress.activities()]
    if metrics := progress.metrics_text():
        rows.insert(0, _row("", metrics, None, "none"))
    if not progress.workers:
        rows.insert(0, _row("starting", f"{elapsed:.0f} s", None, "bold"))
    elif progress.total_steps or progress.step:
        fraction = (progress.step, progress.total_steps) if progress.total_steps else None
        rows.insert(0, _row("training", progress.steps_text(), fraction, "bold"))
    return Group(*rows)


def _fraction_in(status: str) -> tuple[int, int] | None:
    match = re.search(r"(\d+)/(\d+)", status)
    return (int(match[1]), int(match[2])) if match else None


def _row(label: str, text: str, fraction: tuple[int, int] | None, style: str) -> Table:
    row = Table.grid(padding=(0, 1))
    row.add_column(width=10, no_wrap=True)
    bars = [ProgressBar(total=fraction[1], completed=fraction[0], width=20)] if fraction else []
    row.add_row(Text(label, style), *bars, Text(text, style, overflow="fold"))
    return row
