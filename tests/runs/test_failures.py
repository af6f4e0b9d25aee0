"""Whatever fails, the run says so, loses nothing and does not hang."""

import pytest
import torch

from rollbook import Group, open_buffer
from tests.project import PLUGINS, until
from tests.records import column, record


def test_a_task_that_keeps_failing_is_set_aside_with_its_traceback(project):
    project.write_tasks([{"bad": n == 1} for n in range(20)])
    project.run(f"explorer.reward={PLUGINS}:raises_on_bad_rows")
    failures = project.query("SELECT * FROM failures")
    assert {(row["task_id"], row["stage"], row["attempts"]) for row in failures} == {("train:1", "reward", 3)}
    assert 'raise KeyError("no such verdict")' in failures[0]["traceback"]
    finished = "SELECT reward, dropped_by FROM experiences WHERE task_id = 'train:1' AND finish_reason = 'stop'"
    assert {tuple(row.values()) for row in project.query(finished)} == {(None, "failed")}
    assert project.batches()[0] == ["train:0:0", "train:2:0"]


def test_tasks_that_all_fail_end_the_run(project):
    project.write_tasks([{"bad": True}] * 20)
    settings = (f"explorer.reward={PLUGINS}:raises_on_bad_rows", "explorer.retries=0", "explorer.max_failed_tasks=3")
    project.run(*settings, expect=2)
    assert "3 tasks in a row failed" in project.output() and "no such verdict" in project.output()


@pytest.mark.parametrize(("workflow", "shared"), [("slow_on_some_rows", False), ("stuck_in_threads", True)])
def test_a_stuck_episode_times_out_and_the_run_goes_on(project, workflow, shared):
    project.write_tasks([{"seconds": 600}] + [{}] * 19)
    project.run(
        f"explorer.workflow={PLUGINS}:{workflow}",
        f"explorer.shared_loop={shared}",
        "explorer.timeout=2",
        "explorer.retries=1",
    )
    assert set(column(project, "SELECT error FROM failures")) == {"TimeoutError: no result after 2 s"}
    assert "train:0:0" not in project.batches()[0]


def test_an_operator_that_drops_everything_ends_the_run_and_is_named(project):
    project.run(f"operators=[mask_response_truncated, {PLUGINS}:drop_all]", "buffer.max_dropped_groups=9", expect=2)
    assert "9 by drop_all" in project.output()
    assert 9 <= column(project, "SELECT count(DISTINCT group_id) FROM experiences WHERE split = 'train'")[0] <= 11


def test_an_operator_that_raises_loses_no_rollout(project):
    (broken := project.folder / "broken").touch()
    setting = f"operators=[{{name: '{PLUGINS}:raises_while_file_exists', path: '{broken}'}}]"
    project.finish(project.start("explore", setting), expect=2)
    assert "raises_while_file_exists failed on group train:0:0: ZeroDivisionError" in project.output()
    first = "SELECT id, created_at FROM experiences WHERE group_id = 'train:0:0'"
    stored = project.query(first)
    broken.unlink()
    project.run(setting)
    assert len(stored) == 6 and project.query(first + " AND status = 'trained'") == stored


def test_a_non_finite_loss_never_reaches_the_weights(project):
    project.run(f"trainer.algorithm={{name: '{PLUGINS}:PoisonedGRPO', poisoned: ['train:2:0']}}")
    dropped = column(project, "SELECT DISTINCT group_id FROM experiences WHERE dropped_by = 'non_finite' ORDER BY 1")
    assert dropped == ["train:2:0", "train:3:0"]
    assert project.step() == 4
    assert all(torch.isfinite(tensor).all() for tensor in project.weights().values())


def test_losses_that_stay_non_finite_end_the_run(project):
    project.run(f"trainer.algorithm={PLUGINS}:PoisonedGRPO", expect=2)
    assert "8 batches in a row were dropped as non_finite" in project.output()


def test_records_that_the_model_cannot_score_are_dropped_with_the_reason(project):
    odd = {
        "fine": record(),
        "unknown id": record((5, 999)),
        "long": record([5] * 300),
        "cut": record(finish_reason="length"),
    }
    with open_buffer(f"sqlite:///{project.run_dir}/book.db") as buffer:
        buffer.put(Group(id=name, experiences=[experience]) for name, experience in odd.items())
    project.finish(project.start("train", "tasks.path=null", "explorer.truncated_reward=null", "trainer.algorithm=ppo"))
    reasons = column(project, "SELECT dropped_by FROM experiences ORDER BY id")
    assert reasons == [None, "token_outside_vocabulary", "max_model_len", "response_truncated"]


def test_a_model_that_cannot_be_loaded_is_a_short_message(project):
    (project.folder / "empty").mkdir()
    project.run(f"model.path={project.folder / 'empty'}", expect=2)
    assert "Cannot load the model" in project.output() and "Traceback" not in project.output()


@pytest.mark.slow
def test_a_trainer_whose_explorer_died_says_what_it_waits_for(project):
    trainer, explorer = (project.start(command, "trainer.steps=999") for command in ("train", "explore"))
    until(project.step)
    explorer.kill()
    until(lambda: "no explorer is running: start one with `rollbook explore`" in project.output())
    assert trainer.is_alive() and "more group(s) for step" in project.output()


@pytest.mark.slow
def test_a_workflow_that_holds_the_interpreters_lock_is_shown_and_ended(project):
    settings = (f"explorer.workflow={PLUGINS}:holds_the_interpreters_lock", "explorer.timeout=0.1")
    project.finish(project.start("explore", *settings), expect=1)
    assert "in holds_the_interpreters_lock" in project.output()
