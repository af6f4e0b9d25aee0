"""Operators that call a slow service, and the cost of `drop_near_duplicates` as its state grows.

Run it as `python -m benchmarks.operators`. Groups are filtered and stored in SQLite as an explorer does it.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import closing

from benchmarks.measuring import Ratio, print_ratios, print_table, scratch
from rollbook import Experience, Group
from rollbook.buffer import effects, operator_state
from rollbook.buffer.storages import SqliteStorage
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.write import GroupInsert
from rollbook.operators.operator import Job, Operator
from rollbook.operators.pipeline import Filtered, Pipeline
from rollbook.plugins import CallOptions
from rollbook.testing import make_group

GROUP_SIZE = 8
TIMED_GROUPS = 100
FILL_GROUPS = 128  # per transaction, while the state is filled


def new_group(rng: random.Random) -> Group:
    """Return a group of distinct responses that all begin with the same stock phrase, as a model's do."""
    opening = "Let me think about this step by step."
    return make_group("Write.", [f"{opening} {rng.randbytes(100).hex(' ', 3)}" for _ in range(GROUP_SIZE)])


async def seconds_to_store(pipeline: Pipeline, groups: Sequence[Group], storage: Storage) -> float:
    began = time.perf_counter()
    for start in range(0, len(groups), pipeline.width):
        await store(pipeline, groups[start : start + pipeline.width], storage)
    return time.perf_counter() - began


async def store(pipeline: Pipeline, groups: Sequence[Group], storage: Storage) -> None:
    async def commit(results: list[Filtered]) -> None:
        pairs = zip(groups, results, strict=True)
        storage.write(
            effects.store, [effects.Entry(GroupInsert(group, new.result), new.effects) for group, new in pairs]
        )

    await pipeline.filter([Job(group) for group in groups], commit, storage)


async def time_service(storage: Storage, group_count: int, latency: float) -> dict[str, float]:
    async def service(experiences: list[Experience]) -> list[Experience]:
        await asyncio.sleep(latency)
        return experiences

    variants = {
        "one group at a time": CallOptions(),
        "concurrency: 32": CallOptions(concurrency=32),
        "batch: 32": CallOptions(batch=32),
        "concurrency: 3, batch: 32": CallOptions(concurrency=3, batch=32),
    }
    rng, seconds = random.Random(0), {}
    for name, options in variants.items():
        pipeline = Pipeline([Operator("service", service, options)], None, True, 60)
        seconds[name] = await seconds_to_store(pipeline, [new_group(rng) for _ in range(group_count)], storage)
    return seconds


async def time_near_duplicates(storage: Storage, record_counts: Sequence[int]) -> dict[int, float]:
    """Return the median seconds per group once the state holds each number of records."""
    pipeline, rng = Pipeline(["drop_near_duplicates"], None, True, 60), random.Random(0)
    stored, seconds = 0, {}
    for record_count in record_counts:
        while stored < record_count:  # Only the operator's writes are stored here, which is quicker.
            results = await pipeline.preview([Job(new_group(rng)) for _ in range(FILL_GROUPS)])
            states = filter(None, (filtered.effects.state for filtered in results))
            updates = [operator_state.StateUpdate(state.group_id, [], writes=state.writes) for state in states]
            storage.write(operator_state.commit_all, updates, durable=False)
            stored += FILL_GROUPS * GROUP_SIZE
        times = [await seconds_to_store(pipeline, [new_group(rng)], storage) for _ in range(TIMED_GROUPS)]
        seconds[record_count] = statistics.median(times)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=96)
    parser.add_argument("--latency", type=float, default=0.5, help="seconds for one call to the service")
    parser.add_argument("--records", type=int, default=1_000_000, help="records in the larger state")
    options = parser.parse_args()
    with scratch() as folder, closing(SqliteStorage(folder / "book.db")) as storage:
        service = asyncio.run(time_service(storage, options.groups, options.latency))
        print_table(
            (f"{options.groups} groups", "seconds"), [(name, f"{value:.2f}") for name, value in service.items()]
        )
        costs = asyncio.run(time_near_duplicates(storage, [1000, options.records]))
    rows = [(f"{count:,}", f"{1000 * value:.1f}") for count, value in costs.items()]
    print_table(("records in the state", "ms per group"), rows)
    speedup = service["one group at a time"] / service["concurrency: 32"]
    growth = costs[options.records] / costs[1000]
    print_ratios([Ratio("concurrency: 32 over one at a time", speedup), Ratio("cost at the larger state", growth)])


if __name__ == "__main__":
    main()
