"""Game policies through the explorer, the buffer and the trainer."""

import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from rollbook import Group, RollbookError, Task
from rollbook.config import load_config
from rollbook.engines import TorchEngineConfig
from rollbook.explorer.rollout import RolloutRunner
from rollbook.policy import load_player
from rollbook.trainer.algorithms import GRPO
from rollbook.trainer.learner import Learner
from tests.project import Project, until
from tests.records import column, record
from tests.test_docs import blocks

SMALL = ["explorer.group_size=4", "trainer.groups_per_step=2", "tasks.path.count=99", "tasks.eval_path.count=8"]


def play(*overrides, size=4, temperature=1.0, evaluating=False, config="configs/mahjong.yaml", watch=None):
    settings = load_config(
        Path(config), ["sync.max_staleness=0", "explorer.retries=0", f"explorer.temperature={temperature}", *overrides]
    )

    async def run():
        engine = TorchEngineConfig().start(settings)
        if watch:
            engine._policy.module.register_forward_pre_hook(watch)
        return engine._policy, await RolloutRunner(settings, engine).start(Task(row={"seed": 5}), "g", size, evaluating)

    return asyncio.run(run())


def game_project(folder, config):
    project = Project(folder, "none")
    settings = load_config(Path(config), [f"run_dir={project.run_dir}"]).model_dump(mode="json")
    project.config.write_text(json.dumps(settings))
    return project


@pytest.mark.parametrize("temperature", [1.0, 0.6, 0.0])
def test_a_group_has_a_record_for_each_seat_of_each_deal_that_the_trainer_scores_as_sampled(temperature):
    batches = []
    policy, rollout = play(size=8, temperature=temperature, watch=lambda _, inputs: batches.append(len(inputs[0])))
    records = rollout.group.experiences
    assert [r.episode_id for r in records] == [f"g/{deal}/{seat}" for deal in range(8) for seat in range(4)]
    assert len({r.response.partition(";")[0] for r in records}) == 32
    assert batches[0] == 8 and sum(batches) == sum(len(r.tokens) for r in records)
    for seat_record in records:
        assert (
            seat_record.inputs["legal"][range(len(seat_record.tokens)), seat_record.tokens].all()
            and policy.validate_record(seat_record) is None
        )
        assert seat_record.reward == pytest.approx(sum(seat_record.info["rewards"].values()))
        assert seat_record.info["rewards"]["steps"] == seat_record.step_rewards.sum()
    sampled = np.concatenate([r.logprobs for r in records])
    np.testing.assert_allclose(policy.score(records).logprobs.detach(), sampled, atol=1e-5)


def test_actions_are_drawn_in_proportion_and_never_against_the_mask():
    settings = load_config(Path("examples/nim.yaml"))
    engine, seen, legal = TorchEngineConfig().start(settings), np.ones(16), np.array([True, False, True])
    engine._policy.module[-1].bias.data = torch.tensor([0.0, 50.0, 1.0])

    async def run():
        return await asyncio.gather(
            *(engine.decide(seen, legal, noise, 1.0) for noise in np.linspace(0, 1 - 1e-16, 1000))
        )

    actions, logprobs, _ = np.array(asyncio.run(run())).T
    assert set(actions) == {0, 2}
    assert (actions == 0).mean() == pytest.approx(np.exp(logprobs[0]), abs=0.002)


def test_a_game_that_the_step_limit_stops_is_scored_as_it_stands():
    records = play("explorer.workflow.max_env_steps=2", size=1)[1].group.experiences
    assert {(r.finish_reason, r.truncate_status, r.stop_reason) for r in records} == {("stop", None, "max_env_steps")}
    assert sum(len(r.tokens) for r in records) == 2 and max(r.info["rewards"]["closest"] for r in records) == 1


def test_evaluation_seats_the_policy_once_against_each_kind_of_bot():
    records = play(evaluating=True)[1].group.experiences
    assert sorted(r.prompt for r in records) == [
        f"seat {n} against {bot}" for n in range(4) for bot in ("greedy", "random")
    ]
    assert [list(r.info["metrics"]) for r in records[:2]] == [["win_rate"], ["win_rate_vs_greedy"]]


def test_kl_is_exact_over_the_legal_moves_and_against_weights_that_differ():
    policy, rollout = play(size=2)
    first, settings = play(size=1)[0], load_config(Path("configs/mahjong.yaml")).trainer
    learner = Learner(policy, GRPO(kl_coef=0.1, step_weight=1), settings)
    assert learner.step([rollout.group], 1).metrics["train/kl"] == 0
    exact = []
    for seat_record in rollout.group.experiences:
        now, before = (model.score([seat_record]).distribution for model in (policy, first))
        for p, q, legal in zip(now, before, torch.tensor(seat_record.inputs["legal"]), strict=True):
            exact.append(
                torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x[legal]) for x in (p, q)))
            )
    assert 0 < learner.evaluate([rollout.group])["kl"] == pytest.approx(torch.stack(exact).mean().item(), rel=0.02)


def test_advantages_are_per_decision_with_outcomes_and_steps_standardised_apart():
    won = record((), (1, 2, 3), step_rewards=[1, 0, 2], reward=10 + 3)
    turns = [
        record((5,), (1,), step_rewards=[0, step], reward=-1 + 4, episode_id="e", turn=n)
        for n, step in enumerate((0, 4))
    ]
    returns, outcomes = np.array([1 + 0.25 * 2, 0.5 * 2, 2, 0.5 * 4, 4]), np.array([1, 1, 1, -1, -1]) / np.sqrt(2)
    advantages = GRPO(step_weight=3, step_discount=0.5).advantages(Group(id="g", experiences=[won, *turns]))
    np.testing.assert_allclose(
        np.concatenate(advantages), outcomes + 3 * (returns - returns.mean()) / returns.std(ddof=1), atol=1e-3
    )


async def own_game(task, table, finishes=True, legal=(1, 1, 0)):
    seat = table.seat("only")
    action = await seat.decide(np.zeros(16), np.array(legal))
    if finishes:
        seat.finish(float(action), f"picked {action}")


@pytest.mark.parametrize(
    ("options", "cause"),
    [("", None), (", finishes: false", "must call `finish`"), (", legal: [0, 0, 0]", "no action is legal")],
)
def test_a_workflow_of_ones_own_plays_at_the_table(options, cause):
    rollout = play(f"explorer.workflow={{name: '{__name__}:own_game'{options}}}", config="examples/nim.yaml", size=20)[
        1
    ]
    endings = {(r.finish_reason, r.reward) for r in rollout.group.experiences}
    assert endings == ({("error", None)} if cause else {("stop", 0), ("stop", 1)})
    assert all(cause in failure.error for failure in rollout.failures)


def test_a_network_that_does_not_fit_the_game_is_named():
    with pytest.raises(RollbookError, match="scores 5 actions, but the game has 3"):
        play("model.policy.network.actions=5", config="examples/nim.yaml")


def test_pettingzoos_own_games_play():
    network = "model.policy.network={name: mlp, observations: 18, actions: 9}"
    records = play(network, "explorer.workflow.env=pettingzoo.classic.tictactoe_v3:env", config="examples/nim.yaml")[
        1
    ].group.experiences
    assert [r.prompt for r in records[:2]] == ["seat player_1", "seat player_2"]
    assert sum(r.reward for r in records) == 0 < max(r.reward for r in records)


@pytest.mark.slow
def test_the_example_game_is_short_and_is_learned(tmp_path):
    example = [Path(f"examples/nim.{ending}").read_text() for ending in ("py", "yaml")]
    assert example == [blocks("docs/games.md", "python")[1], blocks("docs/games.md", "yaml")[0]]
    assert "".join(example).count("\n") < 50
    with game_project(tmp_path, "examples/nim.yaml") as project:
        project.run()
        before, after = project.metric("eval/win_rate").values()
    assert before < 0.7 and after > 0.85
    assert load_player(project.run_dir / "model")(np.arange(16) == 6, [True] * 3) == 1  # it leaves four


def test_a_killed_mahjong_run_resumes_exactly_and_its_policy_plays_in_five_lines(tmp_path, monkeypatch, capsys):
    settings = [*SMALL, "sync.max_staleness=0", "trainer.steps=10", "trainer.save_every=4"]
    with (
        game_project(tmp_path / "a", "configs/mahjong.yaml") as killed,
        game_project(tmp_path / "b", "configs/mahjong.yaml") as whole,
    ):
        workers = [killed.start(role, *settings) for role in ("train", "explore")]
        until(lambda: killed.step() >= 5)
        for worker in workers:
            worker.kill()
            worker.join()
        killed.run(*settings)
        whole.run(*settings)
        assert killed.history() == whole.history()
        torch.testing.assert_close(killed.weights(), whole.weights())
        assert max(whole.metric("train/logprob_gap").values()) < 1e-5
        assert "; discard " in column(whole, "SELECT response FROM experiences")[0]
    shutil.copytree(whole.run_dir / "model", tmp_path / "runs/mahjong/model")
    code = blocks("docs/games.md", "python")[0]
    monkeypatch.chdir(tmp_path)
    exec(code, scope := {})
    assert scope["game"].over and len([line for line in code.splitlines() if line]) <= 5


@pytest.mark.slow
def test_mahjong_is_learned(tmp_path):
    with game_project(tmp_path, "configs/mahjong.yaml") as project:
        settings = ["trainer.steps=30", "tasks.eval_path={name: seeds, count: 200, first: 1000000}"]
        project.finish(*(project.start(role, *settings) for role in ("train", "explore")), timeout=400)
        before, after = project.metric("eval/win_rate").values()
    assert before < 0.1 and after >= 0.75
