"""The shortcuts of a reservation give the same answers as counting everything."""

import math
import random
import subprocess
import sys
from contextlib import closing

import sqlalchemy as sa

from rollbook.buffer import liveness, write
from rollbook.buffer.effects import Entry
from rollbook.buffer.schema import CONSUMED, acks, claims, groups
from rollbook.buffer.storages import connect
from rollbook.coordinator import flow_control, rollout_scheduler, run_state, workers
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.rollout_scheduler import FinishedTask, reserve_tasks
from tests.project import until
from tests.records import group

LIMITS = RunLimits(10**6, 6, max_staleness=1)


def join(storage, name):
    storage.write(workers.register, workers.Identity(name, "explorer", "elsewhere", 1, 0), {})


def expected_holding(db, name, version, free_slots):
    """Apply the rule of flow control to whole tables."""
    last_step, rows = run_state.last_step(db), db.execute(sa.select(claims)).all()
    needed = max(0, version + 2 - last_step) * LIMITS.groups_per_step
    fresh = [row.worker for row in rows if row.worker and row.policy_version >= last_step - 1]
    missing = needed - len(fresh) - write.count_waiting(db, 10**6)
    share_left = math.ceil(needed / len(workers.list_workers(db))) - fresh.count(name)
    return sum(row.worker == name for row in rows) + max(0, min(free_slots, missing, share_left))


def take_step(db):
    db.execute(groups.update().values(state=CONSUMED, use_count=1))
    db.execute(acks.insert().values(step=run_state.last_step(db) + 1, lease="trainer", created_at=0))


def test_an_explorer_gets_exactly_what_flow_control_allows(url):
    rng, held = random.Random(0), {name: [] for name in "abc"}
    with closing(connect(url)) as storage:
        for name in held:
            join(storage, name)
        for _ in range(250):
            name, action = rng.choice("abc"), rng.random()
            if action < 0.55:
                version, free_slots = max(0, storage.read(run_state.last_step) - rng.randrange(3)), rng.randrange(5)
                expected = storage.read(expected_holding, name, version, free_slots)
                held[name] = storage.write(reserve_tasks, name, LIMITS, version, free_slots, durable=False).held
                assert len(held[name]) == expected
                assert len({claim for of_one in held.values() for claim in of_one}) == sum(map(len, held.values()))
            elif action < 0.85 and held[name]:
                claim = held[name].pop()
                entry = Entry(write.GroupInsert(group(claim.task_number))) if rng.random() < 0.7 else None
                storage.write(rollout_scheduler.store_rollouts, [FinishedTask(claim, entry)], LIMITS, durable=False)
            elif action > 0.94:
                storage.write(take_step, durable=False)
            elif action > 0.85:
                storage.write(workers.unregister, name, durable=False)
                join(storage, name)
                held[name] = []


def test_a_large_backlog_is_counted_in_full(url):
    backlog = flow_control.SMALL_BACKLOG + 2
    with closing(connect(url)) as storage:
        join(storage, "a")
        storage.write(write.put, [write.GroupInsert(group(number)) for number in range(backlog)])
        limits = RunLimits(10**6, 6, capacity=backlog + 3)
        assert len(storage.write(reserve_tasks, "a", limits, 0, 10).held) == 3


def test_the_tasks_of_silent_killed_and_zombie_explorers_are_taken_over(url):
    limits = RunLimits(10**6, 10**3, max_staleness=1)

    def fall_silent(db):
        table = liveness.workers
        db.execute(table.update().where(table.c.id == "silent").values(heartbeat=table.c.heartbeat - 61))

    def reserve(name):
        return [claim.task_number for claim in storage.write(reserve_tasks, name, limits, 0, 1).held]

    with closing(connect(url)) as storage:
        killed, zombie = (
            subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) for _ in "12"
        )
        with killed, zombie:
            for name, process in (("killed", killed), ("zombie", zombie)):
                start = liveness.process_start(process.pid)
                identity = workers.Identity(name, "explorer", liveness.this_host(), process.pid, start)
                storage.write(workers.register, identity, {})
            join(storage, "silent")
            join(storage, "heir")
            assert list(map(reserve, ("killed", "zombie", "silent", "heir"))) == [[0], [1], [2], [3]]
            killed.kill()
            killed.wait()
            assert reserve("heir") == [0, 3]
            zombie.kill()
            until(lambda: liveness.process_start(zombie.pid) is None)
            assert reserve("heir") == [0, 1, 3]
            storage.write(fall_silent)
            assert reserve("heir") == [0, 1, 2, 3]
            assert reserve("silent") == []
