"""Whole runs on a GPU."""

import os
import signal
import statistics
import subprocess
import sys

import pytest
import torch

import rollbook
from rollbook.sync import buckets, nccl_transport
from tests.project import forks, until
from tests.sync.broadcasting import reference, sending

pytestmark = pytest.mark.gpu

COMPILING = 400  # Seconds. The first run on a machine compiles its kernels.
# On a CPU, the tiny model's logprob gap is below 0.002 in bfloat16. Weights that are one step stale give 0.07 or more.
BFLOAT16_GAP, FLOAT32_GAP = 0.02, 0.001


def run(project, *overrides):
    project.finish(project.start("train", *overrides), project.start("explore", *overrides), timeout=COMPILING)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("sync.method=checkpoint",),
        ("sync.method=nccl",),
        ("model.lora={}", "explorer.top_k=5"),
        ("model.dtype=float32",),
    ],
    ids=str,
)
def test_a_run_on_one_gpu_is_colocated_on_the_fast_paths_and_scores_what_it_sampled(project, overrides):
    run(project, *overrides)
    assert (project.run_dir / ".turn.lock").exists()
    assert "Decoding uses CUDA graphs and compiled layers." in project.output()
    assert "Training uses a fused output head and compiled layers." in project.output()
    max_gap = FLOAT32_GAP if "model.dtype=float32" in overrides else BFLOAT16_GAP
    assert max(project.metric("train/logprob_gap").values()) < max_gap
    assert min(project.metric("memory/trainer_peak_gb").values()) > 0


@pytest.mark.parametrize("victim", ["train", "explore"])
def test_either_process_can_be_killed_and_the_run_goes_on(project, victim):
    workers = {command: project.start(command, "trainer.steps=30") for command in ("train", "explore")}
    until(lambda: project.step() >= 3, COMPILING)
    os.kill(workers[victim].pid, signal.SIGKILL)
    workers[victim].join()
    workers[victim] = project.start(victim, "trainer.steps=30")
    project.finish(*workers.values(), timeout=COMPILING)
    project.check_accounts(max_staleness=0)
    assert max(project.metric("train/logprob_gap").values()) < BFLOAT16_GAP


def test_the_quickstart_learns_in_bfloat16(tmp_path):
    command = [sys.executable, "-m", "rollbook.cli", "run", "configs/quickstart.yaml", f"run_dir={tmp_path}"]
    command += [f"model.path={path}"] if (path := os.environ.get("ROLLBOOK_QUICKSTART_MODEL")) else []
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert " is off: " not in result.stderr
    with rollbook.open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        rewards, gaps = (
            [row["value"] for row in buffer.query(f"SELECT value FROM metrics WHERE name = '{name}' ORDER BY step")]
            for name in ("eval/reward", "train/logprob_gap")
        )
    assert rewards[-1] > rewards[0] + 0.3
    assert 0 < statistics.mean(gaps) < 0.02


def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def _receive(requests, results):
    while weights := requests.get():
        for name, tensor in weights.read(torch.device("cuda", 1)):
            if name == "fatal":
                os.kill(os.getpid(), signal.SIGKILL)
            results.put((str(tensor.device), tensor.tolist()))


def test_weights_go_by_nccl_from_device_memory_and_outlive_a_worker(monkeypatch):
    two_gpus()
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 2**20)
    monkeypatch.setattr(nccl_transport, "GATHER_BYTES_PER_SECOND", 0.1)
    monkeypatch.setattr(nccl_transport, "MAX_GATHER_SECONDS", 120.0)
    device, requests, results = torch.device("cuda", 0), forks.Queue(), forks.Queue()

    def publish(version, tensors):
        sender.offer(version, tensors.items())
        sender.keep([version], ["a"])
        requests.put(reference(sender, version, explorer_id="a"))
        sender.broadcast()

    with sending(device) as sender:
        for first_version in (0, 10):  # The second worker needs a new communicator.
            forks.Process(target=_receive, args=(requests, results), daemon=True).start()
            for version in (first_version, first_version + 1):
                publish(version, {"a": torch.arange(5.0, device=device) + version})
                assert results.get(timeout=120) == ("cuda:1", list(range(version, version + 5)))
            assert sender._versions[version].buckets[0].data.is_cuda
            assert dict(reference(sender, version).read())["a"][0] == version  # A late worker is served by TCP.
            publish(version + 1, {name: torch.ones(2**26, device=device) for name in ("fatal", "b", "c")})
            assert sender._group is None


def test_a_trainer_on_two_gpus_broadcasts_between_its_steps(project):
    if torch.cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
    settings = ("launcher.ranks=2", "explorer.device=cuda:2", "sync.method=nccl", "sync.max_staleness=1")
    project.finish(*project.start_ranks(2, *settings), project.start("explore", *settings), timeout=COMPILING)
    assert "by TCP" not in project.output()
    assert project.metric("train/logprob_gap")[1] < BFLOAT16_GAP and project.weights()


def test_a_trainer_on_two_gpus_scores_what_was_sampled_and_resumes_on_one(project):
    two_gpus()
    project.finish(*project.start_ranks(2), project.start("explore"), timeout=COMPILING)
    run(project, "trainer.steps=6")
    assert "redoing" not in project.output()
    assert max(project.metric("train/logprob_gap").values()) < BFLOAT16_GAP
