"""Run shipped configs as they are, and plot the learning curve of each.

Name each config by its path under configs/, as in `quickstart algorithms/ppo`. A finished run in the folder is not
repeated, and an interrupted one is resumed.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

import rollbook
from benchmarks import plots
from benchmarks.measuring import ROOT, print_table

Series = dict[int, float]  # a metric's value at each step


def train(name: str, folder: Path) -> rollbook.Run:
    if not (folder / "summary.txt").exists():
        command = [sys.executable, "-m", "rollbook.cli", "run", ROOT / "configs" / f"{name}.yaml", f"run_dir={folder}"]
        summary = subprocess.check_output(command)
        (folder / "summary.txt").write_bytes(summary)
        for weights in ("checkpoints", "weights", "model"):  # They take 3 GB, and only the buffer is read.
            shutil.rmtree(folder / weights, ignore_errors=True)
    return rollbook.open_run(folder)


def read_curves(run: rollbook.Run) -> tuple[str, Series, Series]:
    """Return what the run is judged by, and its values in training and on held-out tasks. SFT and DPO have a loss."""
    series: dict[str, Series] = {}
    for row in run.metrics().to_pylist():
        series.setdefault(row["name"], {})[row["step"]] = row["value"]
    if "eval/reward" in series:
        return "reward", series["rollout/reward"], series["eval/reward"]
    return "loss", series["train/loss"], series["eval/loss"]


def draw(axes: Axes, name: str, quantity: str, training: Series, held_out: Series) -> None:
    axes.plot(list(training), list(training.values()), color=plots.COLORS[0], linewidth=1, label="training batch")
    axes.plot(list(held_out), list(held_out.values()), "o", color=plots.COLORS[1], label="held-out")
    axes.set(title=name, xlabel="step", ylabel=quantity)
    if quantity == "reward" and all(0 <= value <= 1 for value in (*training.values(), *held_out.values())):
        axes.set_ylim(-0.05, 1.05)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/curves")
    options = parser.parse_args()
    folder = options.folder.resolve()
    curves = {name: read_curves(train(name, folder / name)) for name in options.configs}
    rows = [
        (name, quantity, str(max(held_out)), f"{held_out[0]:.3f}", f"{held_out[max(held_out)]:.3f}")
        for name, (quantity, _, held_out) in curves.items()
    ]
    print_table(("config", "held-out", "steps", "before", "after"), rows)
    with plots.panels(folder / "curves.png", len(curves), columns=3) as panels:
        for axes, (name, curve) in zip(panels, curves.items(), strict=True):
            draw(axes, name, *curve)
        panels[0].figure.legend(handles=panels[0].lines, loc="outside upper center", ncols=2, frameon=False)


if __name__ == "__main__":
    main()
