"""Whole runs in which nothing goes wrong."""

import json
import subprocess

import numpy as np
import pytest
import torch
import transformers

from rollbook import Experience, Group, open_buffer
from tests.conftest import DURABLE, as_slow
from tests.project import PLUGINS, Project, until
from tests.records import column


@pytest.mark.parametrize("storage", DURABLE)
def test_a_run_trains_its_tasks_in_order_on_policy_and_leaves_a_model(project, url, tiny_model):
    project.run(f"buffer.url={url}", "explorer.temperature=0.6")
    assert project.batches() == [[f"train:{n}:0", f"train:{n + 1}:0"] for n in (0, 2, 4, 6)]
    assert all(row["policy_version"] == row["step"] - 1 for row in project.history())
    assert max(project.metric("train/logprob_gap").values()) < 1e-5
    assert list(project.metric("eval/reward")) == [0, 4]
    assert column(project, "SELECT DISTINCT status FROM experiences WHERE split = 'eval'") == [None]
    project.check_accounts(0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert not torch.equal(load(project.run_dir / "model").lm_head.weight, load(tiny_model).lm_head.weight)
    assert "Held-out reward after step 4" in project.output()


def test_the_reward_rises(project):
    project.run("trainer.steps=25", "trainer.learning_rate=0.003", "evaluation.samples=16")
    before, after = project.metric("eval/reward").values()
    assert after > before + 0.8


@pytest.mark.slow
def test_the_workers_may_start_in_either_order(project, tmp_path, tiny_model):
    explorer = project.start("explore")
    until(lambda: "held-out reward" in project.output())
    project.finish(project.start("train"), explorer)
    with Project(tmp_path / "other", tiny_model) as other:
        trainer = other.start("train")
        until((other.run_dir / "config.yaml").exists)
        other.finish(other.start("explore"), trainer)
        assert project.history() == other.history()


def test_the_stock_shell_reads_the_views_during_a_run(project):
    workers = [project.start(command, "trainer.steps=1000") for command in ("train", "explore")]
    until(project.step)
    query = "SELECT count(*) FROM experiences e JOIN training_log t ON t.experience_id = e.id WHERE step = 1"
    shell = ["sqlite3", "-cmd", ".timeout 5000", project.run_dir / "book.db", query]
    assert subprocess.check_output(shell) == b"12\n"
    assert all(worker.is_alive() for worker in workers)


def test_ten_groups_at_four_a_step_train_as_four_four_two(project):
    project.write_tasks([{}] * 10)
    project.run("tasks.epochs=1", "trainer.groups_per_step=4", "trainer.steps=9")
    assert [len(batch) for batch in project.batches()] == [4, 4, 2]
    assert list(project.metric("eval/reward")) == [0, 3]


def test_one_overlong_task_among_ten_is_counted_and_nine_train(project):
    project.write_tasks([{"question": "1" * 300} if n == 3 else {} for n in range(10)])
    project.run("tasks.epochs=1", "trainer.steps=9")
    assert sum(map(len, project.batches())) == 9
    assert sum(project.metric("dropped/prompt_truncated").values()) == 1
    assert "1 by prompt_truncated" in project.output()


def test_a_dropped_group_is_replaced_by_the_next_task(project):
    project.run(f"operators=[{PLUGINS}:drop_odd_tasks]", "trainer.steps=2")
    assert project.batches() == [["train:0:0", "train:2:0"], ["train:4:0", "train:6:0"]]
    project.check_accounts(0)


@pytest.mark.parametrize(
    ("settings", "status", "trainable"),
    [
        (["explorer.truncated_reward=null"], "dropped", False),
        (["operators=[mask_response_truncated]"], "trained", False),
        ([], "trained", True),
    ],
)
def test_what_becomes_of_a_truncated_response(project, settings, status, trainable):
    project.run(*settings)
    truncated = project.query("SELECT * FROM experiences WHERE finish_reason = 'length' AND split = 'train'")
    assert {(row["status"], row["trainable_tokens"] > 0) for row in truncated} == {(status, trainable)}
    expected = "SELECT sum(trainable_tokens) FROM experiences WHERE status = 'trained'"
    assert [sum(project.metric("train/tokens").values())] == column(project, expected)


def test_groups_outside_where_do_not_count_toward_capacity(project):
    project.run("buffer.where=prompt LIKE '1%'", "trainer.steps=2")
    assert project.batches() == [["train:1:0", "train:10:0"], ["train:11:0", "train:12:0"]]
    assert set(column(project, "SELECT status FROM experiences WHERE task_id = 'train:2'")) == {"ready"}


@pytest.mark.parametrize("strategy", ["{name: priority, update: advantage}", *as_slow("fifo", "random", "lru", "lfu")])
def test_replay_still_admits_new_groups_every_step(project, strategy):
    project.run(f"buffer.strategy={strategy}", "buffer.max_uses=2", "trainer.groups_per_step=4", "trainer.steps=5")
    seen = set()
    for batch in project.batches():
        assert len(batch) == 4 and len(set(batch) - seen) >= 2
        seen |= set(batch)
    assert len(seen) < 20
    project.check_accounts(0, max_uses=2)


def test_between_syncs_a_strategy_chooses_among_all_the_groups_however_slow_some_are(project):
    project.write_tasks([{}] * 5 + [{"seconds": 1}])
    settings = (f"buffer.strategy={PLUGINS}:Newest", f"explorer.workflow={PLUGINS}:slow_on_some_rows")
    project.run(*settings, "sync.interval=3", "trainer.steps=3")
    assert project.batches() == [[f"train:{n}:0", f"train:{n + 1}:0"] for n in (4, 2, 0)]


def test_a_users_storage_and_strategy_plug_in(project):
    settings = [f"buffer.storage={PLUGINS}:ReversedStorage", f"buffer.strategy={PLUGINS}:Newest"]
    settings += ["sync.max_staleness=null", "tasks.epochs=1", "trainer.steps=1", "explorer.concurrency=6"]
    project.write_tasks([{}] * 6)
    project.finish(project.start("explore", *settings))
    project.finish(project.start("train", *settings))
    assert (project.run_dir / "reversed.db").exists()
    assert project.batches() == [["train:4:0", "train:5:0"]]


def test_a_policy_that_is_no_language_model_learns_from_a_filled_buffer(project):
    seen = np.eye(3, dtype=np.float32)

    def game(sign, door):
        fields = {"tokens": [door], "action_mask": [1], "finish_reason": "stop"}
        return Experience(**fields, reward=float(door == sign), inputs={"seen": seen[[sign]]})

    with open_buffer(f"sqlite:///{project.run_dir}/book.db") as buffer:
        buffer.put(Group(id=str(n), experiences=[game(n % 3, door) for door in range(3)]) for n in range(60))
    settings = ["model.path=doors", f"model.policy={PLUGINS}:Doors", "tasks.path=null", "trainer.learning_rate=0.1"]
    project.finish(project.start("train", *settings, "trainer.steps=100", "trainer.save_every=100"))
    weights = project.weights()
    assert project.step() == 30
    assert (weights["weight"].T + weights["bias"]).argmax(-1).tolist() == [0, 1, 2]


def test_the_run_folder_keeps_the_newest_checkpoints_and_weights_only(project):
    project.run("trainer.steps=7", "trainer.save_every=2")
    assert sorted(path.name for path in (project.run_dir / "checkpoints").iterdir()) == ["step-000006", "step-000007"]
    assert len(list((project.run_dir / "weights").iterdir())) <= 2
    assert json.loads((project.run_dir / "model/config.json").read_text())["model_type"] == "llama"
