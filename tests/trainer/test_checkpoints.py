"""Checkpoints that are written in the background, by one rank or several."""

import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch

from rollbook.config import load_config, run_folder
from rollbook.errors import StorageError
from rollbook.launcher import run_dir
from rollbook.policy.checksum import checksum
from rollbook.trainer import checkpoints, rebuild
from rollbook.trainer.checkpoints import Checkpoints
from rollbook.trainer.distributed import DistributedLearner
from rollbook.utils import host_memory
from tests.project import forks, until
from tests.trainer.test_learner import groups


@pytest.fixture
def config(project, monkeypatch):
    monkeypatch.setattr("rollbook.trainer.distributed.keep_freed_memory", lambda: None)
    config = load_config(project.config, ["trainer.keep_checkpoints=1"])
    run_dir.make_folder(config)
    return config


def trainer(config, storage):
    learner = DistributedLearner(config, alone=True)
    return learner, Checkpoints(config, SimpleNamespace(storage=storage), learner)


def hold_back(function, gate):
    return lambda *args: gate.wait(30) and function(*args)


def test_steps_during_a_save_do_not_change_it_and_a_resume_repeats_them_exactly(config, monkeypatch):
    gate = threading.Event()
    monkeypatch.setattr(checkpoints, "write_tensors", hold_back(checkpoints.write_tensors, gate))
    with run_dir.open_for_run(config) as storage:
        learner, saver = trainer(config, storage)
        learner.step(groups(), 1)
        with saver:
            saver.start_saving(1)
            learner.step(groups(), 2)
            assert run_folder.checkpoint_steps(config.run_dir) == []
            gate.set()
        resumed, restorer = trainer(config, storage)
        assert restorer.restore() == 1
        resumed.step(groups(), 2)
    assert checksum(resumed.weights()) == checksum(learner.weights())


def test_a_checkpoint_that_is_pruned_while_it_loads_is_not_taken_for_the_base_model(config, monkeypatch):
    check_shapes = checkpoints.check_shapes

    def prune_after_the_weights_have_loaded(*args):
        check_shapes(*args)
        shutil.rmtree(run_folder.checkpoint_path(config.run_dir, 1))

    with run_dir.open_for_run(config) as storage:
        learner, saver = trainer(config, storage)
        learner.step(groups(), 1)
        with saver:
            saver.start_saving(1)
        monkeypatch.setattr(checkpoints, "check_shapes", prune_after_the_weights_have_loaded)
        with pytest.raises(StorageError, match="step 1 vanished while it was loading"):
            rebuild.redone_weights(config, config.run_dir, storage, 2)


def test_without_memory_for_a_copy_training_waits_for_the_files(config, monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 1000)
    with run_dir.open_for_run(config) as storage:
        learner, saver = trainer(config, storage)
        learner.step(groups(), 1)
        gate, expected = threading.Event(), checksum(learner.weights())
        monkeypatch.setattr(checkpoints, "write_tensors", hold_back(checkpoints.write_tensors, gate))
        threading.Timer(0.2, gate.set).start()
        with saver:
            saver.start_saving(1)
            assert gate.is_set()
    saved = checkpoints.checkpoint_weights(run_folder.checkpoint_path(config.run_dir, 1))
    assert checksum(dict(saved.read())) == expected


def test_a_save_that_fails_is_reported_and_the_earlier_checkpoint_stays(config, monkeypatch):
    def disk_is_full(tensors, path):
        raise StorageError("No space left on device")

    with run_dir.open_for_run(config) as storage:
        _, saver = trainer(config, storage)
        saver.save(1)
        monkeypatch.setattr(checkpoints, "write_tensors", disk_is_full)
        saver.start_saving(2)
        with pytest.raises(StorageError, match="No space left"):
            until(saver.raise_if_failed)
    assert [path.name for path in run_folder.checkpoints_folder(config.run_dir).iterdir()] == ["step-000001"]


def _die_during_the_second_save(config, module, name):
    torch.set_num_threads(1)
    with run_dir.open_for_run(config) as storage:
        learner, saver = trainer(config, storage)
        learner.step(groups(), 1)
        saver.save(1)
        owner = {"checkpoints": checkpoints, "atomic_io": checkpoints.atomic_io}[module]
        function = getattr(owner, name)
        setattr(owner, name, lambda *args: (function(*args), os._exit(9)))
        saver.start_saving(2)
        saver.wait()


@pytest.mark.parametrize(
    ("module", "dies_after", "survivor"),
    [("checkpoints", "write_tensors", 1), ("atomic_io", "_fsync", 1), ("atomic_io", "_replace", 2)],
)
def test_a_kill_during_a_save_leaves_a_whole_checkpoint(config, module, dies_after, survivor):
    process = forks.Process(target=_die_during_the_second_save, args=(config, module, dies_after))
    with run_dir.open_for_run(config) as storage:
        process.start()
        process.join(60)
        assert process.exitcode == 9
        assert trainer(config, storage)[1].restore() == survivor
    assert not list(run_folder.checkpoints_folder(config.run_dir).glob(".*"))


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": "1000\n", "memory.stat": "anon 300\nfile 600\nshmem 100\n"}),
        ("4:memory:/job/step", "memory/job", {"memory.limit_in_bytes": "1000\n", "memory.stat": "total_rss 400\n"}),
    ],
)
def test_available_memory_respects_the_limit_of_a_job(tmp_path, monkeypatch, membership, folder, files):
    (tmp_path / folder / "step").mkdir(parents=True)
    for name, text in (files | {"step/memory.max": "max\n", "step/memory.stat": "anon 1\n"}).items():
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    assert (host_memory.total_bytes(), host_memory.available_bytes()) == (1000, 600)
