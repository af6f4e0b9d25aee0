"""What only a GPU can show of the `cuda_ipc` method. tests/sync runs the rest of the protocol on a CPU."""

import contextlib
import json
import signal
import warnings
from pathlib import Path

import pytest
import torch

from rollbook.policy.checksum import checksum
from rollbook.policy.state_dict import WeightLoadError, read_tensors, trainable_state_dict
from rollbook.sync import ipc_transport
from rollbook.sync.file_transport import WeightFiles
from tests.gpu.test_runs import run
from tests.policy.test_checksum import some_weights
from tests.project import until
from tests.sync.sharing import Owner, Reader, Remote, network, offered

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def reader():
    with Remote(Reader, "cuda") as remote:
        yield remote


def test_the_checksum_is_the_cpus_and_waits_for_the_gpu_once():
    weights = {name: tensor.to(CUDA) for name, tensor in some_weights().items()}
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            on_gpu = checksum(weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert on_gpu == checksum(some_weights()) == checksum(weights | {"step": weights["step"].cpu()})
    assert sum("synchronizing CUDA operation" in str(warning.message) for warning in caught) == 1


def test_weights_on_a_gpu_can_be_written_to_a_new_file_and_over_an_old_one(tmp_path):
    store, weights = WeightFiles(tmp_path), {name: tensor.to(CUDA) for name, tensor in some_weights().items()}
    for version in (1, 2):
        announced = store.write(version, weights, [], durable=False)
        torch.testing.assert_close(read_tensors(store.path(version), announced), some_weights(), atol=0, rtol=0)


@pytest.mark.parametrize("staging_device", [None, CUDA], ids=["in place", "staged"])
def test_each_version_arrives_and_the_owner_gets_its_memory_back(staging_device, reader, tmp_path):
    before, module = torch.cuda.memory_allocated(), network(1, CUDA)
    with contextlib.closing(ipc_transport.Exporter(tmp_path, staging_device)) as exporter:
        for _ in range(5):
            module[0].weight.data += 1
            weights = offered(exporter, tmp_path, module)
            assert (
                reader.call("load", weights) == reader.call("read", weights) == checksum(trainable_state_dict(module))
            )
    del module
    assert torch.cuda.memory_allocated() == before


def test_a_reader_that_is_killed_while_it_has_the_memory_mapped_leaks_none_of_it(reader, tmp_path):
    before = torch.cuda.memory_allocated()
    with contextlib.closing(ipc_transport.Exporter(tmp_path, CUDA)) as exporter, Remote(Reader, "cuda") as doomed:
        doomed.send("signal_itself_while_mapped", offered(exporter, tmp_path, network(1, CUDA)), signal.SIGKILL)
        until(lambda: doomed.process.exitcode == -signal.SIGKILL)
        weights = offered(exporter, tmp_path, network(2, CUDA))
        assert reader.call("load", weights) == weights.checksum
    assert torch.cuda.memory_allocated() == before


def test_a_reader_keeps_its_copy_when_the_owner_is_killed_and_nothing_is_left_behind(reader, tmp_path):
    with Remote(Owner, tmp_path, "cuda") as owner:
        reader.call("load", weights := owner.call("offer", 1))
    with pytest.raises(WeightLoadError, match="has ended"):
        reader.call("load", weights)
    assert reader.call("checksum") == weights.checksum
    counters = Path("/dev/shm" + json.loads((tmp_path / "shared.json").read_text())["storages"][0]["counter_file"])
    ipc_transport.remove_leftovers(tmp_path)
    assert not counters.exists()


def test_a_run_on_one_gpu_shares_memory_by_default_and_scores_what_it_sampled(project):
    run(project, "tasks.eval_path=null", "trainer.steps=3")
    assert (project.run_dir / "weights/.owner.lock").exists() and "by files" not in project.output()
    assert max(project.metric("train/logprob_gap").values()) < 0.05
