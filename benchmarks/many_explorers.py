"""Measure how the time of an explorer's transactions on PostgreSQL grows with the number of explorers.

The real transactions run one at a time over loopback. The other explorers are registered as alive on other hosts, and
hold 32 tasks each. A stored group has 8 records of 256 + 768 tokens. `reserve` holds the run's single lock throughout,
`store` takes it only for its last statements and its commit, and `poll` does not take it.
"""

import time
from collections.abc import Callable
from contextlib import closing
from statistics import median

from benchmarks import workload
from benchmarks.locations import open_locations
from benchmarks.measuring import Ratio, print_ratios, print_table
from benchmarks.systems.rollbook_buffer import groups_of
from rollbook.buffer.effects import Entry
from rollbook.buffer.storages import connect
from rollbook.buffer.write import GroupInsert
from rollbook.coordinator import rollout_scheduler, run_state, workers
from rollbook.coordinator.flow_control import RunLimits

SIZES, TASKS = (8, 64, 256), 32


def milliseconds(call: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - began)


def measure(url: str, explorers: int) -> dict[str, float]:
    limits, batches = RunLimits(10**6, 10**5, max_staleness=1), workload.batches(0)
    times: dict[str, list[float]] = {"poll": [], "reserve": [], "store": []}
    with closing(connect(url)) as storage:
        for number in range(explorers):
            storage.write(workers.register, workers.Identity(str(number), "explorer", f"host {number}", 1, 0), {})
            held = storage.write(rollout_scheduler.reserve_tasks, str(number), limits, 0, TASKS, durable=False).held
        for claim in held:
            insert = GroupInsert(groups_of(next(batches))[0], None, False, claim.task_number, 0)
            finished = [rollout_scheduler.FinishedTask(claim, Entry(insert))]
            times["store"].append(milliseconds(storage.write, rollout_scheduler.store_rollouts, finished, limits))
            times["reserve"].append(
                milliseconds(storage.write, rollout_scheduler.reserve_tasks, str(explorers - 1), limits, 0, 1)
            )
            times["poll"].append(
                milliseconds(storage.read, run_state.get_many, run_state.PUBLISHED, run_state.FINISHED)
            )
    return {name: median(durations) for name, durations in times.items()}


def main() -> None:
    results = {}
    with open_locations(["postgresql"]) as locations:
        for size in SIZES:
            with locations.new("postgresql") as location:
                results[size] = measure(location.address, size)
    rows = [(str(size), *(f"{value:.1f}" for value in times.values())) for size, times in results.items()]
    print_table(("explorers", *(f"{name}, ms" for name in results[SIZES[0]])), rows)
    first, last = results[SIZES[0]], results[SIZES[-1]]
    print_ratios(Ratio(f"{name} at {SIZES[-1]} over {SIZES[0]}", last[name] / first[name]) for name in first)


if __name__ == "__main__":
    main()
