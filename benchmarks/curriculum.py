"""Compare the curriculum with uniform sampling on configs/curriculum.yaml. It counts groups and tokens, not seconds.

A finished run in the folder is not repeated, so the same command also continues an interrupted comparison.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table
from rollbook.data.curriculum import fill_missing
from rollbook.launcher import run_dir
from rollbook.utils.rounding import all_same

SAMPLERS = {"uniform": ["tasks.sampler=null", "tasks.shuffle=true"], "curriculum": []}


@dataclass(frozen=True)
class Result:
    signal: float  # the share of groups whose rewards differ
    rewards: dict[int, float]  # the held-out reward at each evaluated step
    tokens: dict[int, int]  # the tokens generated for training before each of those steps ended


def run(folder: Path, overrides: Sequence[str]) -> Result:
    if not (folder / "summary.txt").exists():
        command = [sys.executable, "-m", "rollbook.cli", "run", str(ROOT / "configs/curriculum.yaml")]
        summary = subprocess.check_output([*command, f"run_dir={folder}", *overrides])
        (folder / "summary.txt").write_bytes(summary)
        for name in ("checkpoints", "weights", "model"):  # They take 3 GB, and only the buffer is read.
            shutil.rmtree(folder / name, ignore_errors=True)
    with run_dir.open_readonly(str(folder)) as storage:
        with storage.query("SELECT rewards FROM task_history") as (_, rows):
            signal = fmean(not all_same(fill_missing(json.loads(row[0]))) for row in rows)
        with storage.query("SELECT step, value FROM metrics WHERE name = 'eval/reward' ORDER BY step") as (_, rows):
            rewards = {row[0]: row[1] for row in rows}
        with storage.query("SELECT policy_version, response_tokens FROM experiences WHERE split = 'train'") as (
            _,
            rows,
        ):
            responses = list(rows)
    tokens = {step: sum(length for version, length in responses if version < step) for step in rewards}
    return Result(signal, rewards, tokens)


def mean_curve(results: Sequence[Result]) -> list[tuple[float, float]]:
    """Return the generated tokens and the held-out reward at each evaluation, as means over the seeds."""
    return [
        (fmean(result.tokens[step] for result in results), fmean(result.rewards[step] for result in results))
        for step in results[0].rewards
    ]


def report(results: dict[str, list[Result]]) -> None:
    steps = list(results["uniform"][0].rewards)
    rows = [
        (
            f"{name}, seed {seed}",
            f"{result.signal:.0%}",
            f"{result.tokens[steps[-1]]:,}",
            *(f"{reward:.3f}" for reward in result.rewards.values()),
        )
        for name, by_seed in results.items()
        for seed, result in enumerate(by_seed)
    ]
    print_table(("", "groups with signal", "tokens", *(f"reward at step {step}" for step in steps)), rows)
    signal = {name: fmean(result.signal for result in by_seed) for name, by_seed in results.items()}
    ratios = [Ratio("groups with signal, against uniform", signal["curriculum"] / signal["uniform"], 2)]
    uniform_tokens, uniform_reward = mean_curve(results["uniform"])[-1]
    reaching = [tokens for tokens, reward in mean_curve(results["curriculum"]) if reward >= uniform_reward]
    if reaching and reaching[0]:
        ratios.append(Ratio("tokens to reach uniform's last reward", reaching[0] / uniform_tokens, 2 / 3, at_most=True))
    print_ratios(ratios)
    if not reaching:
        print(f"\nThe curriculum never reached uniform's last reward, {uniform_reward:.3f}: MISSED")
    elif not reaching[0]:
        print("\nUniform sampling ended no better than the base model, so there is no gain to compare.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings for both samplers")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/curriculum-benchmark")
    options = parser.parse_args()
    results: dict[str, list[Result]] = {name: [] for name in SAMPLERS}
    for seed in range(options.seeds):
        for name, settings in SAMPLERS.items():
            folder = options.folder.resolve() / f"{name}-{seed}"
            results[name].append(run(folder, [f"seed={seed}", *options.overrides, *settings]))
    report(results)


if __name__ == "__main__":
    main()
