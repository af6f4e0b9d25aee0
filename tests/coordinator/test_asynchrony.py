"""Runs in which the trainer and the explorers go at their own pace."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from rollbook.config import load_config
from rollbook.coordinator import run_state
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.launcher import run_dir
from rollbook.sync.publisher import Publisher
from rollbook.sync.subscriber import Subscriber, unpin
from tests.conftest import as_slow
from tests.project import PLUGINS, until
from tests.records import column

SLOW_TRAINER = f"trainer.algorithm={PLUGINS}:SlowGRPO"
SLOW_ROWS = f"explorer.workflow={PLUGINS}:slow_on_some_rows"


def test_between_syncs_the_explorer_keeps_its_version(project):
    project.run("sync.interval=3", "trainer.steps=7")
    assert list({row["step"]: row["policy_version"] for row in project.history()}.values()) == [0, 0, 0, 3, 3, 3, 6]
    assert list(project.metric("eval/reward")) == [0, 7]


def test_ahead_of_a_slow_trainer_an_explorer_makes_only_what_can_train(project):
    project.run(SLOW_TRAINER, "sync.max_staleness=2", "trainer.steps=8")
    project.check_accounts(2)
    assert max(project.metric("train/staleness").values()) == 2
    assert column(project, "SELECT count(DISTINCT group_id) FROM experiences WHERE split = 'train'") == [16]
    gaps, weights = project.metric("train/logprob_gap"), project.metric("train/importance_weight")
    assert gaps[1] < 1e-5 < gaps[3]
    assert weights[1] == pytest.approx(1, abs=1e-5) != weights[3]


def test_a_slow_task_goes_stale_is_counted_and_is_run_again(project):
    project.write_tasks([{"seconds": 1.5}] + [{}] * 29)
    project.run(SLOW_ROWS, SLOW_TRAINER, "sync.max_staleness=1", "tasks.epochs=1", "trainer.steps=99")
    fates = project.query("SELECT DISTINCT group_id, status, dropped_by FROM experiences WHERE task_id = 'train:0'")
    assert {tuple(row.values()) for row in fates} == {
        ("train:0:0", "dropped", "stale"),
        ("train:0:0~1", "trained", None),
    }
    assert sum(project.metric("dropped/stale").values()) >= 1
    assert column(project, "SELECT count(DISTINCT task_id) FROM experiences WHERE status = 'trained'") == [30]
    project.check_accounts(1)


@pytest.mark.parametrize("storage", ["sqlite", *as_slow("file", "postgresql")])
def test_explorers_join_and_leave_and_share_the_tasks(project, url):
    settings = (f"buffer.url={url}", SLOW_ROWS, "sync.max_staleness=4", "trainer.steps=24")
    project.write_tasks([{"seconds": 0.7}] * 40)
    trainer, first = project.start("train", *settings), project.start("explore", *settings)
    until(project.step)
    later = [project.start("explore", *settings) for _ in range(2)]
    until(lambda: len(project.query("SELECT DISTINCT worker FROM claims WHERE worker IS NOT NULL")) > 1)
    first.kill()
    project.finish(trainer, *later)
    assert project.step() == 24
    assert column(project, "SELECT count(*) FROM experiences WHERE split = 'eval'") == [8]
    project.check_accounts(4)


def test_an_explorer_alone_fills_a_buffer_that_a_trainer_alone_uses_up(project):
    settings = ("sync.max_staleness=null", "tasks.epochs=1", "trainer.steps=99")
    project.write_tasks([{}] * 10)
    project.finish(project.start("explore", *settings))
    assert column(project, "SELECT count(*) FROM experiences WHERE status = 'ready'") == [60]
    project.finish(project.start("train", *settings))
    assert list(project.metric("train/staleness").values()) == [0, 1, 2, 3, 4]


def test_capacity_holds_an_unbounded_explorer_back(project):
    project.run(SLOW_TRAINER, "sync.max_staleness=null", "buffer.capacity=5", "trainer.steps=5")
    assert 2 < max(project.metric("buffer/waiting").values()) <= 5


def test_weights_that_an_explorer_is_loading_are_not_removed(project):
    config, module = load_config(project.config), torch.nn.Linear(2, 2)
    run_dir.make_folder(config)
    first = module.bias.detach().clone()

    def on_disk():
        return sorted(int(path.stem) for path in project.run_dir.glob("weights/*"))

    class Overtaken:
        async def load(self, weights):
            publisher.publish(2)
            publisher.publish(3)
            publisher.publish(4)
            assert on_disk() == [weights.version, 3, 4] == [1, 3, 4]
            storage.write(unpin, explorer.id, 0)  # as if it had been removed as dead
            held = dict(weights.read())
            for version in (5, 6):
                module.bias.data += 1
                publisher.publish(version)
            assert (held["bias"] == first).all() and on_disk() == [5, 6]

    with (
        run_dir.open_for_run(config) as storage,
        Worker(storage, "trainer", RunLimits(1, 1), {}) as trainer,
        Worker(storage, "explorer", RunLimits(1, 1), {}) as explorer,
    ):
        publisher = Publisher(config, trainer, SimpleNamespace(weights=module.state_dict))
        publisher.publish(1)
        assert asyncio.run(
            Subscriber(config, explorer).sync_weights(storage.read(run_state.get, run_state.PUBLISHED), Overtaken())
        )
        publisher.publish(7, last=True)
        assert on_disk() == [7]
        assert "explorer" in trainer.report_on("explorer")
