"""`rollbook run`, from a cold start."""

import signal

import psutil
import pytest

from tests.project import PLUGINS, Project, until

pytestmark = pytest.mark.slow

ENDLESS = "trainer.steps=100000"


def worker_process(launcher, command):
    [process] = [child for child in psutil.Process(launcher.pid).children() if command in child.cmdline()]
    return process


def all_ended(processes):
    return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


def test_a_killed_worker_is_restarted_and_ctrl_c_ends_both(project):
    launcher = project.launch(ENDLESS)
    until(project.step)
    project.config.write_text("edited: for the next experiment")
    worker_process(launcher, "train").kill()
    until(lambda: "resuming after step" in project.output())
    step, children = project.step(), psutil.Process(launcher.pid).children(recursive=True)
    until(lambda: project.step() > step)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert all_ended(children)
    assert "The trainer was killed by SIGKILL; restart 1 of 3" in project.output()
    assert "Traceback" not in project.output()
    project.check_accounts(0)


def test_restarts_are_bounded(project):
    assert project.launch(f"explorer.workflow={PLUGINS}:crashes", "max_restarts=1").wait(120) == 1
    assert project.output().count("The explorer ended with exit code 7") == 2


def test_a_mistake_in_one_worker_ends_both_with_its_cause(project):
    assert project.launch("explorer.device=cuda:99").wait(120) == 2
    assert "The device cuda:99 was asked for" in project.output()
    assert "restart" not in project.output() and "Traceback" not in project.output()


def test_no_child_outlives_a_killed_launcher_and_its_queue_resumes_from_the_checkpoint(project, tmp_path, tiny_model):
    launcher = project.launch(ENDLESS, "buffer.storage=queue", "explorer.reward=math")
    until(lambda: project.step() > 4)
    children = psutil.Process(launcher.pid).children(recursive=True)
    assert len(children) >= 2  # the workers, and the math reward's processes if a response needed them
    launcher.kill()
    until(lambda: all_ended(children), 10)

    settings = (f"trainer.steps={project.step() + 3}", "explorer.reward=math")
    assert project.launch(*settings, "buffer.storage=queue").wait(120) == 0
    assert "Model: run/model" in project.output()
    with Project(tmp_path / "sqlite", tiny_model) as on_sqlite:
        on_sqlite.run(*settings)
        assert project.history() == on_sqlite.history()
