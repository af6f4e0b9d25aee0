"""Helpers that the benchmarks share: a scratch folder, the peak memory of a process tree, and tables."""

import contextlib
import operator
import os
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Ratio:
    name: str
    value: float
    target: float | None = None
    stretch_goal: float | None = None
    at_most: bool = False

    def against(self, target: float | None) -> str:
        if target is None:
            return ""
        sign, meets = ("<=", operator.le) if self.at_most else (">=", operator.ge)
        return f"{sign} {target:g}x {'met' if meets(self.value, target) else 'MISSED'}"


def print_ratios(ratios: Iterable[Ratio]) -> None:
    rows = [
        (ratio.name, f"{ratio.value:.2f}x", ratio.against(ratio.target), ratio.against(ratio.stretch_goal))
        for ratio in ratios
    ]
    print_table(("", "ratio", "target", "stretch goal"), rows)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print Markdown that also lines up in a terminal. A column with nothing in it is left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = []
    for position, (title, *cells) in enumerate(columns):
        width = max(3, *map(len, (title, *cells)))
        padded.append([(cell.rjust if position else cell.ljust)(width) for cell in (title, "-" * width, *cells)])
    print("", *(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True)), sep="\n", flush=True)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Yield a temporary folder under `runs/`. The system's folder may be in memory, where fsync costs nothing."""
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=ROOT / "runs") as folder:
        yield Path(folder)


def flop_rate() -> float:
    """Return this machine's best rate on a large float32 matmul, in operations per second."""
    import torch

    from rollbook.policy.cpu import matmul

    matrix, seconds = torch.randn(2048, 2048), []
    for multiply in (torch.mm, matmul.linear) * 8:
        began = time.perf_counter()
        multiply(matrix, matrix)
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(seconds)


def gsm8k() -> Path:
    path = Path(os.environ.get("ROLLBOOK_SAMPLES", ""), "gsm8k", "train.jsonl").resolve()
    if not path.exists():
        raise SystemExit("Set ROLLBOOK_SAMPLES to a folder that has GSM8K's training file as gsm8k/train.jsonl.")
    return path


def run_for_peak_memory(command: Sequence[str], env: Mapping[str, str], log: Path) -> int:
    """Run a command, and return the peak of the summed PSS of it and its descendants, in bytes. Needs Linux.

    PSS counts a shared page once. Reading it walks the page tables, which would slow what is being timed, so it is
    read only when the cheap counters, resident or anonymous memory, reach a new high.
    """
    peak, highs, listed_at = 0, (0, 0), 0.0
    with log.open("w") as output, psutil.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):  # A process may end while it is being read.
                    if time.monotonic() - listed_at > 1:
                        tree, listed_at = [process, *process.children(recursive=True)], time.monotonic()
                    usages = [member.memory_info() for member in tree]
                    now = sum(usage.rss for usage in usages), sum(usage.rss - usage.shared for usage in usages)
                    if any(size > high * 1.005 for size, high in zip(now, highs, strict=True)):
                        peak = max(peak, sum(member.memory_full_info().pss for member in tree))
                        highs = max(now[0], highs[0]), max(now[1], highs[1])
                time.sleep(0.1)
        finally:
            if process.poll() is None:
                process.terminate()
    if process.returncode:
        raise SystemExit(f"{log.read_text()[-4000:]}\n{subprocess.list2cmdline(command)} failed.")
    return peak
