"""Which cores and GPUs the local launcher gives each worker, and which workers then share a GPU."""

import threading
from unittest import mock

import pytest
import torch

from rollbook.config import Config, run_folder
from rollbook.errors import ConfigError
from rollbook.launcher import local
from rollbook.sync import colocation

TWO_WAY = {"engine": {"name": "vllm", "tensor_parallel_size": 2}}


def config(run_dir="unused", **sections):
    return Config(run_dir=run_dir, model={"path": "a/b"}, **sections)


def variables(settings, role, index=0):
    local.LocalBackend(settings, process := mock.Mock()).start(role, index, "id")
    return process.call_args.args[3]


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


def test_cpus_set_the_threads_only_where_they_are_given():
    stored = Config.model_validate_json(config(launcher={"trainer": {"cpus": 1}}).model_dump_json())
    assert variables(stored, "trainer")["OMP_NUM_THREADS"] == "1"
    assert "OMP_NUM_THREADS" not in variables(stored, "explorer")
    released = {"name": "local", "explorer": {"cpus": 1.0}, "trainer": {"cpus": 3.0}, "judge": {"cpus": 1.0}}
    launcher = config(**run_folder.without_unused_cpus({"launcher": released})).launcher
    assert (launcher.explorer.threads, launcher.trainer.threads) == (None, 3)


def test_explorers_keep_off_the_gpus_that_the_trainer_reserves():
    reserved = config(launcher={"ranks": 2, "trainer": {"gpus": 1}})
    assert variables(reserved, "explorer")["CUDA_VISIBLE_DEVICES"] == "3,2"
    assert not colocation.share_a_gpu(reserved)
    on_top = config(launcher={"explorers": 2, "explorer": {"gpus": 1}}, trainer={"device": "cuda:3"})
    assert [variables(on_top, "explorer", index)["CUDA_VISIBLE_DEVICES"] for index in (0, 1)] == ["2", "1"]
    with pytest.raises(ConfigError, match="need 5 GPUs"):
        local.LocalBackend(config(launcher={"ranks": 3, "trainer": {"gpus": 1}}, explorer=TWO_WAY))
    with pytest.raises(ConfigError, match="spread over 2 GPUs"):
        local.LocalBackend(config(launcher={"explorer": {"gpus": 1}}, explorer=TWO_WAY))


@pytest.mark.parametrize("role", ["explorer", "trainer"])
def test_nccl_stays_on_loopback_unless_weights_go_to_other_machines(role, monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert variables(config(), role)["NCCL_SOCKET_IFNAME"] == "lo"
    assert "NCCL_SOCKET_IFNAME" not in variables(config(sync={"host": "head"}), role)


def test_an_engine_is_colocated_if_any_of_its_gpus_is_the_trainers():
    assert colocation.is_colocated(config(explorer=TWO_WAY, trainer={"device": "cuda:1"}))
    assert not colocation.is_colocated(config(explorer=TWO_WAY, trainer={"device": "cuda:2"}))


def test_an_engine_does_not_start_during_the_step_of_a_trainer_on_its_gpu(tmp_path):
    settings = config(tmp_path, explorer={"engine": "vllm"}, sync={"max_staleness": 1})
    starting = threading.Thread(target=lambda: colocation.changing_gpu_memory(settings).close())
    with colocation.TrainerGpuLock(settings).take():
        starting.start()
        starting.join(0.2)
        assert starting.is_alive()
    starting.join(10)
    assert not starting.is_alive()
