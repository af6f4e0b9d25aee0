"""Measure how the time of an explorer's transactions on PostgreSQL grows with the number of explorers.

The real transactions run one at a time over loopback. The other explorers are registered as alive on other hosts, and
hold 32 tasks each. A stored group has 8 records of 256 + 768 tokens. `reserve` holds the run's single lock throughout,
`store` takes it only for its last statements and its commit, and `poll` does not take it.

The rate counts one whole `store` and two of `reserve` for each group. `refused` is a reservation when flow control has
no room, which counts all the tasks in flight.
"""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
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
TARGET_RATE = 200  # groups a second, with the most explorers


def milliseconds(call: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - began)


def measure(url: str, explorers: int) -> dict[str, float]:
    limits, batches = RunLimits(10**6, 10**5, max_staleness=1), workload.batches(0)
    times: dict[str, list[float]] = {"poll": [], "reserve": [], "store": [], "refused": []}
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
        # This explorer holds no task, so it is within its share, and the others' tasks fill the buffer.
        storage.write(workers.register, workers.Identity("late", "explorer", "late host", 1, 0), {})
        full = replace(limits, capacity=explorers * TASKS)
        for _ in held:
            times["refused"].append(milliseconds(storage.write, rollout_scheduler.reserve_tasks, "late", full, 0, 1))
    return {name: median(durations) for name, durations in times.items()}


def main() -> None:
    results = {}
    with open_locations(["postgresql"]) as locations:
        for size in SIZES:
            with locations.new("postgresql") as location:
                results[size] = measure(location.address, size)
    rates = {size: 1000 / (times["store"] + 2 * times["reserve"]) for size, times in results.items()}
    rows = [
        (str(size), *(f"{value:.1f}" for value in times.values()), f"{rates[size]:.0f}")
        for size, times in results.items()
    ]
    print_table(("explorers", *(f"{name}, ms" for name in results[SIZES[0]]), "groups a second"), rows)
    first, last = results[SIZES[0]], results[SIZES[-1]]
    ratios = [Ratio(f"{name} at {SIZES[-1]} over {SIZES[0]}", last[name] / first[name]) for name in first]
    print_ratios([*ratios, Ratio(f"rate at {SIZES[-1]} over {TARGET_RATE}", rates[SIZES[-1]] / TARGET_RATE, 1)])


if __name__ == "__main__":
    main()
