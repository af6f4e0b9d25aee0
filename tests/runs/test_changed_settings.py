"""A run whose settings changed on the way can still be redone, replayed and saved at any step, bit for bit."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

from rollbook.config import run_folder
from tests.project import PLUGINS, Project

pytestmark = pytest.mark.slow

FIRST = ("trainer.steps=2", "trainer.algorithm.kl_coef=0.5", "trainer.weight_decay=0.1", "trainer.schedule=linear")
LATER = ("trainer.steps=4", "trainer.learning_rate=0.003", "trainer.mini_batches=2", "explorer.temperature=0.7")
SCORES = iter([score for score in (0, 1, 3, 2, 3, 0, 0, 0) for _ in range(4)])  # for the 4 tasks of each evaluation


async def scripted_scores(task, chat):
    try:
        await chat.send(task.prompt)
    finally:  # A truncated response has a score too.
        if task.id.startswith("eval:"):
            chat.note(metrics={"score": next(SCORES)})


def weights_in(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def assert_identical(folder, weights):
    torch.testing.assert_close(weights_in(folder), weights, atol=0, rtol=0)


def files_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("book.db-"))
    return {path: path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def changed(tmp_path_factory, tiny_model):
    """A run of 4 steps that was resumed with other settings after step 2, and has lost its checkpoints."""
    with Project(tmp_path_factory.mktemp("changed"), tiny_model) as project:
        project.run(*FIRST)
        project.halfway = project.weights()
        project.run(*LATER)
        shutil.rmtree(project.run_dir / "checkpoints")
        yield project


def test_the_new_values_take_effect_and_are_shown(changed, rollbook):
    assert list(changed.metric("train/learning_rate").values()) == [1e-3, 5e-4, 3e-3, 3e-3]
    assert list(changed.metric("train/kl")) == [1, 2]
    assert max(changed.metric("train/logprob_gap").values()) < 1e-5
    assert "changed   explorer.temperature from 1.0 to 0.7 at step 3" in rollbook("status", changed.run_dir).out
    changes = json.loads(rollbook("status", changed.run_dir, "--json").out)["setting_changes"]
    assert {"key": "trainer.learning_rate", "step": 3, "old": 0.001, "new": 0.003} in changes
    card = (changed.run_dir / "model/README.md").read_text()
    assert "| 3 | trainer.learning_rate | 0.001 | 0.003 |" in card
    assert f"| eval/reward | {changed.metric('eval/reward')[0]:.4g} | {changed.metric('eval/reward')[4]:.4g} |" in card
    assert str(changed.folder) not in card
    assert "cannot be compared" in card and "cannot be compared" in changed.output()  # The temperature changed.


def test_save_redoes_any_step_and_leaves_the_run_alone(changed, rollbook, tmp_path):
    before = files_of(changed.run_dir)
    rollbook("save", changed.run_dir, tmp_path / "last")
    rollbook("save", changed.run_dir, tmp_path / "halfway", "--step", 2)
    assert_identical(tmp_path / "last", changed.weights())
    assert_identical(tmp_path / "halfway", changed.halfway)
    assert "learning_rate: 0.001" in (tmp_path / "halfway/README.md").read_text()
    assert "only 4 step" in rollbook("save", changed.run_dir, tmp_path / "later", "--step", 5, expect=2).err
    assert "exists already" in rollbook("save", changed.run_dir, tmp_path / "last", expect=2).err
    assert files_of(changed.run_dir) == before


def test_a_replay_follows_the_changes_unless_it_names_the_setting(changed, tmp_path):
    def replay(name, *overrides):
        with Project(tmp_path / name, changed.model) as project:
            project.config = changed.run_dir
            project.finish(project.start("replay", f"--into={project.run_dir}", *overrides))
            return project

    assert_identical(replay("same").run_dir / "model", changed.weights())
    assert_identical(replay("shorter", "trainer.steps=2").run_dir / "model", changed.halfway)
    undone = replay("undone", "trainer.learning_rate=0.001")
    assert list(undone.metric("replay/changed")) == [3, 4]
    assert list(undone.metric("train/learning_rate").values()) == [1e-3, 5e-4, 1e-3, 1e-3]


def test_a_refusal_prints_a_command_that_starts_from_these_weights(changed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changed.finish(changed.start("train", *LATER, "model.lora={rank: 2}", "trainer.steps=1"), expect=2)
    _, _, config, *overrides = shlex.split(changed.output().rpartition("latest weights:")[2])
    assert f"model.path={changed.run_dir}" in overrides
    with Project(tmp_path, changed.model) as successor:
        successor.config, successor.run_dir = config, changed.folder / "run-2"
        successor.run(*overrides)
    assert_identical(successor.run_dir / "base_models/run", changed.weights())
    assert (successor.run_dir / "model/adapter/adapter_config.json").exists()


def test_a_run_that_failed_before_its_first_step_continues_as_a_new_one(project, changed):
    broken = (f"explorer.reward={PLUGINS}:constant", "explorer.temperature=0", "tasks.shuffle=true")
    project.run(*broken, "operators=[drop_equal_rewards]", "buffer.max_dropped_groups=3", expect=2)
    project.run(*FIRST)
    assert_identical(project.run_dir / "model", changed.halfway)
    assert project.metric("eval/reward")[0] == changed.metric("eval/reward")[0]
    assert project.query("SELECT 1 FROM experiences WHERE dropped_by = 'outdated' OR group_id LIKE 'train%#%'")


def test_training_stops_early_stays_stopped_and_keeps_the_best_checkpoint(project, rollbook):
    settings = ("evaluation.every=1", "evaluation.patience=2", "trainer.keep_checkpoints=1", "trainer.steps=7")
    settings += (f"explorer.workflow={__name__}:scripted_scores", "evaluation.best_metric=eval/score")
    project.run(*settings)
    project.run(*settings)
    assert project.step() == 4 and "Best: step 2, with eval/score 3" in project.output()
    assert 2 in run_folder.checkpoint_steps(project.run_dir)
    assert "Redoing" not in rollbook("save", project.run_dir, project.folder / "best", "--best").err
    checkpoint = load_file(run_folder.checkpoint_path(project.run_dir, 2) / "weights-0.safetensors")
    assert_identical(project.folder / "best", checkpoint)
