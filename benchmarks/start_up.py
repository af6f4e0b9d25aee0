"""Time the demo from its command until both workers are ready, against an earlier commit in the same run.

The explorer is ready when it begins to evaluate the base model, and the trainer when it has published version 0.
"""

import argparse
import io
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table, scratch

DEMO = ROOT / "configs" / "quickstart.yaml"


def check_out(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", commit, "rollbook"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def measure(source: Path, run_dir: Path) -> tuple[float, float, float]:
    """Return the seconds until the explorer is ready, the CPU seconds used by then, and the seconds until both are."""
    output = run_dir.with_suffix(".log")
    command = [sys.executable, "-P", "-m", "rollbook.cli", "run", str(DEMO), f"run_dir={run_dir}"]
    started = time.monotonic()

    def seconds_until(condition: Callable[[], bool]) -> float:
        while not condition():
            if launcher.poll() is not None:
                raise SystemExit(output.read_text())
            time.sleep(0.05)
        return time.monotonic() - started

    with (
        output.open("w") as file,
        psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(source)}, stdout=file, stderr=file) as launcher,
    ):
        try:
            explorer_seconds = seconds_until(lambda: "evaluating version 0" in output.read_text())
            processes = [launcher, *launcher.children(recursive=True)]
            cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in processes)  # Ended children count too.
            seconds = seconds_until(lambda: trainer_is_ready(run_dir))
        finally:
            launcher.kill()  # The workers end with it.
    psutil.wait_procs(processes, 10)
    shutil.rmtree(run_dir)
    return explorer_seconds, cpu_seconds, seconds


def trainer_is_ready(run_dir: Path) -> bool:
    with closing(sqlite3.connect(f"file:{run_dir / 'book.db'}?mode=ro", uri=True)) as connection:
        return bool(connection.execute("SELECT 1 FROM run_state WHERE key = 'published'").fetchall())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default="5fd36ec", help="the commit to compare with")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with scratch() as folder:
        sources = {options.baseline: check_out(options.baseline, folder / "baseline"), "this tree": ROOT}
        for source in sources.values():
            subprocess.run([sys.executable, "-m", "compileall", "-q", source / "rollbook"], check=True)
        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in sources}
        for _ in range(options.repeats):  # The median ignores a first run that downloads the model.
            for name, source in sources.items():
                results[name].append(measure(source, folder / "run"))
    medians = {name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in results.items()}
    rows = [(name, *(f"{value:.1f}" for value in values)) for name, values in medians.items()]
    print_table(("", "explorer ready, s", "CPU by then, s", "both ready, s"), rows)
    explorer, cpu, both = (new / old for old, new in zip(*medians.values(), strict=True))
    print_ratios([Ratio("explorer ready", explorer), Ratio("CPU", cpu), Ratio("both ready", both, 0.667, at_most=True)])


if __name__ == "__main__":
    main()
