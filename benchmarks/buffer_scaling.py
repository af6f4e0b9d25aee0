"""Measure whether a lease gets slower, or the process larger, as the buffer fills.

Lease time is the median time to lease and decode 8 groups of 8 records. The measurements alternate between buffers of
each size, and every lease is released, so that the buffers do not change. Memory is the resident size of a fresh
process that puts, leases and acks full-size records.
"""

import argparse
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from statistics import median

import psutil

from benchmarks import workload
from benchmarks.locations import STORAGES, Locations, open_locations
from benchmarks.measuring import Ratio, print_table
from benchmarks.systems.rollbook_buffer import groups_of
from benchmarks.workload import BATCH_GROUPS, BATCH_RECORDS, GROUP_SIZE
from rollbook import open_buffer
from rollbook.buffer.api import Buffer

STRATEGIES = ("fifo", "random", "lru", "lfu", "priority")
FULL, SMALL = (256, 768), (4, 12)  # prompt tokens and response tokens
TARGET = 1.5
WARM_UP = 3  # These leases are not timed, because a strategy's first lease builds its index.
BULK = 128  # groups in one put or ack while a buffer is being prepared


def fill(buffer: Buffer, records: int, tokens: tuple[int, int]) -> None:
    groups = itertools.chain.from_iterable(map(groups_of, workload.batches(0, *tokens)))
    wanted = itertools.islice(groups, records // GROUP_SIZE)
    while bulk := list(itertools.islice(wanted, BULK)):
        buffer.put(bulk)


def use(buffer: Buffer, groups: int) -> None:
    """Mark random groups as used, so that used groups are spread through every strategy's order."""
    for done in range(0, groups, BULK):
        buffer.lease(min(BULK, groups - done), strategy="random", ttl=600).ack()


def lease_seconds(buffers: list[Buffer], strategy: str, max_uses: int, leases: int) -> list[float]:
    times: list[list[float]] = [[] for _ in buffers]
    for _ in range(WARM_UP + leases):
        for buffer, buffer_times in zip(buffers, times, strict=True):
            start = time.perf_counter()
            lease = buffer.lease(BATCH_GROUPS, strategy=strategy, max_uses=max_uses)
            buffer_times.append(time.perf_counter() - start)
            if len(lease.groups) < BATCH_GROUPS:
                raise SystemExit("Too few unused groups are left for a full lease. Raise --sizes or lower --used.")
            lease.release()
    return [median(buffer_times[WARM_UP:]) for buffer_times in times]


def lease_rows(buffers: list[Buffer], state: str, max_uses: int, leases: int) -> Iterator[list[str]]:
    for strategy in STRATEGIES:
        first, *others = seconds = lease_seconds(buffers, strategy, max_uses, leases)
        ratios = [Ratio(strategy, duration / first, at_most=True) for duration in others]
        comparisons = [f"{ratio.value:.2f}x {ratio.against(TARGET)}" for ratio in ratios]
        yield [f"{strategy}, {state}", *(f"{duration * 1e3:.2f}" for duration in seconds), *comparisons]


def show_leases(locations: Locations, storage: str, sizes: list[int], options: argparse.Namespace) -> None:
    tokens = SMALL if options.small or options.million else FULL
    limits = {"capacity": max(sizes), "keep_steps": max(sizes)} if storage == "queue" else {}  # Keep them all.
    print(
        f"\n{storage}: milliseconds per lease, by records stored; records of {tokens[0]} + {tokens[1]} tokens",
        flush=True,
    )
    with ExitStack() as stack:
        addresses = [stack.enter_context(locations.new(storage)).address for _ in sizes]
        buffers = [stack.enter_context(open_buffer(address, **limits)) for address in addresses]
        for buffer, size in zip(buffers, sizes, strict=True):
            fill(buffer, size, tokens)
        rows = list(lease_rows(buffers, "all unused", 1, options.leases))
        for buffer, size in zip(buffers, sizes, strict=True):
            use(buffer, int(size // GROUP_SIZE * options.used))
        rows += lease_rows(buffers, f"{options.used:.0%} used up", 1, options.leases)
        rows += lease_rows(buffers, f"{options.used:.0%} used once of twice", 2, options.leases)
    print_table(("", *(f"{size:,}" for size in sizes), *(f"ratio at {size:,}" for size in sizes[1:])), rows)


def resident_bytes(address: str, sizes: list[int]) -> list[int]:
    source, stored, resident = workload.batches(0), 0, []
    with open_buffer(address) as buffer:
        for size in sizes:
            batches = range(stored, size, BATCH_RECORDS)
            for _ in batches:
                buffer.put(groups_of(next(source)))
            for _ in batches:
                buffer.lease(BATCH_GROUPS).ack()
            stored += len(batches) * BATCH_RECORDS
            resident.append(psutil.Process().memory_info().rss)
    return resident


def show_memory(locations: Locations, storages: list[str], sizes: list[int]) -> None:
    print("\nResident MB, by full-size records stored and read", flush=True)
    rows = []
    for storage in storages:
        with locations.new(storage) as location, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            resident = pool.submit(resident_bytes, location.address, sizes).result()
            byte_counts = [*resident, resident[-1] - resident[0], location.size()]
            rows.append([storage, *(f"{count / 1e6:,.1f}" for count in byte_counts)])
    print_table(("", *(f"{size:,}" for size in sizes), "growth", "MB on disk"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storages", nargs="*", choices=STORAGES, default=["sqlite"], help="storages to time")
    parser.add_argument(
        "--memory", nargs="*", choices=STORAGES, default=["sqlite", "file"], help="storages to measure memory on"
    )
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000], help="records stored")
    parser.add_argument("--million", action="store_true", help="also time leases at 1,000,000 records; implies --small")
    parser.add_argument("--small", action="store_true", help="time leases on tiny records, where the search dominates")
    parser.add_argument("--used", type=float, default=0.9, help="the fraction of groups that are used")
    parser.add_argument("--leases", type=int, default=100, help="leases timed per result")
    options = parser.parse_args()

    sizes = sorted(options.sizes)
    with open_locations(options.storages + options.memory) as locations:
        for storage in options.storages:
            show_leases(locations, storage, [*sizes, 1_000_000] if options.million else sizes, options)
        if options.memory:
            show_memory(locations, options.memory, sizes)


if __name__ == "__main__":
    main()
