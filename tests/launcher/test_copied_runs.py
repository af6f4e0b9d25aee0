"""A copied or moved run is independent of the original, and a run notices replaced weights and edited code."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml
from safetensors.torch import load_file, save_file

from rollbook import RollbookError, open_buffer
from rollbook.config import load_config, run_folder
from rollbook.launcher import run_dir
from tests.analysis.test_replay import Replay
from tests.conftest import rollbook  # noqa: F401
from tests.formats import archive
from tests.project import Project, until

REWARD = "from helper import SCALE\n\ndef reward(response, task):\n    return SCALE * len(response)\n"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".out"}


def train_games(project, url, steps=2):
    """Train a quick run without a language model."""
    with open_buffer(url) as buffer:
        buffer.put(archive.games())
    archive.train(project, url, steps)


def switch_to(project, run_dir):
    project.run_dir, project.config = run_dir, run_dir / "config.yaml"


def replace_weights(model):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    next(iter(tensors.values())).view(-1)[0] += 1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


@pytest.fixture
def home(tmp_path, tiny_model, monkeypatch):
    """A project with its model, reward and tasks inside, and a run of two steps."""
    monkeypatch.setattr(sys, "path", sys.path[:])  # loading a config adds its folder, which workers would inherit
    with Project(tmp_path / "home", "./base") as project:
        shutil.copytree(tiny_model, project.folder / "base")
        (project.folder / "mine.py").write_text(REWARD)
        (project.folder / "helper.py").write_text("SCALE = 1\n")
        settings = yaml.safe_load(project.config.read_text())
        settings["explorer"]["reward"], settings["tasks"]["eval_path"] = "mine.py:reward", None
        project.config.write_text(yaml.safe_dump(settings))
        project.run("trainer.steps=2")
        yield project


@pytest.mark.parametrize(("inside", "old_release"), [("sqlite:///{}/my.db", True), ("file://{}/mine", False)])
def test_a_copy_trains_its_own_buffer(project, inside, old_release):
    original, config = project.run_dir, project.config
    train_games(project, url := inside.format(original))
    if old_release:
        settings = run_dir.saved_settings(str(original))
        (original / "config.yaml").write_text(run_folder.HEADER + yaml.safe_dump(settings))
    before = contents(original)
    switch_to(project, shutil.copytree(original, project.folder / "copy"))
    project.finish(project.start("train", "trainer.steps=4"))
    assert project.step() == 4 and "copied from" in project.output()

    project.config, project.run_dir = config, shutil.copytree(original, project.folder / "named")
    settings = [*archive.SETTINGS, f"buffer.url={url}", f"run_dir={project.run_dir}", "trainer.steps=3"]
    project.finish(project.start("train", *settings))
    assert project.step() == 3 and contents(original) == before


@pytest.mark.parametrize("storage", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_a_copy_with_an_outside_buffer_needs_a_copy_of_that(project, rollbook, storage, new_url):  # noqa: F811
    train_games(project, url := new_url())
    original, copy = project.run_dir, shutil.copytree(project.run_dir, project.folder / "copy")
    rollbook("export", original, records := project.folder / "records.jsonl")
    for arguments in (["status", copy], ["import", records, copy]):
        assert "has no buffer of its own" in rollbook(*arguments, expect=2).err
    switch_to(project, copy)
    respelled = url.replace("postgresql:", "postgresql+psycopg:").replace("sqlite:///", "sqlite:////.")
    for overrides in ([], [f"buffer.url={respelled}"]):
        project.finish(project.start("train", "trainer.steps=3", *overrides), expect=2)

    switch_to(project, original := original.rename(project.folder / "moved"))  # a move keeps the buffer
    later = shutil.copytree(original, project.folder / "later")
    project.finish(project.start("train"))
    switch_to(project, later)
    project.finish(project.start("train", "trainer.steps=3"), expect=2)
    assert project.output().count("has no buffer of its own") == 3

    switch_to(project, shutil.copytree(original, project.folder / "fork"))
    copied_url = new_url()
    if storage == "sqlite":
        subprocess.run(["cp", url.removeprefix("sqlite:///"), copied_url.removeprefix("sqlite:///")], check=True)
    else:
        dump = subprocess.run(["pg_dump", "--no-owner", url], check=True, capture_output=True).stdout
        subprocess.run(["psql", "-q", copied_url], input=dump, check=True, capture_output=True)
    project.finish(project.start("train", "trainer.steps=3", f"buffer.url={copied_url}"))
    assert project.step() == 3
    switch_to(project, original)
    assert project.step() == 2


def test_a_copy_that_links_to_the_original_is_refused(project):
    train_games(project, archive.url_of("sqlite", project.run_dir))
    (project.run_dir / "checkpoints").rename(project.folder / "big_disk")
    (project.run_dir / "checkpoints").symlink_to(project.folder / "big_disk")
    for name, options in {"symbolic": {"symlinks": True}, "hard": {"copy_function": os.link}}.items():
        copy = shutil.copytree(project.run_dir, project.folder / name, **options)
        with pytest.raises(RollbookError, match="is a link to the same data"):
            run_dir.make_folder(load_config(copy / "config.yaml"))


def test_a_copy_of_a_running_run_does_not_wait_for_the_originals_workers(project):
    project.start("train")
    until((project.run_dir / "config.yaml").exists)
    switch_to(project, shutil.copytree(project.run_dir, project.folder / "copy"))
    project.run("trainer.steps=1")
    assert project.step() == 1


def test_a_config_that_is_copied_out_alone_keeps_its_run_dir(project):
    train_games(project, archive.url_of("sqlite", project.run_dir))
    (project.folder / "next").mkdir()
    shutil.copy(project.run_dir / "config.yaml", project.folder / "next")
    assert load_config(project.folder / "next/config.yaml").run_dir == project.run_dir


def test_saved_settings_follow_the_file_and_not_what_a_reader_did_to_them(project):
    for steps in (3, 5):
        config = load_config(project.config, [f"trainer.steps={steps}"])
        run_dir.make_folder(config)
        run_dir.write_config(config)
        run_folder.read_run_settings(project.run_dir)["trainer"].clear()
        assert run_folder.read_run_settings(project.run_dir)["trainer"]["steps"] == steps


def test_a_copied_project_uses_its_own_model_tasks_and_code_and_records_an_edit(home, tmp_path):
    original, before = home.folder, contents(home.folder)
    home.folder = shutil.copytree(original, tmp_path / "copy")
    with pytest.raises(RollbookError, match="has its own run in"):  # its run_dir is absolute
        load_config(home.folder / "config.yaml")
    switch_to(home, home.folder / "run")
    with Replay(tmp_path / "replay") as replay:
        assert "No step changes" in replay.of(home.run_dir).output()
    (home.folder / "helper.py").write_text("SCALE = -10\n")
    home.run("trainer.steps=4")
    assert contents(original) == before and str(original) not in home.config.read_text()
    assert home.metric("code_edit/reward/reward") == {3: 1}
    assert home.output().count("The code of the reward reward has been edited") == 1
    assert {row["step"] for row in home.history() if row["reward"] < -1} == {3, 4}


@pytest.mark.slow
def test_an_edit_is_recorded_at_the_first_step_that_trains_on_its_results(home):
    unbounded = ["sync.max_staleness=null", "buffer.capacity=2"]
    explorer = home.start("explore", *unbounded)
    until(lambda: len(home.query("SELECT DISTINCT group_id FROM experiences")) == 6)
    explorer.terminate()
    explorer.join()
    (home.folder / "mine.py").write_text(REWARD.replace("SCALE *", "-10 *"))
    home.run(*unbounded)
    assert home.metric("code_edit/reward/reward") == {4: 1}
    assert {row["step"] for row in home.history() if row["reward"] < -1} == {4}


@pytest.mark.slow
def test_replaced_base_weights_are_refused_until_they_are_restored(home, tmp_path, tiny_model):
    shutil.rmtree(home.folder / "base")
    home.finish(home.start("train"), expect=2)  # a start without weights must not forget their fingerprint
    replace_weights(shutil.copytree(tiny_model, home.folder / "base"))
    for command in ("train", "explore"):
        home.finish(home.start(command), expect=2)
    assert home.output().count("are not those that this run has used") == 2
    held_out, checkpoint = f"tasks.eval_path={home.folder}/eval.jsonl", home.run_dir / "checkpoints/step-000002"
    home.finish(home.start("eval", held_out, f"--checkpoint={checkpoint}"), expect=2)
    assert "was trained from other weights" in home.output()
    with Replay(tmp_path / "replay") as replay:
        assert "are not those that this run has used" in replay.of(home.run_dir, expect=2).output()
        assert "Step 1 is the first" in replay.of(home.run_dir, f"model.path={home.folder}/base").output()
    shutil.copytree(tiny_model, home.folder / "base", dirs_exist_ok=True)
    home.run("trainer.steps=3")


def test_a_worker_whose_base_weights_or_teacher_differ_is_refused(project, tiny_model):
    student, teacher = (shutil.copytree(tiny_model, project.folder / name) for name in ("student", "teacher"))
    settings = [f"model.path={student}", f"trainer.algorithm={{name: opd, teacher: {teacher}}}", "trainer.steps=1"]
    trainer = project.start("train", *settings)
    until((project.run_dir / "config.yaml").exists)
    replace_weights(student)
    project.finish(project.start("explore", *settings), expect=2)
    assert "The weights of model.path" in project.output()
    shutil.copytree(tiny_model, student, dirs_exist_ok=True)
    trainer.kill()
    trainer.join()
    project.run(*settings)
    replace_weights(teacher)
    project.finish(project.start("train", *settings), expect=2)
    assert "The weights of the teacher" in project.output()
