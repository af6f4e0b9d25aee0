"""Measure the time and memory of `status`, `doctor` and the viewer's pages on a run of a million records.

The run is synthetic, and is stored by the buffer's own transactions. It has groups of 8 full-size records, 4 groups and
20 metrics per step, and some truncated responses, dropped groups and evaluations. A command is timed as a whole
process, and a page as the requests that it makes. Each time is the median of five, except that `doctor` runs once. The
disk cache is warm.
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
from benchmarks.locations import open_locations
from benchmarks.measuring import ROOT, print_table, scratch
from benchmarks.systems.rollbook_buffer import groups_of
from benchmarks.workload import GROUP_SIZE
from rollbook import Group
from rollbook.analysis.status import status
from rollbook.buffer import leases, schema, write
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.storages.database import Database
from rollbook.config import load_config
from rollbook.coordinator import run_state
from rollbook.experience import MAX_GROUP_RECORDS
from rollbook.launcher import run_dir

GROUPS_PER_STEP = 4
TASKS = 5_000
EVALUATE_EVERY = 1_000  # the steps between evaluations, which have 50 tasks
REPEATS = 5
METRICS = (
    *(f"rollout/{name}" for name in ("reward", "truncated", "response_tokens", "entropy")),
    *(f"train/{name}" for name in ("loss", "grad_norm", "learning_rate", "tokens", "logprob_gap", "staleness")),
    *(f"train/{name}" for name in ("clipped", "importance_weight", "importance_capped", "kl")),
    *("buffer/waiting", "time/step", "time/train", "time/publish", "time/generate", "time/load_weights"),
)
COMMAND = [sys.executable, "-m", "rollbook.cli"]


def make_insert(group: Group, number: int, step: int, rng: random.Random) -> write.GroupInsert:
    """Prepare a group for storing. One response in ten is truncated, and one group in twenty is dropped."""
    epoch, row = divmod(number, TASKS)
    records = []
    for member, record in enumerate(group.experiences):
        ending = {"finish_reason": "length", "stop_reason": "max_response_tokens"} if rng.random() < 0.1 else {}
        names = {"task_id": f"train:{row}", "episode_id": f"train:{row}:{epoch}/{member}"}
        records.append(record.replace(policy_version=step - 1, **names, **ending))
    group_dropped_by = "drop_equal_rewards" if rng.random() < 0.05 else None
    reasons = [group_dropped_by or record.truncate_status for record in records]
    filter_result = FilterResult(
        records, reasons, group_dropped_by, 0.0, {"episodes": GROUP_SIZE, "judged": GROUP_SIZE}, "benchmark"
    )
    return write.GroupInsert(Group(id=f"train:{row}:{epoch}", experiences=records), filter_result, False, number, 0)


def commit_step(db: Database, step: int, inserts: list[write.GroupInsert], rng: random.Random) -> None:
    stored = zip(write.put(db, inserts) or (), inserts, strict=True)
    kept = {
        group_pk: insert.filter_result.dropped_by
        for group_pk, insert in stored
        if insert.filter_result and not insert.filter_result.group_dropped_by
    }
    ids = [
        group_pk * MAX_GROUP_RECORDS + position
        for group_pk, reasons in kept.items()
        for position, reason in enumerate(reasons)
        if not reason
    ]
    leases.hold(db, list(kept), "benchmark", 60)
    leases.ack(db, leases.Ack("benchmark", list(kept), ids, 1, step, [rng.gauss(0, 1) for _ in ids]))
    draws = [
        {
            "number": insert.task_number,
            "task_id": insert.group.experiences[0].task_id,
            "policy_version": step - 1,
            "rewards": json.dumps([record.reward for record in insert.group.experiences]),
            "mean_reward": 0.5,
        }
        for insert in inserts
    ]
    db.upsert(schema.task_draws, draws)
    run_state.put_metrics(db, step, {name: rng.random() for name in METRICS})


def fill(run: Path, url: str | None, records: int) -> None:
    config = load_config(ROOT / "configs/quickstart.yaml", [f"run_dir={run}", f"buffer.url={url or 'null'}"])
    run_dir.make_folder(config)
    groups, rng = itertools.chain.from_iterable(map(groups_of, workload.batches(0))), random.Random(0)
    held_out = [group.experiences[0] for group in itertools.islice(groups, 50)]
    with run_dir.open_empty(config) as storage:
        for step in range(1, records // (GROUP_SIZE * GROUPS_PER_STEP) + 1):
            numbers = range((step - 1) * GROUPS_PER_STEP, step * GROUPS_PER_STEP)
            inserts = [make_insert(next(groups), number, step, rng) for number in numbers]
            storage.write(commit_step, step, inserts, rng, durable=False)
            if step % EVALUATE_EVERY == 1:
                eval_records = [
                    record.replace(task_id=f"eval:{row}", policy_version=step) for row, record in enumerate(held_out)
                ]
                scored = [Group(id=f"{record.task_id}@{step}", experiences=[record]) for record in eval_records]
                storage.write(write.put, [write.GroupInsert(group, evaluation=True) for group in scored])
    run_dir.write_config(config)


def peak_megabytes(process: subprocess.Popen[str]) -> str:
    """Wait for a process and return its peak memory, which excludes a database server's.

    The peak is never below this process's memory at the fork.
    """
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    return f"{usage.ru_maxrss / 1e3:.0f}"


def timed(name: str, action: Callable[[], str], target: float, repeats: int = REPEATS) -> list[str]:
    times = []
    for _ in range(repeats):
        start, memory = time.perf_counter(), action()
        times.append(time.perf_counter() - start)
    outcome = "met" if median(times) <= target else "MISSED"
    return [name, f"{median(times):.2f}", f"{max(times):.2f}", f"{target:g} s {outcome}", memory]


def command(*arguments: str) -> str:
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output, memory = process.stdout.read(), peak_megabytes(process)
    if process.returncode > 1 or not output:
        raise SystemExit(f"rollbook {arguments[0]} failed.")
    return memory


def refresh(run: Path) -> str:
    """Do the work of `rollbook status`, without its imports."""
    with run_dir.open_readonly(str(run)) as storage:
        storage.read(status)
    return ""


def pages(run: Path) -> Iterator[list[str]]:
    def request(route: str, body: object = None, **parameters: str) -> str:
        data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        with opener.open(
            urllib.request.Request(f"{address}api/{route}?{urlencode(parameters)}", data, headers)
        ) as response:
            response.read()
        return ""

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*COMMAND, "view", str(run), "--port", "0"], stdout=subprocess.PIPE, text=True) as viewer:
        try:
            assert viewer.stdout
            address = viewer.stdout.readline().split()[1]
            newest = "SELECT * FROM experiences ORDER BY id DESC LIMIT 500"
            for name, action in {
                "overview": lambda: request("overview"),
                "groups": lambda: request("groups"),
                "groups, truncated": lambda: request("groups", kind="truncated"),
                "groups, one page of a search with no match": lambda: request("groups", text="nowhere to be found"),
                "groups of one early step": lambda: request("groups", min_step="2", max_step="2"),
                "groups, one part of sorting by reward": lambda: request("groups", sort="reward"),
                "groups, one part of sorting by advantage": lambda: request("groups", sort="-advantage", min_step="1"),
                "a group": lambda: request("group", id="train:7:0"),
                "a task": lambda: request("task", id="train:7") + request("task_groups", id="train:7"),
                "tasks": lambda: request("difficulty"),
                "served": lambda: request("served"),
                "compare, the run with itself": lambda: request("compare", first=str(run), second=str(run)),
                "SQL, a download of 500 rows": lambda: request("download", {"query": newest}, format="csv"),
                "SQL, 500 rows": lambda: request("sql", {"query": newest}),
                "doctor, while it runs": lambda: request("doctor"),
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
    parser.add_argument("--records", type=int, default=1_000_000, help="a record takes about 10 kB of disk")
    parser.add_argument("--storage", choices=("sqlite", "file", "postgresql"), default="sqlite")
    parser.add_argument("--run", type=Path, help="measure the run that `fill` has made in this folder")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if not (run := options.run):
            location = stack.enter_context(stack.enter_context(open_locations([options.storage])).new(options.storage))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # See `peak_megabytes`.
                run = stack.enter_context(scratch())
                pool.submit(fill, run, location.address, options.records).result()
        measure(run)


if __name__ == "__main__":
    main()
