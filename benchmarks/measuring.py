"""What the benchmarks share: a scratch folder, the peak memory of a process tree, and tables."""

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
    must: float | None = None
    aim: float | None = None
    at_most: bool = False

    def against(self, target: float | None) -> str:
        if target is None:
            return ""
        sign, meets = ("<=", operator.le) if self.at_most else (">=", operator.ge)
        return f"{sign} {target:g}x {'met' if meets(self.value, target) else 'MISSED'}"


def print_ratios(ratios: Iterable[Ratio]) -> None:
    rows = [(each.name, f"{each.value:.2f}x", each.against(each.must), each.against(each.aim)) for each in ratios]
    print_table(("", "ratio", "must", "aim"), rows)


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
    """A throwaway folder under `runs/`. The system's own may be in memory, where a sync to disk costs nothing."""
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=ROOT / "runs") as folder:
        yield Path(folder)


def flop_rate() -> float:
    """The best that this machine does on a large float32 product, in operations a second."""
    import torch

    from rollbook.policy.cpu import matmul

    matrix, seconds = torch.randn(2048, 2048), []
    for product in (torch.mm, matmul.linear) * 8:
        began = time.perf_counter()
        product(matrix, matrix)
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
    read only when the cheap figures, resident or anonymous memory, reach a new high.
    """
    peak, highs, listed = 0, (0, 0), 0.0
    with log.open("w") as output, psutil.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):  # a process ended while it was being read
                    if time.monotonic() - listed > 1:
                        tree, listed = [process, *process.children(recursive=True)], time.monotonic()
                    cheap = [each.memory_info() for each in tree]
                    now = sum(each.rss for each in cheap), sum(each.rss - each.shared for each in cheap)
                    if any(figure > high * 1.005 for figure, high in zip(now, highs, strict=True)):
                        peak = max(peak, sum(each.memory_full_info().pss for each in tree))
                        highs = max(now[0], highs[0]), max(now[1], highs[1])
                time.sleep(0.1)
        finally:
            if process.poll() is None:
                process.terminate()
    if process.returncode:
        raise SystemExit(f"{log.read_text()[-4000:]}\n{subprocess.list2cmdline(command)} failed.")
    return peak
