"""Whole runs on a GPU."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys

import pytest
import torch

import rollbook
from rollbook.sync import nccl_transport
from rollbook.sync.weights import WeightsRef
from tests.project import forks, until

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


def _receive(address, results):
    [(_, tensor)] = WeightsRef(1, address=address, link="a/0").read(torch.device("cuda", 1))
    results.put((str(tensor.device), tensor.tolist()))


def test_weights_go_from_one_gpu_to_another_by_nccl():
    two_gpus()
    with contextlib.closing(nccl_transport.Sender("127.0.0.1", torch.device("cuda", 0))) as sender:
        sender.offer(1, {"a": torch.arange(5.0)})
        forks.Process(target=_receive, args=(sender.address, results := forks.Queue()), daemon=True).start()
        assert results.get(timeout=120) == ("cuda:1", [0, 1, 2, 3, 4])


def test_a_trainer_on_two_gpus_scores_what_was_sampled_and_resumes_on_one(project):
    two_gpus()
    project.finish(*project.start_ranks(2), project.start("explore"), timeout=COMPILING)
    run(project, "trainer.steps=6")
    assert "redoing" not in project.output()
    assert max(project.metric("train/logprob_gap").values()) < BFLOAT16_GAP
