"""Experiences a second, written and then read: Rollbook's storages beside Trinity-RFT's and straw-queue.

A batch is 8 groups of 8 records. A record has 256 + 768 tokens, logprobs and 4 KB of text, and a group shares its
prompt. In a round, each buffer in turn gets the same records in a fresh place. Starting up, connecting and building
the records are not timed; encoding, syncing to disk, decoding and marking as used are.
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
from benchmarks.measuring import ROOT, Ratio, print_ratios, print_table
from benchmarks.places import STORAGES, open_places
from benchmarks.workload import BATCH_RECORDS


class Contender(NamedTuple):
    system: str
    storage: str


Rounds = list[dict[str, float]]  # records a second for `write`, `read` and `both`, and `bytes` a record

SIDES = {"Rollbook": "rollbook_buffer", "Trinity-RFT": "trinity_buffer", "straw-queue": "straw_buffer"}
STRAW = Contender("straw-queue", "folder")
AGAINST_TRINITY = {"sqlite": (12, 20), "postgresql": (7, 10)}  # must, aim
AGAINST_STRAW = (1, 2)


def start(python: Path, system: str) -> subprocess.Popen[str]:
    command = [python, "-m", f"benchmarks.sides.{SIDES[system]}"]
    env = os.environ | {"RAY_ENABLE_AUTO_CONNECT": "0"}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def answer(side: subprocess.Popen[str]) -> dict[str, float]:
    if not (line := side.stdout.readline()):
        raise SystemExit(f"{side.args[-1]} failed; its error is above.")
    return json.loads(line)


def measure(contenders: list[Contender], peers_python: Path, rounds: int, batches: int) -> dict[Contender, Rounds]:
    results: dict[Contender, Rounds] = {contender: [] for contender in contenders}
    records = batches * BATCH_RECORDS
    with open_places([each.storage for each in contenders]) as places, ExitStack() as stack:
        sides = {}
        for system in {each.system for each in contenders}:
            sides[system] = stack.enter_context(start(sys.executable if system == "Rollbook" else peers_python, system))
        for side in sides.values():
            answer(side)
        for seed in range(rounds):
            print(f"round {seed + 1} of {rounds}", flush=True)
            turn = seed % len(contenders)
            for contender in contenders[turn:] + contenders[:turn]:
                side = sides[contender.system]
                with places.new(contender.storage) as place:
                    os.sync()  # so that nobody pays for the writes of the one before
                    print(json.dumps([place.address, seed, batches]), file=side.stdin, flush=True)
                    seconds = answer(side)
                    seconds["both"] = sum(seconds.values())
                    rates = {phase: records / each for phase, each in seconds.items()}
                    results[contender].append(rates | {"bytes": place.size() / (records + BATCH_RECORDS)})
    return results


def row(contender: Contender, rounds: Rounds) -> list[str]:
    write, read, both, size = ([each[key] for each in rounds] for key in ("write", "read", "both", "bytes"))
    rates = [f"{median(each):,.0f}" for each in (write, read, both)]
    stored = f"{median(size):,.0f}" if any(size) else "in memory"
    return [", ".join(contender), *rates, f"{min(both):,.0f}-{max(both):,.0f}", stored]


def ratios(results: dict[Contender, Rounds]) -> list[Ratio]:
    rates = {contender: median(each["both"] for each in rounds) for contender, rounds in results.items()}
    ours = {storage: rate for (system, storage), rate in rates.items() if system == "Rollbook" and storage != "queue"}
    found = [
        Ratio(f"{storage} against Trinity-RFT's", ours[storage] / rate, *AGAINST_TRINITY[storage])
        for (system, storage), rate in rates.items()
        if system == "Trinity-RFT"
    ]
    if ours and STRAW in rates:
        best = max(ours, key=ours.__getitem__)
        found.append(Ratio(f"best durable ({best}) against straw-queue", ours[best] / rates[STRAW], *AGAINST_STRAW))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=100, help=f"in a round, of {BATCH_RECORDS} records each")
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=STORAGES)
    parser.add_argument("--peers-python", type=Path, help=f"default: that of {peers.FOLDER.name}, made on first use")
    parser.add_argument("--no-peers", action="store_true", help="measure Rollbook alone")
    options = parser.parse_args()

    contenders, python = [Contender("Rollbook", storage) for storage in options.storages], Path(sys.executable)
    if not options.no_peers:
        contenders += [Contender("Trinity-RFT", storage) for storage in options.storages if storage in AGAINST_TRINITY]
        contenders.append(STRAW)
        python = (options.peers_python or peers.python()).absolute()
    results = measure(contenders, python, options.rounds, options.batches)

    print(
        f"\nExperiences a second; medians of {options.rounds} round(s) of {options.batches * BATCH_RECORDS:,} records"
    )
    print_table(
        ("", "write", "read", "round trip", "range", "bytes a record"), [row(*each) for each in results.items()]
    )
    print_ratios(ratios(results))


if __name__ == "__main__":
    main()
