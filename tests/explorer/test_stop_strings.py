"""A response keeps the stop string that ended it, wherever the response is read."""

import asyncio

import pytest

from rollbook import Task
from rollbook.config import Config
from rollbook.explorer.rewards.rescorer import Rescorer
from tests.explorer import stage
from tests.explorer.stage import records
from tests.records import record

HERE = __name__
TAGGED = "<answer>9</answer>"


def from_response(response, task):
    return float(response == TAGGED)


def from_messages(response, task, messages, records):
    return float(messages[-1]["content"] == records[-1].response == TAGGED)


def from_trl_messages(completions, **_):
    return [float(completion[0]["content"] == TAGGED) for completion in completions]


async def scores_itself(task, chat):
    return float(await chat.send(task.prompt) == TAGGED)


class Echo:
    def reset(self, *, seed, options):
        return "Go on.", {}

    def step(self, action):
        return "", float(action == "north"), True, False, {}


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


@pytest.mark.parametrize(
    ("workflow", "reward"),
    [
        ("single_turn", f"{HERE}:from_response"),
        ("single_turn", f"{HERE}:from_messages"),
        ("single_turn", {"name": "trl", "function": f"{HERE}:from_trl_messages", "conversational": True}),
        (f"{HERE}:scores_itself", []),
    ],
)
def test_every_kind_of_reward_sees_the_stop_string(workflow, reward):
    [only] = records(workflow, [f"{TAGGED} and more"], reward=reward, stop=["</answer>"])
    assert (only.response, only.stop_reason, only.reward) == (TAGGED, "</answer>", 1)


def test_a_history_that_is_encoded_afresh_keeps_the_stop_string():
    rewriting = stage.policy(
        "{% for m in messages %}{{ m.content | replace('hm ', '') }}<|im_end|>{% endfor %}<|im_start|>assistant"
    )
    _, second, _ = records(
        "tests.explorer.workflows.test_workflows:three_turns", [f"hm {TAGGED}"], on=rewriting, stop=["</answer>"]
    )
    assert f"<|im_end|>{TAGGED}<|im_end|>" in rewriting.tokenizer.decode(second.tokens[~second.action_mask])


def test_the_templates_end_of_turn_token_is_an_eos_even_as_a_stop_string():
    base_model = stage.policy()
    base_model.tokenizer.eos_ids = {0}
    first, second, _ = records(
        "tests.explorer.workflows.test_workflows:three_turns", ["so"], on=base_model, stop=[stage.END]
    )
    assert (first.response, first.stop_reason) == ("so", "eos")
    assert f"so{stage.END}\n<|im_start|>user" in base_model.tokenizer.decode(second.tokens)


def test_an_untagged_action_and_a_bare_tool_call_do_not_include_the_stop_string():
    [step] = records({"name": "environment", "env": f"{HERE}:Echo"}, ["north\nSeen: a wall"], stop=["Seen:"])
    assert step.reward == 1
    script = ['{"name": "double", "arguments": {"number": 4}}\nSeen: 7', "8"]
    call, _ = records({"name": "tool_agent", "tools": [f"{HERE}:double"]}, script, stop=["Seen:"])
    assert call.info["tool_calls"][0]["result"] == "8"


@pytest.mark.parametrize("stored", [TAGGED, "<answer>9"])
def test_rescoring_shows_the_stop_string_also_where_the_stored_text_lacks_it(stored):
    explorer = {"reward": f"{HERE}:from_messages", "stop": ["</answer>"]}
    rescore = Rescorer(Config(run_dir="unused", model={"path": "unused"}, explorer=explorer))
    [[rescored]] = asyncio.run(rescore(Task(), [[record(response=stored, stop_reason="</answer>", reward=0)]]))
    assert (rescored.reward, rescored.response) == (1, stored)
