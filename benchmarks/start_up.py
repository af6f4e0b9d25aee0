"""Time the demo from its command until it begins to generate, against an earlier commit in the same run."""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil

from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table, scratch

DEMO = ROOT / "configs" / "quickstart.yaml"


def check_out(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", commit, "rollbook"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def measure(source: Path, run_dir: Path) -> tuple[float, float]:
    """Return the seconds until the explorer begins to evaluate the base model, and the CPU seconds used by then."""
    output = run_dir.with_suffix(".log")
    command = [sys.executable, "-P", "-m", "rollbook.cli", "run", str(DEMO), f"run_dir={run_dir}"]
    started = time.monotonic()
    with (
        output.open("w") as file,
        psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(source)}, stdout=file, stderr=file) as launcher,
    ):
        try:
            while "evaluating version 0" not in output.read_text():
                if launcher.poll() is not None:
                    raise SystemExit(output.read_text())
                time.sleep(0.05)
            seconds = time.monotonic() - started
            processes = [launcher, *launcher.children(recursive=True)]
            cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in processes)  # Ended children count too.
        finally:
            launcher.kill()  # The workers end with it.
    psutil.wait_procs(processes, 10)
    shutil.rmtree(run_dir)
    return seconds, cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default="5fd36ec", help="the commit to compare with")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with scratch() as folder:
        sources = {options.baseline: check_out(options.baseline, folder / "baseline"), "this tree": ROOT}
        for source in sources.values():
            subprocess.run([sys.executable, "-m", "compileall", "-q", source / "rollbook"], check=True)
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in sources}
        for _ in range(options.repeats):  # The median ignores a first run that downloads the model.
            for name, source in sources.items():
                results[name].append(measure(source, folder / "run"))
    medians = {name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in results.items()}
    rows = [(name, *(f"{value:.1f}" for value in values)) for name, values in medians.items()]
    print_table(("", "seconds", "CPU seconds"), rows)
    seconds, cpu = (new / old for old, new in zip(*medians.values(), strict=True))
    print_ratios([Ratio("time", seconds, 0.667, at_most=True), Ratio("CPU time", cpu)])


if __name__ == "__main__":
    main()
