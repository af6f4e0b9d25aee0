"""How soon `status`, `doctor` and the viewer's pages answer on a run of a million records, and in how much memory.

The run is made up, and stored by the buffer's own transactions: groups of 8 full-size records, 4 groups a step, with
cut-offs, drops, evaluations and 16 metrics a step. Commands are timed as whole processes, and pages as the requests
that they make. Each figure is the median of five, but for `doctor`, which runs once. The disk's cache is warm.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

from benchmarks import workload
from benchmarks.measuring import ROOT, print_table, scratch
from benchmarks.places import open_places
from benchmarks.sides.rollbook_buffer import groups_of
from benchmarks.workload import GROUP_SIZE
from rollbook import Group
from rollbook.analysis.status import status
from rollbook.buffer import leases, write
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.storages.database import Database
from rollbook.config import load_config
from rollbook.coordinator import run_state
from rollbook.experience import MAX_GROUP_RECORDS
from rollbook.launcher import run_dir

GROUPS_PER_STEP = 4
TASKS = 5_000
EVALUATE_EVERY = 1_000  # steps, on 50 tasks
REPEATS = 5
METRICS = (
    *(f"rollout/{name}" for name in ("reward", "truncated", "response_tokens", "entropy")),
    *(f"train/{name}" for name in ("loss", "grad_norm", "learning_rate", "tokens", "logprob_gap", "staleness")),
    *(f"train/{name}" for name in ("clipped", "importance_weight", "importance_capped", "kl")),
    *("buffer/waiting", "time/step"),
)
COMMAND = [sys.executable, "-m", "rollbook.cli"]


def entry(group: Group, number: int, step: int, rng: random.Random) -> write.GroupInsert:
    """One reply in ten is cut off, and one group in twenty is dropped."""
    epoch, row = divmod(number, TASKS)
    records = []
    for member, record in enumerate(group.experiences):
        cut = {"finish_reason": "length", "stop_reason": "max_response_tokens"} if rng.random() < 0.1 else {}
        names = {"task_id": f"train:{row}", "episode_id": f"train:{row}:{epoch}/{member}"}
        records.append(record.replace(policy_version=step - 1, **names, **cut))
    whole = "drop_equal_rewards" if rng.random() < 0.05 else None
    reasons = [whole or record.truncate_status for record in records]
    verdict = FilterResult(records, reasons, whole, 0.0, {"episodes": GROUP_SIZE, "judged": GROUP_SIZE}, "benchmark")
    return write.GroupInsert(Group(id=f"train:{row}:{epoch}", experiences=records), verdict, False, number, 0)


def commit_step(db: Database, step: int, entries: list[write.GroupInsert], rng: random.Random) -> None:
    stored = zip(write.put(db, entries) or (), entries, strict=True)
    kept = {
        seq: own.filter_result.dropped_by
        for seq, own in stored
        if own.filter_result and not own.filter_result.group_dropped_by
    }
    ids = [seq * MAX_GROUP_RECORDS + at for seq, reasons in kept.items() for at, why in enumerate(reasons) if not why]
    leases.hold(db, list(kept), "benchmark", 60)
    leases.ack(db, leases.Ack("benchmark", list(kept), ids, 1, step, [rng.gauss(0, 1) for _ in ids]))
    run_state.put_metrics(db, step, {name: rng.random() for name in METRICS})


def fill(run: Path, url: str | None, records: int) -> None:
    config = load_config(ROOT / "configs/quickstart.yaml", [f"run_dir={run}", f"buffer.url={url or 'null'}"])
    run_dir.make_folder(config)
    groups, rng = itertools.chain.from_iterable(map(groups_of, workload.batches(0))), random.Random(0)
    held_out = [group.experiences[0] for group in itertools.islice(groups, 50)]
    with run_dir.open_empty(config) as storage:
        for step in range(1, records // (GROUP_SIZE * GROUPS_PER_STEP) + 1):
            numbers = range((step - 1) * GROUPS_PER_STEP, step * GROUPS_PER_STEP)
            entries = [entry(next(groups), number, step, rng) for number in numbers]
            storage.write(commit_step, step, entries, rng, durable=False)
            if step % EVALUATE_EVERY == 1:
                own = [each.replace(task_id=f"eval:{row}", policy_version=step) for row, each in enumerate(held_out)]
                scored = [Group(id=f"{record.task_id}@{step}", experiences=[record]) for record in own]
                storage.write(write.put, [write.GroupInsert(group, evaluation=True) for group in scored])
    run_dir.write_config(config)


def peak_megabytes(process: subprocess.Popen[str]) -> str:
    """Wait for a process. Its peak leaves out a database server's, and is never below this process's at the fork."""
    _, ended, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(ended)
    return f"{usage.ru_maxrss / 1e3:.0f}"


def timed(name: str, action: Callable[[], str], target: float, repeats: int = REPEATS) -> list[str]:
    times = []
    for _ in range(repeats):
        start, memory = time.perf_counter(), action()
        times.append(time.perf_counter() - start)
    verdict = "met" if median(times) <= target else "MISSED"
    return [name, f"{median(times):.2f}", f"{max(times):.2f}", f"{target:g} s {verdict}", memory]


def command(*arguments: str) -> str:
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output, memory = process.stdout.read(), peak_megabytes(process)
    if process.returncode > 1 or not output:
        raise SystemExit(f"rollbook {arguments[0]} failed.")
    return memory


def refresh(run: Path) -> str:
    """What `status` does once Python has imported it."""
    with run_dir.open_readonly(str(run)) as storage:
        storage.read(status)
    return ""


def pages(run: Path) -> Iterator[list[str]]:
    def ask(route: str, body: object = None, **parameters: str) -> str:
        data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        with direct.open(urllib.request.Request(f"{address}api/{route}?{urlencode(parameters)}", data, headers)) as got:
            json.load(got)
        return ""

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*COMMAND, "view", str(run), "--port", "0"], stdout=subprocess.PIPE, text=True) as viewer:
        try:
            assert viewer.stdout
            address = viewer.stdout.readline().split()[1]
            newest = "SELECT * FROM experiences ORDER BY id DESC LIMIT 500"
            for name, action in {
                "overview": lambda: ask("overview"),
                "groups": lambda: ask("groups"),
                "groups, cut off": lambda: ask("groups", kind="truncated"),
                "groups, a text that none has: each part": lambda: ask("groups", text="nowhere to be found"),
                "a group": lambda: ask("group", id="train:7:0"),
                "a task": lambda: ask("task", id="train:7"),
                "SQL, 500 rows": lambda: ask("sql", {"query": newest}),
                "doctor, while it works": lambda: ask("doctor"),
            }.items():
                yield timed(f"page: {name}", action, 1)
        finally:
            viewer.terminate()
        yield ["the viewer", "", "", "", peak_megabytes(viewer)]


def measure(run: Path) -> None:
    rows = [
        timed("doctor", lambda: command("doctor", str(run)), 60, repeats=1),
        timed("status", lambda: command("status", str(run)), 1),
        timed("status --watch, each refresh", lambda: refresh(run), 1),
        timed("show", lambda: command("show", str(run), "train:7:0"), 1),
        *pages(run),
    ]
    print_table(("", "seconds", "slowest", "target", "peak MB"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="each takes about 10 kB of disk")
    parser.add_argument("--storage", choices=("sqlite", "file", "postgresql"), default="sqlite")
    parser.add_argument("--run", type=Path, help="measure the run that `fill` has made in this folder")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if not (run := options.run):
            place = stack.enter_context(stack.enter_context(open_places([options.storage])).new(options.storage))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # see `peak_megabytes`
                apart.submit(fill, run := stack.enter_context(scratch()), place.address, options.records).result()
        measure(run)


if __name__ == "__main__":
    main()
