"""Measure the CPU time to check a large task file, and the cost of a draw from it against one from a small file."""

import argparse
import asyncio
import json
import random
import time
from contextlib import closing
from pathlib import Path

from benchmarks.measuring import Ratio, print_ratios, print_table, scratch
from rollbook.buffer.storages import SqliteStorage
from rollbook.config import Config
from rollbook.coordinator import task_history
from rollbook.coordinator.task_history import TaskRow, Visit
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import RunDatasets
from rollbook.explorer.task_draws import TaskDrawer
from rollbook.launcher.run_length import run_limits

DRAWS_PER_STEP = 8


def write_tasks(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            left, right = rng.randrange(10**6), rng.randrange(10**6)
            row = {"question": f"What is {left} + {right}?", "answer": str(left + right), "level": index % 10}
            file.write(json.dumps(row) + "\n")


def measure(folder: Path, count: int, steps: int) -> tuple[float, float]:
    """Return the CPU seconds of the check and of one draw."""
    write_tasks(path := folder / f"{count}.jsonl", count)
    tasks = {"path": path, "sampler": {"name": "curriculum", "by": "level"}}
    config = Config.model_validate({"run_dir": folder, "model": {"path": "unused"}, "tasks": tasks})
    start = time.process_time()
    datasets = RunDatasets.read(config)
    check_seconds, draw_seconds = time.process_time() - start, 0.0
    rng = random.Random(0)
    with closing(SqliteStorage(folder / f"{count}.db")) as storage:
        drawer = TaskDrawer(config, Worker(storage, "explorer", run_limits(config), {}), datasets.train)
        for step in range(steps):
            start = time.process_time()
            draws = asyncio.run(drawer.draw(range(step * DRAWS_PER_STEP, (step + 1) * DRAWS_PER_STEP), step))
            draw_seconds += time.process_time() - start
            for draw in draws:
                rewards: task_history.Rewards = [rng.randrange(2) for _ in range(8)]
                visit = Visit(draw.number, TaskRow.of(draw.task, "train"), step, draw.cohort, rewards)
                storage.write(task_history.put_visit, visit, durable=False)
    return check_seconds, draw_seconds / (steps * DRAWS_PER_STEP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    with scratch() as folder:
        results = {count: measure(folder, count, options.steps) for count in (1000, options.tasks)}
    rows = [(f"{count:,}", f"{check:.2f}", f"{1000 * draw:.2f}") for count, (check, draw) in results.items()]
    print_table(("tasks", "check, CPU s", "draw, CPU ms"), rows)
    print_ratios([Ratio("a draw, against 1,000 tasks", results[options.tasks][1] / results[1000][1])])


if __name__ == "__main__":
    main()
