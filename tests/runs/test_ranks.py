"""Whole runs with a trainer of several ranks."""

import subprocess
import sys

import psutil
import pytest
import torch
import transformers

from rollbook.launcher.local import free_port
from tests.project import Project, until

pytestmark = pytest.mark.slow

SETTINGS = ("trainer.algorithm={name: ppo, kl_coef: 0.02}", "trainer.learning_rate=1e-4", "trainer.save_every=2")


def responses(project):
    return [(row["step"], row["episode_id"], row["response"]) for row in project.history()]


@pytest.fixture(scope="module")
def on_one(tmp_path_factory, tiny_model):
    with Project(tmp_path_factory.mktemp("one"), tiny_model) as project:
        project.run(*SETTINGS, "trainer.steps=6")
        yield project


def assert_same_run(project, on_one):
    assert responses(project) == responses(on_one)
    torch.testing.assert_close(project.weights(), on_one.weights(), atol=2e-5, rtol=0)


def test_a_sharded_checkpoint_resumes_on_another_number_of_ranks(project, on_one):
    for size, steps in ((2, 2), (3, 4), (1, 5), (2, 6)):
        settings = (*SETTINGS, f"trainer.steps={steps}")
        project.finish(*project.start_ranks(size, *settings), project.start("explore", *settings))
        assert len(list(project.run_dir.glob(f"checkpoints/step-00000{steps}/weights-*"))) == size
    assert "redoing" not in project.output()
    assert_same_run(project, on_one)
    model = transformers.AutoModelForCausalLM.from_pretrained(project.run_dir / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight

    project.finish(project.start("eval", *SETTINGS, f"--checkpoint={project.run_dir}/checkpoints/step-000006"))
    assert f"{on_one.metric('eval/reward')[6]:.6g}" in (project.folder / "eval.out").read_text()


def test_lora_on_two_ranks_by_broadcast_ends_as_a_merged_model(project):
    settings = ("model.lora={rank: 2}", "sync.method=nccl", "trainer.learning_rate=1e-2")
    project.finish(*project.start_ranks(2, *settings), project.start("explore", *settings))
    assert max(project.metric("train/logprob_gap").values()) < 1e-4
    assert (project.run_dir / "model/adapter/adapter_model.safetensors").exists()
    with Project(project.folder / "one", project.model) as one:
        one.run(*settings)
        torch.testing.assert_close(project.weights(), one.weights(), atol=1e-3, rtol=0)


def test_under_torchrun(project, on_one):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port('127.0.0.1')}", "-m", "rollbook.cli"]
    settings = (*SETTINGS, "trainer.steps=6", "sync.method=nccl")
    explorer = project.start("explore", *settings)
    result = subprocess.run([*torchrun, "train", project.config, *settings], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    project.finish(explorer)
    assert_same_run(project, on_one)


def test_when_one_rank_is_killed_the_launcher_restarts_them_all(project, on_one):
    launcher = project.launch(*SETTINGS, "trainer.steps=6", "launcher.ranks=2")
    until(lambda: project.step() >= 1, 120)
    [rank] = [child for child in psutil.Process(launcher.pid).children() if child.environ().get("RANK") == "1"]
    rank.kill()
    assert launcher.wait(180) == 0, project.output()
    assert "restart 1 of 3" in project.output()
    assert_same_run(project, on_one)
