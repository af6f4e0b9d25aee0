"""Explorers share an evaluation, and an asynchronous run trains on meanwhile."""

import asyncio
import json
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from rollbook import RollbookError, open_buffer
from rollbook.buffer import read
from rollbook.config import Config
from rollbook.coordinator import evaluations, outdated_groups, run_state
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import read_eval_datasets
from rollbook.explorer.evaluation import evaluate
from rollbook.explorer.rollout import RolloutRunner
from rollbook.launcher import run_dir
from rollbook.sync import evaluation_weights
from tests.explorer import stage
from tests.explorer.test_evaluation import ENDLESS
from tests.project import until
from tests.records import column

REWARDS = "tests.explorer.test_evaluation"
PROMPTS = ["0.1", "-0.7", "fail early", ENDLESS, "0.3", "1", "none", "0.9", "0.2", "1", "0.6", "0.4"]
played: Counter[str] = Counter()
stuck_prompts: set[str] = set()


async def counted(task, chat):
    played[chat.episode_id] += 1
    while task.prompt in stuck_prompts:
        await asyncio.sleep(0.01)
    if task.prompt == "fail early":
        raise RuntimeError("as asked")
    await chat.send(task.prompt)


class Explorers:
    """Explorers of one run in this process, with a model that repeats each prompt."""

    def __init__(self, url, folder, prompts, reward=f"{REWARDS}:echoed_number"):
        played.clear()
        stuck_prompts.clear()
        (folder / "eval.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
        self.config = Config(
            run_dir=folder,
            model={"path": "tiny", "max_response_tokens": 6},
            tasks={"eval_path": folder / "eval.jsonl"},
            explorer={"workflow": f"{__name__}:counted", "reward": reward, "retries": 0},
        )
        self._stack = ExitStack()
        self.buffer = self._stack.enter_context(open_buffer(url))
        self.storage = self.buffer._storage

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def join(self):
        return self._stack.enter_context(Worker(self.storage, "explorer", RunLimits(1, 1), {}))

    async def evaluate(self, worker):
        runner = RolloutRunner(self.config, stage.Prompted(stage.policy("{{ messages[0].content }}"), str))
        await evaluate(self.config, worker, runner, read_eval_datasets(self.config), 0)

    def evaluate_together(self, count):
        async def run(members):
            await asyncio.gather(*map(self.evaluate, members))

        asyncio.run(run([self.join() for _ in range(count)]))

    async def until_stored(self, count):
        while not (progress := self.storage.read(evaluations.progress)) or progress.done < count:
            await asyncio.sleep(0.01)

    def outcome(self):
        with self.storage.query("SELECT name, value FROM metrics") as (_, rows):
            metrics = dict(rows)
        sampled = metrics.pop("eval/entropy")  # Batches of other shapes round differently.
        episodes = column(self.buffer, "SELECT episode_id FROM experiences ORDER BY 1")
        return metrics, round(sampled, 3), episodes, column(self.buffer, "SELECT episode_id FROM failures")


def test_each_task_is_played_once_and_the_result_is_that_of_one_explorer(new_url, tmp_path):
    with Explorers(new_url(), tmp_path, PROMPTS) as alone:
        alone.evaluate_together(1)
        expected = alone.outcome()
    with Explorers(new_url(), tmp_path, PROMPTS) as three:
        three.evaluate_together(3)
        assert list(played.values()) == [1] * len(PROMPTS)
        assert three.outcome() == expected
        assert three.storage.read(evaluations.progress) is None
    assert expected[0]["eval/reward"] == pytest.approx((3.8 - 3 * 0.7) / 12)


def test_a_late_explorer_finishes_what_a_dead_one_had_not_stored(tmp_path):
    async def run():
        stuck_prompts.add("1")
        with Worker(explorers.storage, "explorer", RunLimits(1, 1), {}) as first:
            evaluating = asyncio.create_task(explorers.evaluate(first))
            await explorers.until_stored(9)
            taking_over = asyncio.create_task(explorers.evaluate(explorers.join()))
            evaluating.cancel()
            await asyncio.wait([evaluating])
            assert explorers.storage.read(run_state.get, run_state.EVALUATED) is None
            stuck_prompts.clear()
        await taking_over

    with Explorers(f"sqlite:///{tmp_path}/book.db", tmp_path, PROMPTS) as explorers:
        asyncio.run(run())
        metrics, _, episodes, failures = explorers.outcome()
    assert {episode for episode, count in played.items() if count > 1} == {"eval:2@0/0", "eval:5@0/0", "eval:9@0/0"}
    assert (metrics["eval/episodes"], len(episodes), failures) == (12, 11, ["eval:2@0/0"])


def test_an_evaluation_is_given_up_only_when_no_explorer_can_load_its_weights(url, tmp_path):
    with Explorers(url, tmp_path, ["1"]) as explorers:
        write, first, second = explorers.storage.write, explorers.join().id, explorers.join().id
        write(evaluations.begin, 2, ["a", "b"], [])
        assert write(evaluations.claim, first, 2, 2, 0, 1) == ["a"]
        write(evaluations.report_failure, first, 2, "a", "{}")
        assert write(evaluations.withdraw, first, 2) == "left to others"
        assert write(evaluations.claim, second, 2, 2, 0, 1) == ["a"]
        assert write(evaluations.withdraw, second, 2) == "given up"
        assert write(evaluations.withdraw, first, 2) == "ended"
        assert write(evaluations.withdraw, second, 4) == "left to others"


def test_an_unfinished_evaluation_under_other_settings_leaves_no_records(url, tmp_path):
    async def interrupt():
        stuck_prompts.add("1")
        evaluating = asyncio.create_task(first.evaluate(first.join()))
        await first.until_stored(1)
        evaluating.cancel()

    with Explorers(url, tmp_path, ["0.5", "1"]) as first:
        asyncio.run(interrupt())
        first.storage.write(outdated_groups.forget_unfinished_evaluation)
        with Explorers(url, tmp_path, ["0.5", "1"], "tests.plugins:constant") as second:
            second.evaluate_together(1)
            assert column(second.buffer, "SELECT reward FROM experiences") == [1, 1]


@pytest.mark.parametrize("first_prompts", [["1"] * 8, [ENDLESS] * 9])
def test_all_explorers_leave_out_a_reward_that_ranks(tmp_path, first_prompts, caplog):
    reward = [f"{REWARDS}:echoed_number", {"name": f"{REWARDS}:shortest", "batch": True}]
    with Explorers(f"sqlite:///{tmp_path}/book.db", tmp_path, [*first_prompts, *"0101"], reward) as explorers:
        explorers.evaluate_together(3)
        metrics = explorers.outcome()[0]
        assert column(explorers.buffer, "SELECT max(reward) FROM experiences") == [1]
    assert metrics["eval/relative_rewards"] == caplog.text.count("ranks the responses") == 1


def test_an_evaluation_in_which_every_task_fails_stores_only_the_failures(tmp_path):
    with Explorers(f"sqlite:///{tmp_path}/book.db", tmp_path, ["junk"] * 4) as explorers:
        with pytest.raises(RollbookError, match="No held-out task could be scored"):
            explorers.evaluate_together(2)
        assert not explorers.storage.read(run_state.has_groups)
        assert column(explorers.buffer, "SELECT DISTINCT stage FROM failures") == ["reward"]


def test_versions_are_skipped_rather_than_fill_the_disk(tmp_path, caplog):
    with Explorers(f"sqlite:///{tmp_path}/book.db", tmp_path, ["1"]) as explorers:
        evaluation = explorers.config.evaluation.model_copy(update={"every": 2})
        config, worker = explorers.config.model_copy(update={"evaluation": evaluation}), explorers.join()

        def scheduled(steps):
            return [step for step in steps if evaluation_weights.schedule_if_due(config, worker, step, dict)]

        assert scheduled(range(20)) == list(range(0, 17, 2))
        assert "Version 18 will not be evaluated" in caplog.text
        explorers.storage.write(evaluations.end, 14, {})
        assert scheduled(range(19, 22)) == [20]
        assert sorted(int(path.stem) for path in tmp_path.glob("eval_weights/*")) == [16, 20]


async def outlasts_training(task, chat):
    """A held-out episode takes a turn, waits until the trainer is three steps further or done, and takes another."""

    def last_step():
        with closing(sqlite3.connect(Path(task.row["run_dir"], "book.db"))) as database:
            return database.execute("SELECT coalesce(max(step), 0) FROM training_log").fetchone()[0]

    await chat.send(task.prompt)
    if chat.evaluating:
        goal = min(int(chat.episode_id.partition("@")[2].partition("/")[0]) + 3, 6)
        while last_step() < goal:
            time.sleep(0.02)
        await chat.send("Again.")


def outlasting_settings(project, *overrides):
    project.write_tasks([{"run_dir": str(project.run_dir)}] * 4, "eval.jsonl")
    return (
        *("trainer.steps=6", "trainer.learning_rate=0.01", "sync.max_staleness=1", "evaluation.every=2"),
        *(f"explorer.workflow={__name__}:outlasts_training", "explorer.stop=['1', '2', '3', '+']", *overrides),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("method", "explorer_count"), [("checkpoint", 1), ("nccl", 2)])
def test_training_goes_on_and_each_episode_is_sampled_from_the_evaluated_weights(project, method, explorer_count):
    settings = outlasting_settings(project, f"sync.method={method}", "trainer.save_every=2")
    settings += ("trainer.keep_checkpoints=3",)
    explorers = [project.start("explore", *settings) for _ in range(explorer_count)]
    project.finish(project.start("train", *settings), *explorers)
    project.check_accounts(1)
    assert project.metric("eval/episodes") == {0: 4, 2: 4, 4: 4, 6: 4}
    assert not list(project.run_dir.glob("eval_weights/*"))

    def evaluated_records(location, version):
        with run_dir.open_readonly(str(location)) as storage:
            with storage.query(f"SELECT seq FROM groups WHERE id LIKE '%@{version}' ORDER BY id") as (_, rows):
                group_pks = [group_pk for (group_pk,) in rows]
            return [
                record for group in storage.read(read.load_groups, group_pks).groups for record in group.experiences
            ]

    for version in (0, 2, 4, 6):
        assert {record.policy_version for record in evaluated_records(project.run_dir, version)} == {version}
    checkpoint = project.run_dir / "checkpoints/step-000002"
    project.finish(project.start("eval", *settings, "--checkpoint", str(checkpoint)))
    in_run, alone = evaluated_records(project.run_dir, 2), evaluated_records(project.run_dir / "evals/001.db", 2)
    assert any(record.turn for record in in_run)
    for record, reference in zip(in_run, alone, strict=True):
        assert record.logprobs == pytest.approx(reference.logprobs, abs=1e-4)


@pytest.mark.slow
def test_a_restarted_explorer_evaluates_the_saved_versions_and_skips_a_damaged_one(project):
    settings = ("sync.max_staleness=null", "tasks.epochs=1", "trainer.steps=6", "evaluation.every=2")
    project.write_tasks([{}] * 12)
    project.finish(project.start("explore", *settings))
    project.finish(project.start("train", *settings))
    (project.run_dir / "eval_weights/000002.safetensors").write_bytes(b"damaged")
    project.finish(project.start("explore", *settings))
    assert list(project.metric("eval/episodes")) == [0, 4, 6]
    assert "Version 2 is not evaluated" in project.output()


async def slow_when_held_out(task, chat):
    await chat.send(task.prompt)
    if chat.evaluating:
        await asyncio.sleep(0.5)
        await chat.send("Again.")


@pytest.mark.slow
def test_an_explorer_that_cannot_see_the_saved_weights_keeps_the_version_that_it_evaluates(project):
    settings = (
        *("sync.method=nccl", "sync.interval=2", "sync.max_staleness=2", "evaluation.every=2"),
        *(f"explorer.workflow={__name__}:slow_when_held_out", f"buffer.url=sqlite:///{project.folder}/book.db"),
    )
    secret = {"ROLLBOOK_SYNC_SECRET": "the same text for both workers"}
    trainer = project.start("train", *settings, variables=secret)
    explorer = project.start("explore", *settings, f"run_dir={project.folder}/elsewhere", variables=secret)
    until(project.step)
    (project.folder / "elsewhere/weights").symlink_to(project.run_dir / "weights")  # The final version is a file.
    project.finish(trainer, explorer)
    assert project.metric("eval/episodes") == {0: 4, 2: 4, 4: 4}
