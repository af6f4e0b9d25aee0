"""What an evaluation reports, on the real engine and buffer."""

import asyncio
import json
import random
import statistics
from collections import Counter
from contextlib import closing

import pytest

from rollbook.buffer.storages import SqliteStorage
from rollbook.config import Config
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import read_eval_datasets
from rollbook.experience import DatasetTask
from rollbook.explorer.evaluation import evaluate
from rollbook.explorer.rewards.rescorer import Rescorer
from rollbook.explorer.rollout import RolloutRunner
from rollbook.launcher import summary
from tests.explorer import stage
from tests.records import record

HERE = __name__
ENDLESS = "x" * 20
NOISE = random.Random(0)


def echoed_number(response, task):
    return None if response == "none" else float(response)


def echoed_numbers(responses, task):
    return [float(response.split()[0]) for response in responses]


def noisy_in_batches(responses, task):
    return [NOISE.random() for _ in responses]


def always_right(completions, **kwargs):
    return [1.0] * len(completions)


def shortest(responses, task):
    return [float(len(response) == min(map(len, responses))) for response in responses]


def fewest_tokens(completion_ids, **kwargs):
    return shortest(completion_ids, None)


def majority(responses, task):
    answers = [response.split()[0] for response in responses]
    return [float(answer == Counter(answers).most_common()[0][0]) for answer in answers]


def pairwise(responses, task):
    return [sum(response > other for other in responses) / (len(responses) - 1) for response in responses]


def best_answer(responses, task):
    scores = [response == task.answer for response in responses]
    return [float(score == max(scores)) for score in scores]


def almost_one(response, task):
    return {str(part): 0.1 for part in range(10)}


async def fails_on_request(task, chat):
    if task.prompt == "fail early" or await chat.send(task.prompt) == "fail":
        raise RuntimeError("as asked")


async def gives_five(task, chat):
    await chat.send(task.prompt)
    return 5.0


@pytest.fixture
def evaluated(tmp_path):
    """Evaluate, as the next version, a model that repeats each prompt. A dictionary of prompts makes named sets."""
    policy, versions = stage.policy("{{ messages[0].content }}"), iter(range(9))

    def write(name, prompts):
        rows = ({"prompt": prompt, "answer": "9"} for prompt in prompts)
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return path

    def run(prompts, evaluation=None, set_rewards=None, **explorer):
        tasks, evaluation, version = {}, evaluation or {}, next(versions)
        if isinstance(prompts, dict):
            rewards = set_rewards or {}
            evaluation["sets"] = [
                {"name": name, "path": write(name, rows), "reward": rewards.get(name)} for name, rows in prompts.items()
            ]
        else:
            tasks["eval_path"] = write("eval", prompts)
        explorer = {"reward": f"{HERE}:echoed_number", "retries": 0} | explorer
        model = {"path": "tiny", "max_response_tokens": 6}
        config = Config(run_dir=tmp_path, model=model, tasks=tasks, explorer=explorer, evaluation=evaluation)

        async def play():
            runner = RolloutRunner(config, stage.Prompted(policy, lambda prompt: prompt))
            await evaluate(config, worker, runner, read_eval_datasets(config), version)

        asyncio.run(play())
        summary.print_summary(config, storage)
        with storage.query(f"SELECT name, value FROM metrics WHERE step = {version}") as (_, rows):
            return {name.removeprefix("eval/"): value for name, value in rows}

    with (
        closing(SqliteStorage(tmp_path / "book.db")) as storage,
        Worker(storage, "explorer", RunLimits(1, 1), {}) as worker,
    ):
        yield run


@pytest.mark.parametrize(
    ("prompts", "truncated_reward", "counted"),
    [
        (["1", "1", ENDLESS, ENDLESS], None, [1, 1, 0, 0]),
        (["1", "0.5", ENDLESS], None, [1, 0.5, 0]),
        (["1", "-2", ENDLESS], None, [1, -2, -2]),
        (["1", "-2", ENDLESS], -0.5, [1, -2, -0.5]),
        ([ENDLESS, ENDLESS], None, [0, 0]),
    ],
)
def test_a_truncated_episode_counts_in_the_mean_and_its_error(evaluated, prompts, truncated_reward, counted):
    metrics = evaluated(prompts, {"samples": 2}, truncated_reward=truncated_reward)
    assert metrics["reward"] == pytest.approx(statistics.mean(counted))
    assert metrics["reward_se"] == pytest.approx(statistics.stdev(counted) / len(counted) ** 0.5)
    finished = [float(prompt) for prompt in prompts if prompt != ENDLESS]
    assert metrics.get("reward_finished") == (statistics.mean(finished) if finished else None)


def test_running_out_of_tokens_where_it_used_to_be_wrong_does_not_raise_the_reward(evaluated, capsys):
    assert evaluated(["1", "-1"])["reward"] == evaluated(["1", ENDLESS])["reward"] == 0
    assert "0.000 (standard error 1.000, 2 episodes, 50% truncated, 1.000 over the rest)" in capsys.readouterr().out


def test_sets_share_their_lowest_reward_only_if_they_are_scored_alike(evaluated, capsys):
    prompts = {"easy": ["1", "-1"], "hard": [ENDLESS], "other": ["1", ENDLESS]}
    metrics = evaluated(prompts, set_rewards={"other": "tests.plugins:constant"})
    assert [metrics[f"{name}/reward"] for name in prompts] == [0, -1, 0.5]
    assert metrics["reward"] == 0
    assert "eval/hard/reward: -1.000 (1 episodes, 100% truncated)" in capsys.readouterr().out


def test_failed_and_declined_episodes_count_as_the_lowest_reward(evaluated):
    metrics = evaluated(["1"] * 4 + ["fail early", "fail", "junk", "none"], workflow=f"{HERE}:fails_on_request")
    assert (metrics["reward"], metrics["pass@1"], metrics["reward_finished"]) == (0.5, 0.5, 1)
    assert (metrics["episodes"], metrics["failed"], metrics["declined"]) == (8, 3 / 8, 1 / 8)


@pytest.mark.parametrize("broken", [["1", "junk", "junk"], ["1", "none", "none"], ["none", ENDLESS, ENDLESS]])
def test_a_set_that_was_mostly_not_scored_has_no_reward(evaluated, broken, capsys):
    metrics = evaluated({"sound": ["1"] * 5, "broken": broken})
    assert metrics["sound/reward"] == 1
    assert not metrics.keys() & {"reward", "reward_se", "pass@1", "broken/reward", "broken/pass@1"}
    assert "before training: not measured" in capsys.readouterr().out


def test_a_reward_that_misses_the_threshold_by_rounding_passes(evaluated):
    assert evaluated(["1"], reward=f"{HERE}:almost_one")["pass@1"] == 1


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("name", ["shortest", "fewest_tokens", "majority", "pairwise", "best_answer"])
def test_a_reward_that_ranks_within_a_group_is_left_out(evaluated, name, samples, capsys):
    ranking = {"name": f"{HERE}:{name}", "batch": True}
    assert not evaluated(["1", "0"], {"samples": samples}, reward=ranking).keys() & {"reward", "pass@1"}
    assert "evaluation.reward can name another" in capsys.readouterr().out
    metrics = evaluated(["1", "0"], {"samples": samples}, reward=[f"{HERE}:echoed_number", ranking])
    assert (metrics["reward"], metrics["pass@1"], metrics["relative_rewards"]) == (0.5, 0.5, 1)


def test_a_ranking_that_is_named_for_evaluation_needs_several_samples(evaluated):
    voting = {"name": f"{HERE}:majority", "batch": True}
    assert "reward" not in evaluated(["1", "0"], {"reward": voting})
    assert evaluated(["1", "0"], {"reward": voting, "samples": 2})["reward"] == 1


@pytest.mark.parametrize(("name", "mean"), [("echoed_numbers", 0.5), ("always_right", 1), ("noisy_in_batches", None)])
def test_a_batch_reward_that_scores_each_response_by_itself_is_kept(evaluated, name, mean):
    metrics = evaluated(["1", "0", "0.75", "0.25"], reward={"name": f"{HERE}:{name}", "batch": True})
    assert metrics["reward"] == (mean or metrics["reward_finished"]) and "relative_rewards" not in metrics


@pytest.mark.parametrize("workflow", ["single_turn", f"{HERE}:gives_five"])
def test_evaluation_reward_scores_each_set_that_has_no_reward_of_its_own(evaluated, workflow):
    prompts, set_rewards = {"plain": ["1", "0"], "own": ["0"]}, {"own": "tests.plugins:constant"}
    metrics = evaluated(prompts, {"reward": f"{HERE}:echoed_number"}, set_rewards, reward=[], workflow=workflow)
    assert (metrics["plain/reward"], metrics["own/reward"]) == (0.5, 1 if workflow == "single_turn" else 5)


def test_rescoring_uses_evaluation_reward_for_held_out_tasks_alone(tmp_path):
    sections = {"explorer": {"reward": "tests.plugins:constant"}, "evaluation": {"reward": f"{HERE}:echoed_number"}}
    rescore = Rescorer(Config(run_dir="unused", model={"path": "unused"}, tasks={"eval_path": tmp_path}, **sections))
    stored = [[record(response="0.25")]]
    tasks = [DatasetTask(source="train"), DatasetTask(source="eval")]
    assert [asyncio.run(rescore(task, stored))[0][0].reward for task in tasks] == [1, 0.25]
