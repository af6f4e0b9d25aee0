"""Four writers and four readers share 10,000 groups of uneven size, and are killed at random."""

import collections
import multiprocessing
import random
import time
from pathlib import Path

import pytest

from rollbook import LeaseLost, open_buffer
from tests.project import forks
from tests.records import column, group

GROUPS, WRITERS, BATCH = 10_000, 4, 10


def numbered(number):
    return group(number, range(1 + number % 7), response_tokens=range(number, number + 1 + number % 50))


def write(url, index, journal):
    """Resume after the last put that returned, so that a put which returned but was lost is never repeated."""
    done = int(Path(journal).read_text().split()[-1])
    with open_buffer(url) as buffer, open(journal, "a", buffering=1) as log:
        for start in range(done, GROUPS // WRITERS, BATCH):
            buffer.put(numbered(WRITERS * n + index) for n in range(start, start + BATCH))
            log.write(f"{start + BATCH}\n")
            time.sleep(0.02)


def read(url, index, journal):
    with open_buffer(url) as buffer, open(journal, "a", buffering=1) as log:
        while True:
            lease = buffer.lease(8, strategy=["fifo", "random", "lfu", "priority"][index], ttl=1, timeout=0.1)
            assert all(leased == numbered(int(leased.id)) for leased in lease.groups)
            try:
                lease.ack(step=1)
            except LeaseLost:
                continue
            log.write("".join(f"{leased.id}\n" for leased in lease.groups))


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["sqlite", "file", "postgresql"])
def test_no_group_is_lost_acked_twice_or_split(url, tmp_path):
    def start(role, index):
        process = forks.Process(target=role, args=(url, index, tmp_path / f"{role.__name__}{index}"), daemon=True)
        process.start()
        return process

    for index in range(WRITERS):
        (tmp_path / f"write{index}").write_text("0\n")
    processes = {(role, index): start(role, index) for role in (write, read) for index in range(4)}
    rng, kills, deadline = random.Random(0), 0, time.monotonic() + 300
    try:
        with open_buffer(url) as buffer:
            trained = "SELECT count(DISTINCT group_id) FROM experiences WHERE status = 'trained'"
            while any(p.exitcode != 0 for (role, _), p in processes.items() if role is write) or (
                column(buffer, trained) != [GROUPS]
            ):
                assert time.monotonic() < deadline
                time.sleep(rng.uniform(0, 0.3 + kills / 100))  # Kills get rarer, so that a busy machine finishes.
                victim = processes[key := rng.choice(list(processes))]
                kills += victim.is_alive()
                victim.kill()
                victim.join()
                assert victim.exitcode in (0, -9)
                processes[key] = start(*key) if victim.exitcode else victim
            logged = collections.Counter(column(buffer, "SELECT group_id FROM training_log"))
            assert column(buffer, "SELECT DISTINCT use_count FROM experiences") == [1]
    finally:
        for process in multiprocessing.active_children():
            process.kill()
    assert kills >= 20
    assert logged == {str(number): 1 + number % 7 for number in range(GROUPS)}
    acked = [name for path in tmp_path.glob("read?") for name in path.read_text().split()]
    assert len(acked) == len(set(acked)) >= GROUPS - 8 * kills
