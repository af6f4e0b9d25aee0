"""`rollbook save` with LoRA, bfloat16 and several ranks, and a `model.path` that is not a model folder."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from rollbook.config import load_config, run_folder
from rollbook.config.schema import LoraConfig
from rollbook.errors import ConfigError
from rollbook.launcher import starting_model
from rollbook.policy.lora import LoraAdapter
from rollbook.trainer.model_card import _publishable
from tests import tiny
from tests.project import Project

SFT = ("trainer.algorithm=sft", "tasks.response_key=answer", "trainer.steps=3", "trainer.save_every=2")


def assert_same_file(first, second, name="model.safetensors"):
    torch.testing.assert_close(load_file(first / name), load_file(second / name), atol=0, rtol=0)


@pytest.fixture(scope="module")
def lora(tmp_path_factory, tiny_model):
    with Project(tmp_path_factory.mktemp("lora"), tiny_model) as project:
        project.finish(project.start("train", *SFT, "model.lora={rank: 2}", "model.dtype=bfloat16"))
        yield project


@pytest.mark.slow
def test_every_way_to_a_lora_model_gives_the_same_bfloat16_weights(lora, rollbook, tmp_path):
    final, copy = lora.run_dir / "model", shutil.copytree(lora.run_dir, tmp_path / "copy")
    assert json.loads((final / "config.json").read_text())["dtype"] == "bfloat16"
    assert {tensor.dtype for tensor in load_file(final / "model.safetensors").values()} == {torch.bfloat16}
    rollbook("save", run_folder.checkpoint_path(copy, 3), tmp_path / "checkpoint")
    rollbook("save", final / "adapter", tmp_path / "merged", "model.dtype=bfloat16")
    (run_folder.checkpoint_path(copy, 3) / "weights-0.safetensors").write_text("damaged")
    assert "Redoing step 3/3" in rollbook("save", copy, tmp_path / "redone").err
    for name in ("checkpoint", "merged", "redone"):
        assert_same_file(tmp_path / name, final)
    rollbook("save", lora.run_dir, tmp_path / "adapter", "model.lora.merge=false")
    assert_same_file(tmp_path / "adapter", final / "adapter", "adapter_model.safetensors")


@pytest.mark.slow
def test_save_refuses_other_base_weights(lora, rollbook, tmp_path):
    tiny.model(seed=1).save_pretrained(tmp_path / "other")
    refusal = rollbook("save", lora.run_dir, tmp_path / "saved", f"model.path={tmp_path / 'other'}", expect=2)
    assert "not those that this run has used" in refusal.err and not (tmp_path / "saved").exists()


@pytest.mark.slow
def test_a_run_keeps_its_copy_of_the_checkpoint_that_it_started_from(lora, project, rollbook, tmp_path, monkeypatch):
    def run_in_this_process(command, **_):  # A fresh interpreter would take most of this file's time.
        return subprocess.CompletedProcess(command, rollbook(*command[3:]).code)

    monkeypatch.setattr(starting_model, "subprocess", SimpleNamespace(run=run_in_this_process, DEVNULL=None))
    source = shutil.copytree(lora.run_dir, tmp_path / "source")
    config = load_config(project.config, [f"model.path={run_folder.checkpoint_path(source, 3)}"])
    copy = project.run_dir / "base_models/step-000003"
    assert starting_model.pinned(config).model.path == str(copy)
    assert_same_file(copy, lora.run_dir / "model")
    with pytest.raises(ConfigError, match="itself"):
        starting_model.pinned(load_config(project.config, [f"model.path={source}", f"run_dir={source}"]))
    shutil.rmtree(source)
    assert starting_model.pinned(config).model.path == str(copy)


@pytest.mark.slow
def test_a_step_of_two_ranks_is_redone_on_two_ranks(project, rollbook):
    project.finish(*project.start_ranks(2, *SFT, "trainer.micro_batch_tokens=8"))
    rollbook("save", project.run_dir, project.folder / "shards")
    shutil.rmtree(run_folder.checkpoint_path(project.run_dir, 3))
    rollbook("save", project.run_dir, project.folder / "redone", "launcher.ranks=2")
    for name in ("shards", "redone"):
        assert_same_file(project.folder / name, project.run_dir / "model")


def test_merging_into_bfloat16_keeps_an_update_that_is_below_its_precision(tmp_path):
    model = tiny.model().bfloat16()
    name = "model.layers.0.mlp.up_proj"
    base = model.get_submodule(name).weight.detach().float()
    adapter = LoraAdapter(model, LoraConfig(rank=1, alpha=1), text_only=False)
    layer = model.get_submodule(name)
    torch.nn.init.constant_(layer.lora_A["default"].weight, 1.0)
    torch.nn.init.constant_(layer.lora_B["default"].weight, 5e-5)
    adapter.save(tmp_path)
    update = load_file(tmp_path / "model.safetensors")[f"{name}.weight"].float() - base
    assert update.mean().item() == pytest.approx(5e-5, rel=0.2)


def test_a_model_card_holds_no_address_credential_or_local_folder():
    reward = {"name": "/home/me/judge.py:judge", "url": "http://intranet", "hf_token": "secret", "max_tokens": 5}
    assert _publishable([reward]) == [{"name": "judge.py:judge", "max_tokens": 5}]
