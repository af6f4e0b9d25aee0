"""After a reboot, the workers that the buffer still lists do not keep new ones out."""

import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from rollbook import RollbookError
from rollbook.buffer import schema
from rollbook.buffer.storages import connect
from rollbook.coordinator import workers


def test_a_trainer_from_before_the_boot_is_dead_even_if_its_pid_and_start_time_recur(tmp_path):
    """A service that starts at boot gets much the same process ids at much the same times, every time."""
    old = workers.Identity.of_this_process("old", "trainer")
    with closing(connect(f"sqlite:///{tmp_path}/book.db")) as storage:

        def register_after_heartbeat_at(heartbeat):
            storage.write(lambda db: db.execute(schema.workers.update().values(heartbeat=heartbeat)))
            storage.write(workers.register, replace(old, id="new"), {})

        storage.write(workers.register, old, {})
        with pytest.raises(RollbookError, match="already has a trainer"):
            register_after_heartbeat_at((psutil.boot_time() + time.time()) / 2)
        register_after_heartbeat_at(psutil.boot_time() - 10)
        assert [row.id for row in storage.read(workers.list_workers)] == ["new"]


def test_a_running_trainer_stays_when_the_clock_jumps_ahead_by_more_than_the_uptime(tmp_path):
    """A machine may boot with a wrong clock, and correct it after the run has started."""
    trainer = workers.Identity.of_this_process("trainer", "trainer")
    with closing(connect(f"sqlite:///{tmp_path}/book.db")) as storage:
        storage.write(workers.register, trainer, {})
        storage.write(lambda db: db.execute(schema.workers.update().values(heartbeat=psutil.boot_time() - 10)))
        assert [row.id for row in storage.write(workers.remove_dead)] == ["trainer"]
