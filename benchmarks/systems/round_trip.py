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


class System(Protocol):
    def build(self, batch: workload.Batch) -> Any:
        """Convert a batch to the system's own types. This is not timed."""

    def write(self, built: Any) -> None:
        """Store a batch. Unless the buffer is in memory, it is durable on return."""

    def read(self) -> list[Any]:
        """Take a batch, decode every field of its records, and mark it as used."""

    def sample(self, record: Any) -> workload.Sample:
        """Convert a record that was read back to a `Sample`. This is not timed."""

    def close(self) -> None: ...


def round_trip(system: System, seed: int, batches: int) -> dict[str, float]:
    """Return the seconds to write all batches and to read them back. An untimed batch first warms up and is checked."""
    source = workload.batches(seed)
    _check(system, next(source))
    built = [system.build(batch) for batch in itertools.islice(source, batches)]
    gc.collect()
    gc.freeze()  # Otherwise every full collection would walk torch's modules, in the systems that import it.
    start = time.perf_counter()
    for batch in built:
        system.write(batch)
    written = time.perf_counter()
    count = sum(len(system.read()) for _ in built)
    end = time.perf_counter()
    gc.unfreeze()
    if count != batches * workload.BATCH_RECORDS:
        raise RuntimeError(f"{batches * workload.BATCH_RECORDS} records were written, but {count} were read")
    return {"write": written - start, "read": end - written}


def serve(open_system: Callable[[str], System]) -> None:
    """Report that start-up is over, then answer each input line, `[address, seed, batches]`, with a round's times."""
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # This keeps what libraries print out of the results.
        print("{}", file=results, flush=True)
        for line in sys.stdin:
            address, seed, batches = json.loads(line)
            with closing(open_system(address)) as system:
                seconds = round_trip(system, seed, batches)
            print(json.dumps(seconds), file=results, flush=True)


def _check(system: System, batch: workload.Batch) -> None:
    system.write(system.build(batch))
    read_back = {sample[:2]: sample for sample in map(system.sample, system.read())}
    for sample in itertools.chain(*batch):
        if not all(map(np.array_equal, sample, read_back[sample[:2]])):
            raise RuntimeError(f"record {sample.member} of {sample.task_id} was not read as it was written")
