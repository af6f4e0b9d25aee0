"""Compare how well and how fast Rollbook and TRL's GRPOTrainer learn the task of configs/quickstart.yaml.

Both read that config, so they have the same model, tasks, task order, reward, optimizer and number of samples, and both
mask truncated responses. They run one after the other for each seed. Wall time counts from the command, so it includes
start-up and the evaluations. A finished run in the folder is not repeated, so the same command continues a comparison.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import numpy as np
import yaml

import rollbook
from benchmarks import grpo_step, plots
from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table

SEEDS, STEPS, EVALUATE_EVERY = (0, 1, 2), 15, 5
STUDENT_T = 2.776  # for a 95% interval of the difference between two means of three runs each

Curve = list[dict[str, float]]  # each evaluation's step, its held-out reward, and the time at which it ended


def write_config(folder: Path, seed: int) -> Path:
    settings = yaml.safe_load((ROOT / "configs/quickstart.yaml").read_text())
    settings["tasks"] = {key: str(ROOT / "configs" / path) for key, path in settings["tasks"].items()}
    settings["trainer"] |= {"steps": STEPS, "save_every": STEPS + 1}
    settings |= {"run_dir": str(folder / "run"), "seed": seed, "evaluation": {"every": EVALUATE_EVERY}}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder / "config.yaml"


def run_rollbook(config: Path) -> Curve:
    grpo_step.run(config.parent, "rollbook.cli", "run", config)
    run = rollbook.open_run(config.with_name("run"))
    for name in ("checkpoints", "weights", "model"):  # They take 3 GB, and only the buffer is read.
        shutil.rmtree(run.dir / name)
    return run.sql(  # The view has whole seconds, so the time is rounded up.
        "SELECT step, value AS reward, (SELECT strftime('%s', max(created_at)) + 1 FROM experiences "
        "WHERE split = 'eval' AND policy_version = step) AS end FROM metrics WHERE name = 'eval/reward' ORDER BY step"
    ).to_pylist()


def run_trl(config: Path) -> Curve:
    grpo_step.run(config.parent, "benchmarks.systems.trl_grpo", config, config.with_name("trl.json"))
    return json.loads(config.with_name("trl.json").read_text())["evaluations"]


SYSTEMS = {"Rollbook": run_rollbook, "TRL": run_trl}


def measure(folder: Path, system: str, seed: int) -> Curve:
    folder = folder / f"{system.lower()}-{seed}"
    if not (folder / "curve.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # A resumed run's wall time would mean nothing.
        folder.mkdir(parents=True)
        began = time.time()
        curve = [point | {"seconds": point["end"] - began} for point in SYSTEMS[system](write_config(folder, seed))]
        (folder / "curve.json").write_text(json.dumps(curve))
    return json.loads((folder / "curve.json").read_text())


def column(curves: list[Curve], name: str) -> np.ndarray:
    """Return one value of every evaluation, as [seeds, evaluations]."""
    return np.array([[point[name] for point in curve] for curve in curves])


def report(curves: dict[str, list[Curve]]) -> None:
    """Print each evaluation's rewards. They match within noise if the interval of their difference includes 0."""
    ours, theirs = (column(curves[system], "reward") for system in SYSTEMS)
    rows = []
    for index, step in enumerate(column(curves["Rollbook"], "step")[0]):
        rewards = ours[:, index], theirs[:, index]
        difference = rewards[0].mean() - rewards[1].mean()
        margin = STUDENT_T * np.sqrt(sum(values.var(ddof=1) / len(values) for values in rewards))
        low, high = difference - margin, difference + margin
        cells = [f"{values.mean():.3f} ({', '.join(f'{value:.2f}' for value in values)})" for values in rewards]
        verdict = "matches" if low <= 0 <= high else "DIFFERS"
        rows.append([f"{step:.0f}", *cells, f"{low:+.2f} to {high:+.2f}", verdict])
    print_table(("step", *SYSTEMS, "95% interval of the difference", "result"), rows)
    seconds = {system: column(curves[system], "seconds")[:, -1].mean() for system in SYSTEMS}
    print_table(("", f"seconds for {STEPS} steps"), [(system, f"{value:.0f}") for system, value in seconds.items()])
    print_ratios([Ratio("TRL's wall time over Rollbook's", seconds["TRL"] / seconds["Rollbook"])])


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    with plots.panels(path, 2, columns=2) as panels:
        for axes, name, label in zip(panels, ("step", "seconds"), ("step", "seconds since the command"), strict=True):
            for (system, runs), color in zip(curves.items(), plots.COLORS, strict=True):
                positions, rewards = column(runs, name), column(runs, "reward")
                axes.plot(positions.T, rewards.T, color=color, alpha=0.3, linewidth=1)
                axes.plot(positions.mean(0), rewards.mean(0), color=color, marker="o", label=system)
            axes.set(xlabel=label, ylabel="held-out reward", xlim=(0, None), ylim=(0, 1))
        panels[0].set_xticks(range(0, STEPS + 1, EVALUATE_EVERY))
        panels[0].legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "runs/learning")
    folder = parser.parse_args().folder.resolve()
    curves: dict[str, list[Curve]] = {system: [] for system in SYSTEMS}
    for seed in SEEDS:
        for system in SYSTEMS:
            curves[system].append(measure(folder, system, seed))
    report(curves)
    plot(curves, folder / "against_trl.png")


if __name__ == "__main__":
    main()
