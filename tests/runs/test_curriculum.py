"""Whole runs with a task sampler, and with tasks that take long to check."""

import signal
from pathlib import Path

import pytest
import torch

from rollbook.config import load_config
from rollbook.coordinator.workers import Worker
from rollbook.launcher import run_dir
from rollbook.launcher.run_length import run_limits
from tests.project import PLUGINS, Project, until

COMPONENTS = Path(__file__).with_name("curriculum_plugins.py")
HISTORY = "SELECT * FROM task_history ORDER BY number"


def prepare(project):
    project.write_tasks([{"level": row % 3} for row in range(12)])
    sampler = f"name: {COMPONENTS}:DiesInADraw, trigger: {project.folder / 'trigger'}, by: level, pass_reward: 0"
    operators = f"operators=[{PLUGINS}:drop_every_third_task]"
    return "trainer.steps=6", f"trainer.algorithm={PLUGINS}:SlowGRPO", f"tasks.sampler={{{sampler}}}", operators


@pytest.mark.slow
def test_killed_and_unbroken_runs_draw_the_same_tasks(project, tiny_model):
    settings = prepare(project)
    (project.folder / "trigger").touch()
    trainer = project.start("train", *settings)
    project.finish(project.start("explore", *settings), expect=-signal.SIGKILL)
    explorer = project.start("explore", *settings)
    until(lambda: project.step() >= 4)
    for worker in (trainer, explorer):
        worker.kill()
    project.finish(trainer, explorer, expect=-signal.SIGKILL)
    project.run(*settings)

    with Project(project.folder / "unbroken", tiny_model) as unbroken:
        unbroken.run(*prepare(unbroken))
        visits = unbroken.query(HISTORY)
        assert project.query(HISTORY) == visits and project.history() == unbroken.history()
        torch.testing.assert_close(project.weights(), unbroken.weights(), atol=1e-6, rtol=0)
    assert [visit["number"] for visit in visits] == list(range(len(visits)))
    assert len(visits) > 12 and all(visit["rewards"] for visit in visits)  # Dropped groups count as visits.
    assert max(visit["visit"] for visit in visits) > 0
    project.check_accounts(0)


def test_every_record_of_a_run_without_a_sampler_has_its_task_in_sql(finished):
    joined = "SELECT e.split, t.split AS task_split FROM experiences e LEFT JOIN tasks t ON t.id = e.task_id"
    assert {tuple(row.values()) for row in finished.query(joined)} == {("train", "train"), ("eval", "eval")}
    means = "SELECT task_id, avg(raw_reward) AS mean FROM experiences WHERE split = 'train' GROUP BY task_id"
    gaps = finished.query(f"SELECT abs(mean - mean_reward) AS gap FROM ({means}) e JOIN task_history USING (task_id)")
    assert len(gaps) == 12 and max(row["gap"] for row in gaps) < 1e-9


def test_a_trainer_knows_of_an_explorer_that_is_still_checking_its_tasks(project):
    for command in ("train", "explore"):
        project.start(command, f"tasks.path={{name: {COMPONENTS}:slow_tasks}}")
    until(lambda: (project.run_dir / "config.yaml").exists())
    with run_dir.open_for_run(config := load_config(project.config)) as storage:
        waiting = Worker(storage, "trainer", run_limits(config), {})
        until(lambda: waiting.report_on("explorer").endswith("is checking its tasks"))
