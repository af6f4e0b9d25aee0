"""The doorbell, the GPU lock of colocated workers, and the engines' metrics."""

import asyncio
import time
import uuid

import pytest

from rollbook.config import load_config
from rollbook.coordinator import engine_metrics
from rollbook.coordinator.doorbell import Doorbell, ring
from rollbook.sync.colocation import ExplorerGpuLock, TrainerGpuLock


def test_a_ring_ends_one_wait_even_if_it_came_first():
    doorbell, began = Doorbell(worker_id := uuid.uuid4().hex), time.monotonic()
    ring([uuid.uuid4().hex, *[worker_id] * 1000])
    doorbell.sleep(30)

    async def wait_for_a_ring():
        asyncio.get_running_loop().call_later(0.01, ring, [worker_id])
        await doorbell.interrupt(asyncio.sleep(30))

    asyncio.run(wait_for_a_ring())
    rung = time.monotonic()
    doorbell.sleep(0.05)
    assert rung - began < 10 and time.monotonic() - rung >= 0.05


def test_an_engine_sleeps_through_any_number_of_steps_and_wakes_once_for_all_who_need_it(project):
    config, calls = load_config(project.config, ["sync.take_turns=true"]), []
    config.run_dir.mkdir()

    class Engine:
        async def sleep(self):
            calls.append("sleep")

        async def wake(self):
            await asyncio.sleep(0.01)
            calls.append("wake")

    async def scenario(explorer, trainer):
        await explorer.take()
        for _ in range(3):
            await explorer.give_up(Engine())
            with trainer.take():
                calls.append("step")
        with trainer.take():
            waiting = asyncio.gather(explorer.take(), explorer.take())
            await asyncio.sleep(0.05)
            calls.append("step")
        await waiting

    asyncio.run(scenario(ExplorerGpuLock(config), TrainerGpuLock(config)))
    assert calls == ["sleep", *["step"] * 4, "wake"]


@pytest.mark.parametrize("storage", ["sqlite"])
def test_a_step_gets_what_every_engine_did_since_the_step_before(buffer):
    write = buffer._storage.write
    write(engine_metrics.add, "a", {"seconds": 1, "tokens": 100, "preemptions": 1, "peak_memory_bytes": 3e9})
    write(engine_metrics.add, "a", {"seconds": 3, "tokens": 700, "preemptions": 2, "peak_memory_bytes": 2e9})
    write(engine_metrics.add, "b", {"seconds": 2, "tokens": 100})
    assert write(engine_metrics.take) == {
        "time/generate": 4,
        "rollout/tokens_per_second": 200 + 50,
        "rollout/preemptions": 3,
        "memory/explorer_peak_gb": 3,
    }
    assert write(engine_metrics.take) == {}
