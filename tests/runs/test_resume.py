"""A run that was stopped or killed carries on as if it had not been."""

import shutil
import signal

import pytest
import torch

from tests.project import PLUGINS, Project, until
from tests.records import column

SETTINGS = ("trainer.steps=8", "trainer.warmup_steps=4", f"trainer.algorithm={PLUGINS}:SlowGRPO")


def five_steps_an_epoch(project):
    project.write_tasks([{}] * 10)
    return project


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    with five_steps_an_epoch(Project(tmp_path_factory.mktemp("unbroken"), tiny_model)) as project:
        project.run(*SETTINGS)
        yield project


@pytest.fixture
def project(project):
    return five_steps_an_epoch(project)


def assert_same(project, unbroken):
    assert project.history() == unbroken.history()
    assert project.metric("eval/reward")[8] == unbroken.metric("eval/reward")[8]
    torch.testing.assert_close(project.weights(), unbroken.weights(), atol=1e-6, rtol=0)
    project.check_accounts(0)


def interrupt(project, step, number, *settings):
    workers = [project.start(command, *SETTINGS, *settings) for command in ("train", "explore")]
    until(lambda: project.step() >= step)
    for worker in workers:
        worker.kill() if number == signal.SIGKILL else worker.terminate()
    project.finish(*workers, expect=-number if number == signal.SIGKILL else 128 + number)


@pytest.mark.parametrize("step", [1, 5])  # before the first checkpoint; an epoch's last
def test_a_killed_run_ends_as_an_unbroken_one_and_generates_nothing_again(project, unbroken, step):
    interrupt(project, step, signal.SIGKILL)
    stored = "SELECT id, episode_id, created_at FROM experiences ORDER BY id"
    before = project.query(stored)
    project.run(*SETTINGS)
    assert "redoing step" in project.output()
    assert project.query(stored)[: len(before)] == before
    assert_same(project, unbroken)


def test_sigterm_saves_and_exits(project, unbroken):
    interrupt(project, 1, signal.SIGTERM)
    assert (project.run_dir / f"checkpoints/step-{project.step():06d}").exists()
    project.run(*SETTINGS)
    assert "redoing step" not in project.output()
    assert_same(project, unbroken)


@pytest.mark.slow
def test_more_steps_continue_a_finished_run_and_no_evaluation_is_repeated(project, unbroken):
    project.run(*SETTINGS, "trainer.steps=5")
    project.run(*SETTINGS, "trainer.steps=5")
    project.run(*SETTINGS)
    assert_same(project, unbroken)
    evaluated = "SELECT policy_version FROM experiences WHERE split = 'eval' ORDER BY id"
    assert column(project, evaluated) == [0] * 4 + [5] * 4 + [8] * 4


def test_damaged_checkpoints_and_weights_are_rebuilt_from_the_log(project, unbroken):
    project.run(*SETTINGS, "trainer.steps=5")
    for path in [
        project.run_dir / "checkpoints/step-000005/optimizer-0.safetensors",
        *project.run_dir.glob("weights/*"),
    ]:
        content = bytearray(path.read_bytes())
        content[-9] ^= 1
        path.write_bytes(content)
    project.run(*SETTINGS)
    assert "the checkpoint of step 5 is damaged" in project.output()
    assert_same(project, unbroken)


@pytest.mark.slow
def test_the_log_alone_rebuilds_the_weights_whatever_the_operators_now_say(project, unbroken):
    project.run(*SETTINGS)
    for name in ("checkpoints", "weights", "model"):
        shutil.rmtree(project.run_dir / name)
    project.run(*SETTINGS, f"operators=[{PLUGINS}:drop_all]", "buffer.strategy=lfu")
    assert_same(project, unbroken)


@pytest.mark.slow
def test_retention_keeps_what_a_resume_needs(project, unbroken):
    retention = ("buffer.keep_steps=0", "trainer.keep_checkpoints=1")
    interrupt(project, 4, signal.SIGKILL, *retention)
    assert min(column(project, "SELECT step FROM training_log")) > 3
    project.run(*SETTINGS, *retention)
    torch.testing.assert_close(project.weights(), unbroken.weights(), atol=1e-6, rtol=0)


def test_a_change_that_would_make_a_resume_wrong_is_refused_by_name(project):
    project.run("trainer.steps=1")
    project.run("seed=5", expect=2)
    assert "seed: 0" in (project.run_dir / "config.yaml").read_text()
    project.finish(project.start("train", f"buffer.url=sqlite:///{project.folder}/other.db"), expect=2)
    project.write_tasks([{}] * 11)
    project.finish(project.start("explore"), expect=2)
    for named in (
        "seed was 0",
        "buffer.url",
        "step-000001 is ahead of the log",
        "tasks.path was",
    ):
        assert named in project.output()
    assert "Traceback" not in project.output()


@pytest.mark.slow
def test_a_folder_and_a_buffer_stay_together(project):
    url, elsewhere = f"buffer.url=sqlite:///{project.folder}/outside.db", f"run_dir={project.folder}/elsewhere"
    project.run(url, "trainer.steps=1")
    shutil.rmtree(project.run_dir / "checkpoints")
    project.run(url, elsewhere, expect=2)
    project.run("buffer.storage=file", expect=2)
    assert "needs a buffer.url of its own" in project.output() and "began in another buffer" in project.output()
    shutil.rmtree(project.folder / "elsewhere")
    project.run_dir = project.run_dir.rename(project.folder / "elsewhere")
    project.run(url, elsewhere, "trainer.steps=2")
    assert project.step() == 2


@pytest.mark.slow
def test_an_explorer_that_starts_first_waits_for_a_run_that_will_continue(project):
    project.finish(project.start("explore", "tasks.epochs=1", "sync.max_staleness=null"))
    project.finish(project.start("train", "tasks.epochs=1", "sync.max_staleness=null", "trainer.steps=2"))
    explorer = project.start("explore", "tasks.epochs=1")
    until(lambda: project.query("SELECT 1 FROM workers WHERE doing LIKE 'waiting for %'"))
    project.finish(project.start("train", "tasks.epochs=1"), explorer)
    assert list(project.metric("eval/reward")) == [0, 4]


def test_a_second_trainer_is_refused(project):
    first = project.start("train")
    until((project.run_dir / "config.yaml").exists)
    project.finish(project.start("train"), expect=2)
    assert f"already has a trainer: process {first.pid}" in project.output()
    project.finish(project.start("explore"), first)
