"""Operators with state, batches and added groups in whole runs of the tiny model."""

import json
import signal
from pathlib import Path

import pytest
import torch

from rollbook.launcher.replay import create_replay, rescore_run
from tests.project import Project
from tests.records import column

PLUGINS = Path(__file__).with_name("plugins.py")
GROUPS = "SELECT DISTINCT group_id, parent_id, added_by, dropped_by, info FROM experiences WHERE split = 'train'"
STATE = "SELECT operator, key, value, group_id FROM operator_state ORDER BY id"


def settings(project):
    operators = [
        {"name": f"{PLUGINS}:slow_number", "concurrency": 4},
        {"name": f"{PLUGINS}:drop_worst_of_batch", "batch": 3, "kill_file": str(project.folder / "kill")},
        f"{PLUGINS}:number_in_order",
        "drop_near_duplicates",
        f"{PLUGINS}:write_answers",
    ]
    sizes = "trainer.steps=3", "trainer.groups_per_step=4", "explorer.group_size=3", "tasks.eval_path=null"
    return f"operators={json.dumps(operators)}", *sizes


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    with Project(tmp_path_factory.mktemp("unbroken"), tiny_model) as project:
        project.run(*settings(project))
        yield project


@pytest.mark.slow
def test_a_killed_run_gives_the_results_of_an_unbroken_one(project, unbroken):
    (project.folder / "kill").write_text("8")
    trainer, explorer = (project.start(command, *settings(project)) for command in ("train", "explore"))
    explorer.join(60)
    trainer.kill()
    project.finish(trainer, explorer, expect=-signal.SIGKILL)
    assert 0 < len(project.query(STATE)) < len(unbroken.query(STATE))
    project.run(*settings(project))
    assert project.query(GROUPS) == unbroken.query(GROUPS)
    assert project.query(STATE) == unbroken.query(STATE)
    assert project.history() == unbroken.history()
    torch.testing.assert_close(project.weights(), unbroken.weights(), atol=1e-6, rtol=0)
    project.check_accounts(0)


def test_added_groups_train_as_examples_beside_their_parent_or_in_its_place(unbroken):
    # The batch operator drops task 2. `write_answers` drops tasks 0 and 4, and adds to them and to task 6.
    assert unbroken.batches()[0] == [
        "train:0:0+1",
        "train:0:0+2",
        "train:1:0",
        "train:3:0",
        "train:4:0+1",
        "train:4:0+2",
    ]
    assert {"train:6:0", "train:6:0+1", "train:6:0+2"} <= set(unbroken.batches()[1])
    [added] = unbroken.query("SELECT * FROM experiences WHERE group_id = 'train:6:0+1'")
    expected = {"parent_id": "train:6:0", "added_by": "write_answers", "task_id": "train:6", "policy_version": None}
    assert added.items() >= (expected | {"response": "7", "status": "trained", "source": "train"}).items()
    assert unbroken.metric("operator/write_answers/added")[1] == 4
    assert unbroken.metric("operator/number_in_order/number")[1] == 2.5
    assert unbroken.metric("train/expert_loss")[1] > 0
    lengths = column(unbroken, "SELECT response_tokens FROM experiences WHERE policy_version = 0")
    assert unbroken.metric("rollout/response_tokens")[1] == pytest.approx(sum(lengths) / len(lengths))
    unbroken.check_accounts(0)


def test_apply_sees_the_state_as_it_was_and_leaves_it_alone(unbroken, tmp_path):
    before = unbroken.query(STATE)
    operators = f"operators=[{PLUGINS}:slow_number, {PLUGINS}:number_in_order, {PLUGINS}:write_answers]"
    report = rescore_run(str(unbroken.run_dir), [operators], None)
    assert report.counts["rescored"] == 0
    assert report.counts["added by operators"] == 2 * ((report.groups + 1) // 2)
    copy = Project(tmp_path, unbroken.model)
    rescore_run(str(unbroken.run_dir), [operators], copy.run_dir)
    infos = column(
        copy, "SELECT DISTINCT info FROM experiences WHERE group_id IN ('train:1:0', 'train:5:0') ORDER BY id"
    )
    assert [(info["number"], info["answer"]) for info in map(json.loads, infos)] == [(2, 2), (6, 6)]
    assert unbroken.query(STATE) == before


def test_a_short_replay_continues_from_the_state_as_it_was(project, unbroken):
    before = unbroken.query(STATE)
    create_replay(str(unbroken.run_dir), project.run_dir, None, ["trainer.steps=1"])
    assert 0 < len(project.query(STATE)) < len(before)
    project.config = project.run_dir / "config.yaml"
    project.run("trainer.steps=3")
    assert project.history() == unbroken.history()
    assert project.query(STATE) == unbroken.query(STATE) == before
    project.check_accounts(0)


def test_excluding_a_rollout_excludes_the_groups_that_were_added_from_it(project, unbroken):
    create_replay(str(unbroken.run_dir), project.run_dir, "group_id = 'train:6:0'", [])
    excluded = column(project, "SELECT DISTINCT group_id FROM experiences WHERE dropped_by = 'excluded' ORDER BY 1")
    assert excluded == ["train:6:0", "train:6:0+1", "train:6:0+2"]
