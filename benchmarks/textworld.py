"""The held-out win rate of configs/textworld.yaml before training, after its SFT warm-up, and after GRPO.

    python -m benchmarks.textworld [RUN_DIR] [OVERRIDE ...]

A run that is already in RUN_DIR is resumed, or only reported if it has finished.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollbook import open_run, plugins
from rollbook.config import Config, load_config

CONFIG = Path(__file__).parent.parent / "configs/textworld.yaml"
HELD_OUT_REWARDS = "SELECT policy_version, task_id, reward FROM experiences WHERE split = 'eval'"


def train(config: Config, overrides: list[str]) -> None:
    """Stop after the warm-up, so that its result is evaluated, and then resume."""
    stops = [config.trainer.expert.warmup_steps, config.trainer.steps]
    for steps in stops[1:] if (config.run_dir / "model").exists() else stops:
        command = [sys.executable, "-m", "rollbook.cli", "run", CONFIG, *overrides, f"trainer.steps={steps}"]
        subprocess.run(command, check=True)


def solutions(config: Config, seeds: dict[str, int]) -> list[list[str]]:
    """Return the commands that win each of these games."""
    walkthroughs = plugins.build(
        "tasks", config.trainer.expert.path | {"first": 0} | seeds | {"name": "textworld_walkthroughs"}
    )
    return [[turn["content"] for turn in row["messages"] if turn["role"] == "assistant"] for row in walkthroughs()]


def report(config: Config) -> None:
    wins: dict[int, set[int]] = {}  # by policy version, the rows of the games that were won
    for row in open_run(config.run_dir).sql(HELD_OUT_REWARDS).to_pylist():
        won = wins.setdefault(row["policy_version"], set())
        if row["reward"] == 1:
            won.add(int(row["task_id"].rpartition(":")[2]))
    trained = solutions(config, config.tasks.path) + solutions(config, config.trainer.expert.path)
    held_out = solutions(config, config.tasks.eval_path)
    novel = {row for row, commands in enumerate(held_out) if commands not in trained}
    print(f"step  won of {len(held_out)}  won of the {len(novel)} whose solution no training game has")
    for version, won in sorted(wins.items()):
        print(f"{version:4}  {len(won):9}  {len(won & novel):6}")
    before, after = wins[config.trainer.expert.warmup_steps], wins[config.trainer.steps]
    print(f"GRPO turned {len(after - before)} losses into wins, and {len(before - after)} wins into losses.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run_dir, *overrides = sys.argv[1:] or [f"{folder}/run"]
        overrides.append(f"run_dir={run_dir}")
        config, start = load_config(CONFIG, overrides), time.monotonic()
        train(config, overrides)
        print(f"Training took {time.monotonic() - start:.0f} s.")
        report(config)


if __name__ == "__main__":
    main()
