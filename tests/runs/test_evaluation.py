"""Several sources, several held-out sets, `rollbook eval` and `rollbook import`."""

import itertools
import statistics
from contextlib import closing
from types import SimpleNamespace

import pytest

from rollbook import Group, open_buffer
from rollbook.buffer.storages import SqliteStorage
from rollbook.config import Config
from rollbook.config.resume import resume_invariants
from rollbook.coordinator import run_state
from rollbook.explorer.evaluation_metrics import SetResults, TaskResult, pooled_metrics
from rollbook.launcher.evaluation import _lowest_rewards
from tests.project import PLUGINS
from tests.records import column, group, record


def test_pass_at_k_is_the_share_of_all_draws_of_k_and_the_error_is_over_tasks():
    rewards = [[1, 0, 0, 0, 1], [0, 0, 0, 0, 0], [1, 1, 0.5, 1, 1]]
    tasks = [TaskResult.of(group(n, samples)) for n, samples in enumerate(rewards)]
    metrics = pooled_metrics([SetResults(tasks)], "eval", 1)
    for k in (1, 2, 4, 5):
        draws = [max(draw) >= 1 for samples in rewards for draw in itertools.combinations(samples, k)]
        assert metrics[f"eval/pass@{k}"] == pytest.approx(statistics.mean(draws))
    assert metrics["eval/reward_se"] == pytest.approx(statistics.stdev(map(statistics.mean, rewards)) / 3**0.5)
    truncated = Group(id="g", experiences=[record(finish_reason="length", reward=1), record(reward=1)])
    assert pooled_metrics([SetResults([TaskResult.of(truncated)])], "eval", 1)["eval/pass@1"] == 0.5


def test_each_source_and_each_held_out_set_has_its_own_workflow_reward_and_metrics(project):
    train, held_out = project.folder / "train.jsonl", project.folder / "eval.jsonl"
    custom = {"reward": f"{PLUGINS}:constant", "workflow": "tests.explorer.workflows.test_workflows:three_turns"}
    sources = [{"name": "plain", "path": str(train), "weight": 3}, {"name": "talk", "path": str(train), **custom}]
    sets = [
        {"name": "easy", "path": str(held_out), "reward": custom["reward"]},
        {"name": "hard", "path": str(held_out)},
    ]
    settings = ["tasks.path=null", "tasks.eval_path=null", f"tasks.sources={sources}", f"evaluation.sets={sets}"]
    settings += [
        "evaluation.every=2",
        "evaluation.samples=4",
        "evaluation.max_response_tokens=200",
        "model.max_response_tokens=30",
    ]
    project.run(*settings)
    by_source = "SELECT substr(task_id, 1, 4), count(DISTINCT group_id), max(turn) FROM experiences "
    by_source += "WHERE split = 'train' GROUP BY 1"
    assert [tuple(row.values()) for row in project.query(by_source)] == [("plai", 6, 0), ("talk", 2, 2)]
    assert project.metric("eval/easy/reward") == project.metric("eval/easy/pass@4") == {0: 1, 2: 1, 4: 1}
    assert project.metric("eval/hard/reward")[0] < project.metric("eval/reward")[0] < 1
    assert column(project, "SELECT max(response_tokens) > 30 FROM experiences GROUP BY split ORDER BY split") == [1, 0]
    assert project.query("SELECT 1 FROM training_log WHERE group_id LIKE '%@%'") == []


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "metric"), [("grpo", "eval/reward"), ("sft", "eval/loss")])
def test_eval_scores_the_base_model_or_a_checkpoint_as_the_run_did(project, algorithm, metric):
    settings = [f"trainer.algorithm={algorithm}", "trainer.learning_rate=0.01", "evaluation.samples=8"]
    project.finish(*(project.start(command, *settings) for command in ["train"] + ["explore"] * (algorithm == "grpo")))
    for number, (step, score) in enumerate(project.metric(metric).items(), 1):
        checkpoint = ["--checkpoint", f"{project.run_dir}/checkpoints/step-000004"] * (step > 0)
        project.finish(project.start("eval", *settings, *checkpoint))
        with open_buffer(f"sqlite:///{project.run_dir}/evals/00{number}.db") as buffer:
            assert column(buffer, f"SELECT value FROM metrics WHERE name = '{metric}'") == [pytest.approx(score)]
            assert column(buffer, "SELECT DISTINCT split FROM experiences") == ["eval"]
    project.finish(project.start("eval", "--checkpoint", str(project.folder)), expect=2)
    project.finish(project.start("eval", *checkpoint, "model.lora={}"), expect=2)
    assert "was trained with model.lora=null" in project.output()
    assert "is not a complete checkpoint" in project.output() and "Traceback" not in project.output()


def test_eval_takes_the_lowest_reward_from_a_run_that_scored_alike(tmp_path):
    config = Config(run_dir=tmp_path, model={"path": "base"})
    with closing(SqliteStorage(tmp_path / "book.db")) as storage:
        storage.write(run_state.put, "explorer_settings", resume_invariants(config, "explorer"))
        storage.write(run_state.put_metrics, 2, {"eval/lowest_reward": -1.0})
    trained = Config(run_dir=tmp_path, model={"path": "trained"})
    assert _lowest_rewards(trained, tmp_path, None) == {"eval/lowest_reward": -1}
    assert _lowest_rewards(config, tmp_path, SimpleNamespace(version=4)) == {"eval/lowest_reward": -1}
    rescored = Config(run_dir=tmp_path, model={"path": "trained"}, evaluation={"reward": f"{PLUGINS}:constant"})
    for unrelated in ((config, tmp_path), (rescored, tmp_path), (trained, tmp_path / "no run")):
        assert _lowest_rewards(*unrelated, None) == {}


def test_import_puts_a_dataset_in_a_buffer_that_a_trainer_uses_up(project, tiny_model):
    (file := project.folder / "my pairs.csv").write_text(
        "Prompt;good;bad\n1+1;2;3\n1+2;3;" + "4" * 2000 + "\n2+2;4;5\n"
    )
    config, project.config = project.config, file
    keys = ["tasks.chosen_key=good", "tasks.rejected_key=bad"]
    project.finish(project.start("import", str(project.run_dir), *keys), expect=2)
    for _ in range(2):
        project.finish(project.start("import", str(project.run_dir), f"model.path={tiny_model}", *keys))
    for message in ("Add model.path", "1 row(s) are longer than 1,024", "Stored 3 group(s).", "3 were there already"):
        assert message in project.output()
    project.config = config
    project.finish(project.start("train", "trainer.algorithm=dpo", "tasks.path=null", "tasks.eval_path=null"))
    assert (
        column(project, "SELECT status FROM experiences ORDER BY id")
        == ["trained"] * 2 + ["dropped"] * 2 + ["trained"] * 2
    )
