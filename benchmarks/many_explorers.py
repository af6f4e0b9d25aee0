"""What an explorer's transactions cost on PostgreSQL as the run's explorers grow in number.

They are the real transactions, one at a time over loopback, beside that many living explorers on other hosts that hold
32 tasks each. A stored group has 8 records of 256 + 768 tokens. All but `poll` take the run's one lock, though `store`
takes it only for its end and its commit.
"""

import time
from collections.abc import Callable
from contextlib import closing
from statistics import median

from benchmarks import workload
from benchmarks.measuring import Ratio, print_ratios, print_table
from benchmarks.places import open_places
from benchmarks.sides.rollbook_buffer import groups_of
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
    plan, batches = RunLimits(10**6, 10**5, max_staleness=1), workload.batches(0)
    times: dict[str, list[float]] = {"poll": [], "reserve": [], "store": []}
    with closing(connect(url)) as storage:
        for number in range(explorers):
            storage.write(workers.register, workers.Identity(str(number), "explorer", f"host {number}", 1, 0), {})
            held = storage.write(rollout_scheduler.reserve_tasks, str(number), plan, 0, TASKS, durable=False).held
        for claim in held:
            entry = GroupInsert(groups_of(next(batches))[0], None, False, claim.task_number, 0)
            times["store"].append(milliseconds(storage.write, rollout_scheduler.store_rollout, claim, entry, [], plan))
            times["reserve"].append(
                milliseconds(storage.write, rollout_scheduler.reserve_tasks, str(explorers - 1), plan, 0, 1)
            )
            times["poll"].append(
                milliseconds(storage.read, run_state.get_many, run_state.PUBLISHED, run_state.FINISHED)
            )
    return {name: median(own) for name, own in times.items()}


def main() -> None:
    found = {}
    with open_places(["postgresql"]) as places:
        for size in SIZES:
            with places.new("postgresql") as place:
                found[size] = measure(place.address, size)
    rows = [(str(size), *(f"{value:.1f}" for value in own.values())) for size, own in found.items()]
    print_table(("explorers", *(f"{name}, ms" for name in found[SIZES[0]])), rows)
    first, last = found[SIZES[0]], found[SIZES[-1]]
    print_ratios(Ratio(f"{name} at {SIZES[-1]} over {SIZES[0]}", last[name] / first[name]) for name in first)


if __name__ == "__main__":
    main()
