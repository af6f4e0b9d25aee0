"""Workflows, the chat and rewards, on the real engine."""

import asyncio
import itertools
import math
import sys
import time
import types

import pytest

from rollbook import Task
from rollbook.config import Config
from rollbook.engines.torch.engine import TorchEngine
from rollbook.experience import episode_positions
from rollbook.explorer.rollout import RolloutRunner
from rollbook.explorer.workflows import single_turn
from rollbook.policy.tokenizer import ChatTokenizer
from tests import tiny
from tests.engines.test_torch_engine import endless

# This module gives an importable name to a workflow or reward that a test defines.
inline_plugins = sys.modules["inline_plugins"] = types.ModuleType("inline_plugins")


def roll(
    workflow=None, reward=lambda response, task: 1.0, prompt="1+2", size=24, policy=None, model=None, seed=0, **explorer
):
    model = {"path": "tiny", "max_response_tokens": 10} | (model or {})
    inline_plugins.workflow, inline_plugins.reward = workflow or single_turn, reward
    explorer = {"retries": 0, "workflow": "inline_plugins:workflow", "reward": "inline_plugins:reward"} | explorer
    config = Config(run_dir="unused", seed=seed, model=model, explorer=explorer)

    async def run():
        runner = RolloutRunner(config, TorchEngine(policy or tiny.policy()))
        return await runner.start(Task(id="t", prompt=prompt), "g", size)

    return asyncio.run(run())


def turns_of(rollout):
    records = rollout.group.experiences
    return [[records[position] for position in positions] for positions in episode_positions(records)]


async def careless(task, chat):
    for _ in range(30):
        try:
            await chat.send("go 1")
        except Exception:
            continue
    return 1.0


@pytest.mark.parametrize("truncated_reward", [None, -1.0])
def test_a_truncated_response_is_marked_and_never_shown_to_the_reward(truncated_reward):
    shown = []
    records = roll(reward=lambda text, _: shown.append(text) or 1, truncated_reward=truncated_reward).group.experiences
    assert {(r.finish_reason, r.truncate_status, r.stop_reason, r.reward) for r in records} == {
        ("stop", None, "eos", 1.0),
        ("length", "response_truncated", "max_response_tokens", truncated_reward),
    }
    assert sorted(shown) == sorted(r.response for r in records if r.finish_reason == "stop")
    assert all(r.action_mask[-1] for r in records)  # The EOS is trained on, though it is also the pad token.


def test_a_full_context_ends_the_episode_of_a_workflow_that_takes_no_care():
    rollout = roll(careless, policy=tiny.policy(max_model_len=60), model={"max_response_tokens": 60})
    endings = set()
    for *earlier, last in turns_of(rollout):
        assert all(r.finish_reason == "stop" and r.reward is None for r in earlier)
        endings.add((last.truncate_status, last.stop_reason, last.reward))
    assert endings == {("response_truncated", "max_model_len", None), ("prompt_truncated", "max_model_len", None)}


def test_a_prompt_that_does_not_fit_is_recorded_whole_with_nothing_sampled():
    [r] = roll(prompt="1" * 50, size=1, model={"max_prompt_tokens": 20}).group.experiences
    assert (r.finish_reason, r.truncate_status, r.stop_reason) == ("length", "prompt_truncated", "max_prompt_tokens")
    assert (len(r.tokens), r.action_mask.any(), r.reward) == (54, False, None)


def test_later_turns_extend_the_sampled_ids_even_where_their_text_encodes_otherwise():
    policy = tiny.policy()
    rollout = roll(careless, size=60, policy=policy, model={"max_response_tokens": 40})
    pairs = [pair for turns in turns_of(rollout) for pair in itertools.pairwise(turns)]
    for earlier, later in pairs:
        context = later.tokens[~later.action_mask].tolist()
        assert context == [
            *earlier.tokens[:-1],
            tiny.END,
            *policy.tokenizer.encode("<|user|>go 1<|end|><|assistant|>"),
        ]
        assert later.prompt == "go 1"
    assert any(policy.tokenizer.encode(r.response) != r.tokens[r.action_mask][:-1].tolist() for r, _ in pairs)


def test_with_a_template_that_rewrites_the_past_each_turn_keeps_the_context_it_was_sampled_in():
    forgetful = tiny.TEMPLATE.replace("m.content", "m.content if m.role == 'user' else '0'")
    policy = tiny.policy(template=forgetful)
    second = next(turns[1] for turns in turns_of(roll(careless, policy=policy)) if len(turns) > 1 and turns[0].response)
    context = policy.tokenizer.decode(second.tokens[~second.action_mask])
    assert context == "<s><|user|>go 1<|end|><|assistant|>0<|end|><|user|>go 1<|end|><|assistant|>"


@pytest.mark.parametrize(("template", "text"), [(tiny.TEMPLATE, "1+2"), (None, "1+2"), (None, "<s>1+2")])
def test_a_prompt_has_exactly_one_bos(template, text):
    tokenizer = ChatTokenizer(tiny.tokenizer(template))
    ids = tokenizer.encode_prompt(tokenizer.render([{"role": "user", "content": text}]))
    assert (ids[0], ids.count(tiny.BOS)) == (tiny.BOS, 1)


def test_a_stop_string_ends_both_the_text_and_the_ids():
    stopped = [r for r in roll(stop=["+"]).group.experiences if r.stop_reason == "+"]
    assert stopped
    assert all(r.response.endswith("+") and r.tokens[-1] == tiny.TOKENS.index("+") and r.reward == 1 for r in stopped)


def test_one_seed_repeats_another_differs_and_members_differ():
    first, again, other = ([r.response for r in roll(seed=seed).group.experiences] for seed in (0, 0, 1))
    assert first == again != other
    assert len(set(first)) > 15


def test_named_parts_are_summed_and_stored():
    async def parts(response, task):
        return {"right": 1, "style": -0.25, "unknown": None}

    scored = [r for r in roll(reward=parts).group.experiences if r.finish_reason == "stop"]
    assert (scored[0].reward, scored[0].info) == (0.75, {"rewards": {"right": 1, "style": -0.25, "unknown": None}})


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda *_: math.nan, "must be a finite number"),
        (lambda *_: {"part": math.inf}, "part must be a finite number"),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: next(iter(())), "StopIteration"),
        (lambda *_: exit(3), "exit"),
        (lambda *_: time.sleep(5), "no result after 0.2 s"),
    ],
)
def test_a_failing_reward_is_visible_scores_nothing_and_loses_no_response(reward, cause):
    rollout = roll(reward=reward, size=8, reward_timeout=0.2)
    assert [r.reward for r in rollout.group.experiences] == [None] * 8
    assert len(rollout.failures) == sum(r.finish_reason == "stop" for r in rollout.group.experiences) > 0
    assert all(cause in failure.error and failure.stage == "reward" for failure in rollout.failures)


def test_a_flaky_workflow_is_tried_again_a_bounded_number_of_times():
    tries = []

    async def flaky(task, chat):
        tries.append(None)
        await chat.send("1")
        if len(tries) < 3:
            raise ConnectionError("the environment is down")
        return 2.0

    options = {"size": 1, "model": {"max_response_tokens": 200}}
    failed = roll(flaky, retries=1, **options)
    assert [(r.finish_reason, r.reward) for r in failed.group.experiences] == [("error", None)]
    assert (failed.failures[0].attempts, "the environment is down" in failed.failures[0].traceback) == (2, True)
    tries.clear()
    assert [(r.finish_reason, r.reward) for r in roll(flaky, retries=2, **options).group.experiences] == [("stop", 2.0)]


def test_a_generation_that_times_out_is_stored_as_aborted_and_is_not_scored():
    options = {"model": {"max_response_tokens": 1000}, "timeout": 1, "truncated_reward": 0}
    policy = endless(tiny.policy())
    policy.module.lm_head.register_forward_hook(lambda *_: time.sleep(0.01))
    rollout = roll(size=16, policy=policy, **options)
    assert [(r.finish_reason, r.reward) for r in rollout.group.experiences] == [("abort", None)] * 16
    assert "TimeoutError" in rollout.failures[0].error
