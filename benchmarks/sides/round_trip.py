"""The one timing loop that every buffer goes through, in a process that stays up between rounds."""

import gc
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, Protocol

import numpy as np

from benchmarks import workload


class Side(Protocol):
    def build(self, batch: workload.Batch) -> Any:
        """A batch in the system's own types. Not timed."""

    def write(self, built: Any) -> None:
        """Store a batch. Unless the buffer is in memory, it is durable on return."""

    def read(self) -> list[Any]:
        """Take a batch, decode every field of its records, and mark it as used."""

    def sample(self, record: Any) -> workload.Sample:
        """The plain form of a record that was read. Not timed."""

    def close(self) -> None: ...


def round_trip(side: Side, seed: int, batches: int) -> dict[str, float]:
    """Seconds to write all batches, and then to read them all. One more batch goes first, to warm up and as a check."""
    source = workload.batches(seed)
    _check(side, next(source))
    built = [side.build(batch) for batch in itertools.islice(source, batches)]
    gc.collect()
    gc.freeze()  # or a side that imports torch pays for walking its modules in every full collection
    start = time.perf_counter()
    for batch in built:
        side.write(batch)
    written = time.perf_counter()
    count = sum(len(side.read()) for _ in built)
    end = time.perf_counter()
    gc.unfreeze()
    if count != batches * workload.BATCH_RECORDS:
        raise RuntimeError(f"{batches * workload.BATCH_RECORDS} records were written, but {count} were read")
    return {"write": written - start, "read": end - written}


def serve(open_side: Callable[[str], Side]) -> None:
    """Say that start-up is over, then answer each line of input, `[address, seed, batches]`, with a round's times."""
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # what a library prints is no answer
        print("{}", file=answers, flush=True)
        for line in sys.stdin:
            address, seed, batches = json.loads(line)
            with closing(open_side(address)) as side:
                seconds = round_trip(side, seed, batches)
            print(json.dumps(seconds), file=answers, flush=True)


def _check(side: Side, batch: workload.Batch) -> None:
    side.write(side.build(batch))
    found = {sample[:2]: sample for sample in map(side.sample, side.read())}
    for sample in itertools.chain(*batch):
        if not all(map(np.array_equal, sample, found[sample[:2]])):
            raise RuntimeError(f"record {sample.member} of {sample.task_id} was not read as it was written")
