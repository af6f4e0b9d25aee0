"""Each check on a run that has its fault, and on one that has none. The runs differ only in that fault."""

import json
import random
import shlex

import pytest

from rollbook import Group
from rollbook.analysis.doctor import CHECKS
from rollbook.buffer import leases
from rollbook.coordinator import rollout_scheduler, run_state
from tests.analysis import stories
from tests.explorer import stage
from tests.project import PLUGINS
from tests.records import group, record

STEPS, GROUPS, MEMBERS = 8, 2, 4
TRUNCATED = {"finish_reason": "length", "stop_reason": "max_model_len"}


class Healthy:
    """Three-turn episodes whose rewards vary and ignore length. A fault overrides one method."""

    operators = ()

    def turn(self, step, member, turn):
        return {}

    def metrics(self, step):
        return {}

    def held_out(self, row):
        return f"unseen question {row}"

    def before_training(self, url, step, group_pks):
        return group_pks

    def write(self, url):
        rng = random.Random(0)
        held_out = [record(prompt=self.held_out(row), task_id=f"eval:{row}", policy_version=0) for row in range(4)]
        stories.store(url, [Group(id=f"{e.task_id}@0", experiences=[e]) for e in held_out], evaluation=True)
        for step in range(1, STEPS + 1):
            groups = [self.group(step, row, rng) for row in range((step - 1) * GROUPS, step * GROUPS)]
            group_pks = self.before_training(url, step, stories.store(url, groups, self.operators, 0.0))
            usual = {"train/logprob_gap": 1e-6, "train/staleness": 0, "rollout/entropy": 1.2 - step / 20}
            stories.train(url, step, group_pks, usual | self.metrics(step))

    def group(self, step, row, rng):
        records = []
        for member in range(MEMBERS):
            names = {"task_id": f"train:{row}", "episode_id": f"train:{row}:0/{member}", "policy_version": step - 1}
            for turn in range(3):
                texts = {"prompt": f"question {row}", "response": f"response {rng.random()}", "reward": member % 2}
                fields = names | texts | {"turn": turn, "response_tokens": [8] * rng.randint(2, 9)}
                records.append(record(**fields | self.turn(step, member, turn)))
        return Group(id=f"train:{row}:0", experiences=records)


def fault(check, serious, count, **methods):
    story = type(
        check, (Healthy,), {name: staticmethod(value) if callable(value) else value for name, value in methods.items()}
    )
    return pytest.param(story, check, serious, count, id=f"{check}-{'serious' if serious else 'warning'}")


def go_stale(url, step, group_pks):
    stories.write(url, leases.drop, group_pks[1:], "stale")
    return group_pks[:1]


def fail(url, step, group_pks):
    failure = rollout_scheduler.EpisodeFailure(
        f"train:99:{step}/0", f"train:99:{step}", "train:99", "workflow", 3, "KeyError", ""
    )
    stories.write(url, rollout_scheduler.put_failures, [failure])
    return group_pks


def keep_one_token(experiences):
    return [e.replace(action_mask=e.action_mask & (e.action_mask.cumsum() == (e.turn == 0))) for e in experiences]


def calls(name, error):
    """Return a fault in which the first turn of every episode calls a tool, and half of the calls end in `error`."""

    def turn(step, member, turn):
        call = {"name": name, "error": error} if member < 2 else {"name": "add", "result": "Error: none", "seconds": 1}
        return {"info": {"tool_calls": [call]}} if turn == 0 else {}

    return turn


FAULTS = [
    fault("malformed_tool_calls", True, 32, turn=calls(None, "the call is not valid JSON")),
    fault("failing_tool_calls", True, 32, turn=calls("search", "TimeoutError")),
    fault(
        "cut_offs", True, 8, turn=lambda step, member, turn: TRUNCATED if step > 6 and member < 2 and turn == 2 else {}
    ),
    fault(
        "cut_offs", False, 8, turn=lambda step, member, turn: TRUNCATED if step < 3 and member < 2 and turn == 2 else {}
    ),
    fault("repeated_replies", True, 8, turn=lambda step, m, _: {"response": f"go {m}"} if step > 6 and m < 2 else {}),
    fault("repeated_replies", False, 2, turn=lambda step, m, _: {"response": ""} if (step, m) == (4, 0) else {}),
    fault(
        "collapsed_replies",
        True,
        48,
        turn=lambda step, *_: {"response": "42", "response_tokens": [8] * 40} if step > 6 else {},
    ),
    fault("no_reward_spread", True, 16, turn=lambda *_: {"reward": 0.0}),
    fault("no_reward_spread", False, 4, turn=lambda step, *_: {"reward": 1.0} if step > 6 else {}),
    fault("reward_tracks_length", True, 16, turn=lambda _, m, __: {"reward": m, "response_tokens": [8] * (2 + 3 * m)}),
    fault("logprob_gap", True, 2, metrics=lambda step: {"train/logprob_gap": 0.3} if step > 6 else {}),
    fault("logprob_gap", False, 8, metrics=lambda _: {"train/logprob_gap": 0.6, "train/staleness": 1}),
    fault("entropy_collapse", True, 3, metrics=lambda step: {"rollout/entropy": 0.01} if step > 5 else {}),
    fault("stale_drops", True, 8, before_training=go_stale),
    fault("stale_training", False, 1, metrics=lambda step: {"train/staleness": 20} if step == 5 else {}),
    fault("untrained_tokens", True, 192, operators=[f"{__name__}:keep_one_token"]),
    fault("failing_tasks", True, 1, before_training=fail),
    fault(
        "failing_tasks", False, 2, turn=lambda *position: {"finish_reason": "abort"} if position == (4, 0, 2) else {}
    ),
    fault("eval_in_training", True, 2, held_out=lambda row: f"question {row * 10}"),
]


def findings(rollbook, run):
    result = rollbook("doctor", run, "--json", expect=None)
    by_check = {finding["check"]: finding for finding in json.loads(result.out)}
    assert result.code == any(finding["serious"] for finding in by_check.values())
    return by_check


def test_every_check_has_a_fault():
    assert {case.values[1] for case in FAULTS} == CHECKS.keys()


def test_a_healthy_run_has_no_finding(url, rollbook):
    Healthy().write(url)
    assert findings(rollbook, url) == {}
    passed, skipped, total = rollbook("doctor", url).out.splitlines()
    assert passed.startswith("Passed: cut_offs, repeated_replies,")
    assert skipped == "Not checked: malformed_tool_calls (no tool calls), failing_tool_calls (no tool calls)."
    assert total == "12 checks: 0 serious, 0 warning(s)."


@pytest.mark.parametrize("storage", ["sqlite"])
def test_an_agent_whose_every_call_is_malformed_is_found(url, rollbook):
    script = ['<tool_call>{"name": </tool_call>', "Done."]
    stories.store(url, [stage.play({"name": "tool_agent", "tools": ["python"]}, script, size=3).group])
    assert findings(rollbook, url)["malformed_tool_calls"]["count"] == 3


@pytest.mark.parametrize("storage", ["sqlite"])
def test_a_long_example_keeps_its_end_and_says_what_is_missing(buffer, url, rollbook):
    buffer.put([group("a", response="x" * 1000 + " is 42", **TRUNCATED)])
    reply = findings(rollbook, url)["cut_offs"]["examples"][0]["reply"]
    assert "806 more characters" in reply
    assert reply.endswith(" is 42")


@pytest.mark.parametrize("storage", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("story", "check", "serious", "count"), FAULTS)
def test_a_fault_is_found_and_its_sql_lists_it(url, rollbook, story, check, serious, count):
    story().write(url)
    by_check = findings(rollbook, url)
    assert by_check.keys() - {"untrained_tokens"} <= {check}
    assert (by_check[check]["serious"], by_check[check]["count"]) == (serious, count)
    rows = stories.query(url, by_check[check]["sql"])
    assert (len(rows), rows[:3]) == (count, by_check[check]["examples"])


@pytest.mark.parametrize("storage", ["sqlite"])
@pytest.mark.parametrize(
    "methods",
    [
        {"turn": lambda step, member, turn: {"response": "go"} if turn != 1 and member < 2 else {}},
        {"turn": lambda *_: {"prompt_tokens": (), "response": ""}},
        {"metrics": lambda _: {"train/logprob_gap": 0.2, "train/staleness": 2}},
        {"held_out": lambda _: "question 0"},
    ],
    ids=["the same response but not in a row", "a game policy", "an off-policy gap", "a prompt that all tasks share"],
)
def test_what_only_looks_like_a_fault_is_not_one(url, rollbook, methods):
    fault("", False, 0, **methods).values[0]().write(url)
    assert findings(rollbook, url) == {}


@pytest.mark.parametrize("storage", ["sqlite"])
def test_waiting_groups_count_as_untrained_only_once_the_run_has_finished(url, rollbook):
    fault("", False, 0, before_training=lambda url, step, group_pks: group_pks[:1]).values[0]().write(url)
    assert findings(rollbook, url) == {}
    stories.write(url, run_state.put, run_state.FINISHED, {"step": STEPS})
    assert "never read" in findings(rollbook, url)["untrained_tokens"]["summary"]


def test_records_without_versions_or_tasks_are_examined(buffer, url, rollbook):
    buffer.put([group(n, response="!") for n in range(5)])
    assert findings(rollbook, url)["collapsed_replies"]["count"] == 10


def test_faults_of_a_real_run_are_found_and_the_printed_command_runs(project, rollbook):
    project.write_tasks([{}, {}], "eval.jsonl")
    project.run(f"explorer.reward={PLUGINS}:constant", "explorer.truncated_reward=1", "model.max_response_tokens=2")
    out = rollbook("doctor", project.run_dir, expect=1).out
    serious = {line.split()[1].rstrip(":") for line in out.splitlines() if line.startswith("SERIOUS")}
    assert serious == {"cut_offs", "no_reward_spread", "eval_in_training"}
    assert "Raise model.max_response_tokens" in out
    for line in [line for line in out.splitlines() if "List all: " in line]:
        assert len(rollbook(*shlex.split(line)[3:]).out.splitlines()) > 1
