"""The `cuda_ipc` protocol between real processes, over shared host memory. tests/gpu has the same on a GPU."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from rollbook.config import load_config
from rollbook.policy.checksum import checksum
from rollbook.policy.state_dict import MixedWeightsError, WeightLoadError, trainable_state_dict
from rollbook.sync import ipc_transport, methods
from rollbook.sync.weights import CPU
from tests.project import until
from tests.sync.sharing import Owner, Reader, Remote, network, offered


@pytest.fixture(params=[None, CPU], ids=["in place", "staged"])
def exporter(request, tmp_path):
    with contextlib.closing(ipc_transport.Exporter(tmp_path, request.param)) as exporter:
        yield exporter


@pytest.fixture
def reader():
    with Remote(Reader, "cpu") as remote:
        yield remote


def shared_mappings(pid):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/dev/shm/torch_" in line]


def test_each_version_arrives_and_neither_process_accumulates_anything(exporter, reader, tmp_path, monkeypatch):
    exports, export = [], ipc_transport.export_storage
    monkeypatch.setattr(ipc_transport, "export_storage", lambda storage: exports.append(1) or export(storage))
    module, held = network(1), set()
    for _ in range(4):
        module[0].weight.data += 1
        weights = offered(exporter, tmp_path, module)
        assert reader.call("load", weights) == reader.call("read", weights) == checksum(trainable_state_dict(module))
        assert not shared_mappings(reader.process.pid)
        held.add((len(exports), len(shared_mappings(os.getpid())), psutil.Process(reader.process.pid).num_fds()))
    assert len(held) == 1


def test_a_staged_version_stays_as_it_was_while_the_trainer_goes_on(reader, tmp_path):
    with contextlib.closing(ipc_transport.Exporter(tmp_path, CPU)) as exporter:
        weights = offered(exporter, tmp_path, module := network(1))
        module[0].weight.data += 1
        assert reader.call("load", weights) == checksum(trainable_state_dict(network(1)))


def test_weights_that_were_replaced_or_have_changed_leave_the_module_untouched(exporter, reader, tmp_path):
    before = reader.call("checksum")
    replaced, changed = (offered(exporter, tmp_path, network(seed)) for seed in (1, 2))
    exporter.tensors["0.weight"][[0, 1]] = exporter.tensors["0.weight"][[1, 0]]
    for method in ("load", "read"):
        for weights, cause in ((replaced, "has replaced them"), (changed, "checksum")):
            with pytest.raises(WeightLoadError, match=cause):
                reader.call(method, weights)
    assert reader.call("checksum") == before and not shared_mappings(reader.process.pid)


def test_memory_that_changes_during_the_copy_is_fatal(exporter, tmp_path, monkeypatch):
    weights, copy_into = offered(exporter, tmp_path, network(1)), ipc_transport.copy_into
    monkeypatch.setattr(
        ipc_transport, "copy_into", lambda *arguments: (exporter.tensors["0.bias"].zero_(), copy_into(*arguments))
    )
    with pytest.raises(MixedWeightsError):
        weights.fetch()(network(0))


def test_a_reader_keeps_its_copy_when_the_owner_is_killed_and_then_follows_the_next(reader, tmp_path):
    for seed in (1, 2):
        ipc_transport.remove_leftovers(tmp_path)
        with Remote(Owner, tmp_path, "cpu") as owner:
            weights = owner.call("offer", seed)
            reader.call("load", weights)
        with pytest.raises(WeightLoadError, match="has ended"):
            reader.call("load", weights)
        assert reader.call("checksum") == checksum(trainable_state_dict(network(seed)))


def test_a_frozen_reader_is_never_written_under_and_a_killed_one_holds_nothing(exporter, reader, tmp_path, monkeypatch):
    monkeypatch.setattr(ipc_transport, "READER_TIMEOUT", 0.1)
    weights = offered(exporter, tmp_path, network(1))
    reader.send("signal_itself_while_mapped", weights, signal.SIGSTOP)
    until(lambda: psutil.Process(reader.process.pid).status() == psutil.STATUS_STOPPED)
    assert exporter.offer(trainable_state_dict(network(2))) is None
    assert checksum(exporter.tensors) == weights.checksum
    reader.kill()
    assert checksum(dict(offered(exporter, tmp_path, network(3)).read())) == checksum(trainable_state_dict(network(3)))


@pytest.mark.parametrize(
    ("overrides", "method", "staged"),
    [
        ([], "cuda_ipc", False),
        (["sync.interval=2"], "cuda_ipc", True),
        (["sync.max_staleness=1"], "cuda_ipc", True),
        (["sync.take_turns=false"], "cuda_ipc", True),
        (["launcher.ranks=2"], "cuda_ipc", True),
        (["model.lora={}"], "cuda_ipc", True),
        (["explorer.engine={name: torch, max_batch: 8}"], "cuda_ipc", False),
        (["explorer.engine=vllm"], "checkpoint", False),
        (["explorer.device=cuda:1"], "checkpoint", False),
        (["trainer.device=cpu"], "checkpoint", False),
        (["sync.method=nccl"], "nccl", False),
    ],
)
def test_memory_is_shared_by_default_with_the_torch_engine_on_one_gpu(project, overrides, method, staged, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    config = load_config(project.config, overrides)
    assert (methods.choose_method(config), methods.needs_staging_copy(config)) == (method, staged)
