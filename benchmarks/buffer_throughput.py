"""Compare the records per second that Rollbook's storages, Trinity-RFT's and straw-queue write and then read.

A batch is 8 groups of 8 records. A record has 256 + 768 tokens, logprobs and 4 KB of text, and a group shares its
prompt. In each round, every system gets the same records and an empty buffer. The time covers encoding, syncing to
disk, decoding and marking records as used. It excludes starting up, connecting and building the records.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import peers
from benchmarks.locations import STORAGES, open_locations
from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table
from benchmarks.workload import BATCH_RECORDS


class Contender(NamedTuple):
    system: str
    storage: str


Rounds = list[dict[str, float]]  # records per second for `write`, `read` and `both`, and `bytes` per record

MODULES = {"Rollbook": "rollbook_buffer", "Trinity-RFT": "trinity_buffer", "straw-queue": "straw_buffer"}
STRAW = Contender("straw-queue", "folder")
AGAINST_TRINITY = {"sqlite": (12, 20), "postgresql": (7, 10)}  # the target and the stretch goal
AGAINST_STRAW = (1, 2)


def start(python: Path, system: str) -> subprocess.Popen[str]:
    command = [python, "-m", f"benchmarks.systems.{MODULES[system]}"]
    env = os.environ | {"RAY_ENABLE_AUTO_CONNECT": "0"}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def read_result(process: subprocess.Popen[str]) -> dict[str, float]:
    if not (line := process.stdout.readline()):
        raise SystemExit(f"{process.args[-1]} failed; its error is above.")
    return json.loads(line)


def measure(contenders: list[Contender], peers_python: Path, rounds: int, batches: int) -> dict[Contender, Rounds]:
    results: dict[Contender, Rounds] = {contender: [] for contender in contenders}
    records = batches * BATCH_RECORDS
    with open_locations([contender.storage for contender in contenders]) as locations, ExitStack() as stack:
        processes = {}
        for system in {contender.system for contender in contenders}:
            processes[system] = stack.enter_context(
                start(sys.executable if system == "Rollbook" else peers_python, system)
            )
        for process in processes.values():
            read_result(process)
        for seed in range(rounds):
            print(f"round {seed + 1} of {rounds}", flush=True)
            first = seed % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                process = processes[contender.system]
                with locations.new(contender.storage) as location:
                    os.sync()  # No system should pay for flushing the previous one's writes.
                    print(json.dumps([location.address, seed, batches]), file=process.stdin, flush=True)
                    seconds = read_result(process)
                    seconds["both"] = sum(seconds.values())
                    rates = {phase: records / duration for phase, duration in seconds.items()}
                    results[contender].append(rates | {"bytes": location.size() / (records + BATCH_RECORDS)})
    return results


def row(contender: Contender, rounds: Rounds) -> list[str]:
    write, read, both, size = ([result[key] for result in rounds] for key in ("write", "read", "both", "bytes"))
    rates = [f"{median(values):,.0f}" for values in (write, read, both)]
    stored = f"{median(size):,.0f}" if any(size) else "in memory"
    return [", ".join(contender), *rates, f"{min(both):,.0f}-{max(both):,.0f}", stored]


def ratios(results: dict[Contender, Rounds]) -> list[Ratio]:
    rates = {contender: median(result["both"] for result in rounds) for contender, rounds in results.items()}
    durable_rates = {
        storage: rate for (system, storage), rate in rates.items() if system == "Rollbook" and storage != "queue"
    }
    comparisons = [
        Ratio(f"{storage} against Trinity-RFT's", durable_rates[storage] / rate, *AGAINST_TRINITY[storage])
        for (system, storage), rate in rates.items()
        if system == "Trinity-RFT"
    ]
    if durable_rates and STRAW in rates:
        best = max(durable_rates, key=durable_rates.__getitem__)
        comparisons.append(
            Ratio(f"best durable ({best}) against straw-queue", durable_rates[best] / rates[STRAW], *AGAINST_STRAW)
        )
    return comparisons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=100, help=f"batches of {BATCH_RECORDS} records per round")
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=STORAGES)
    parser.add_argument("--peers-python", type=Path, help=f"default: {peers.FOLDER.name}, created on first use")
    parser.add_argument("--no-peers", action="store_true", help="measure Rollbook alone")
    options = parser.parse_args()

    contenders, python = [Contender("Rollbook", storage) for storage in options.storages], Path(sys.executable)
    if not options.no_peers:
        contenders += [Contender("Trinity-RFT", storage) for storage in options.storages if storage in AGAINST_TRINITY]
        contenders.append(STRAW)
        python = (options.peers_python or peers.python()).absolute()
    results = measure(contenders, python, options.rounds, options.batches)

    print(f"\nRecords per second; medians of {options.rounds} round(s) of {options.batches * BATCH_RECORDS:,} records")
    print_table(
        ("", "write", "read", "round trip", "range", "bytes per record"),
        [row(contender, rounds) for contender, rounds in results.items()],
    )
    print_ratios(ratios(results))


if __name__ == "__main__":
    main()
