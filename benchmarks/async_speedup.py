"""Compare the time of the same steps in lockstep and with a maximum staleness of 4, in a slow environment.

A tiny random model plays five-turn episodes. The latency of each environment call is lognormal (median 0.2 s,
sigma 1). Both runs may have one step's episodes, 4 groups of 8, in flight at once.
"""

import argparse
import asyncio
import math
import random
import subprocess
import sys
from pathlib import Path

import yaml

from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table, scratch
from rollbook import Task, open_buffer
from rollbook.explorer.workflows import Chat

GROUPS, GROUP_SIZE, TURNS = 4, 8, 5


async def slow_environment(task: Task, chat: Chat) -> float:
    rng, reward = random.Random(chat.episode_id), 0
    for _ in range(TURNS):
        reward += (await chat.send(task.prompt)).count("1")
        await asyncio.sleep(rng.lognormvariate(math.log(0.2), 1))
    return reward


def measure(folder: Path, steps: int, max_staleness: int) -> tuple[float, int, float]:
    """Return the total seconds, the number of stale groups, and the mean staleness of each step's oldest group."""
    run_dir = folder / f"staleness-{max_staleness}"
    command = [sys.executable, "-m", "rollbook.cli", "run", folder / "config.yaml", f"run_dir={run_dir}"]
    command += [f"trainer.steps={steps}", f"sync.max_staleness={max_staleness}"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with open_buffer(f"sqlite:///{run_dir}/book.db") as buffer:
        sums = {
            row["name"]: row["total"]
            for row in buffer.query("SELECT name, sum(value) AS total FROM metrics GROUP BY 1")
        }
    return sums["time/step"], int(sums.get("dropped/stale", 0)), sums["train/staleness"] / steps


def main() -> None:
    from tests import tiny

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    with scratch() as folder:
        (folder / "tasks.jsonl").write_text("".join(f'{{"prompt": "go {n}"}}\n' for n in range(1000)))
        workflow = "benchmarks.async_speedup:slow_environment"
        config = {
            "model": {"path": str(tiny.save(folder / "model")), "max_response_tokens": 150},
            "tasks": {"path": "tasks.jsonl"},
            "explorer": {"workflow": workflow, "group_size": GROUP_SIZE, "concurrency": GROUPS * GROUP_SIZE},
            "trainer": {"groups_per_step": GROUPS},
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        results = {"lockstep": measure(folder, steps, 0), "staleness at most 4": measure(folder, steps, 4)}
    rows = [
        (name, f"{seconds:.1f}", str(stale), f"{staleness:.1f}")
        for name, (seconds, stale, staleness) in results.items()
    ]
    print_table((f"{steps} steps", "seconds", "stale groups", "mean staleness"), rows)
    lockstep, asynchronous = (seconds for seconds, *_ in results.values())
    print_ratios([Ratio("asynchronous against lockstep", lockstep / asynchronous, 2, 3)])


if __name__ == "__main__":
    main()
