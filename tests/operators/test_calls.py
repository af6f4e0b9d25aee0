"""How operators are called: their keywords, retries, concurrency and batches, and what a dropped turn takes along."""

import asyncio
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollbook import Group, RollbookError, Task, plugins
from rollbook.buffer.conversation import layout_of
from rollbook.operators.pipeline import Pipeline
from rollbook.testing import make_group, run_operator, run_operators
from tests.manual import blocks
from tests.records import record


def groups(count):
    return [make_group("2+2?", ["4", "5"], [1, 0]) for _ in range(count)]


def has_options_with_rollbooks_names(experiences, batch, state, task="math"):
    return [turn.replace(info={"options": [batch, state, task]}) for turn in experiences]


def test_an_operator_gets_the_task_and_reports_metrics_and_adds_groups():
    def correct(experiences, task, metrics, add_group):
        metrics["wrong"] = sum(turn.response != task.answer for turn in experiences)
        add_group([{"role": "user", "content": task.prompt}, {"role": "assistant", "content": task.answer}], reward=1)
        return experiences

    result = run_operator(correct, groups(1)[0], Task(prompt="2+2?", answer="4"))
    assert (result.metrics["operator/correct/wrong"], result.metrics["operator/correct/added"]) == (1, 1)
    assert [(added.response, added.reward, added.logprobs) for added in result.added] == [("4", 1, None)]


def test_options_that_share_a_name_with_rollbooks_still_reach_the_operator():
    spec = {"name": f"{__name__}:has_options_with_rollbooks_names", "batch": 7, "state": None, "concurrency": 2}
    assert run_operator(spec, groups(1)[0]).kept[0].info == {"options": [7, None, "math"]}


def takes_any_option(experiences, task: str | None = None, **options):
    return [turn.replace(info={"task": task, **options}) for turn in experiences]


def names_its_groups_batch(batch):
    return [group[:1] for group in batch]


def test_an_operator_that_takes_any_keyword_gets_every_option():
    options = {"batch": 7, "concurrency": 0, "retries": "never"}
    spec = {"name": f"{__name__}:takes_any_option", **options}
    assert run_operator(spec, groups(1)[0]).kept[0].info == {"task": None, **options}


def test_a_pydantic_operator_gets_its_field_even_on_first_use():
    class Model(plugins.Options):
        batch: int = 1

    assert plugins.split_call_options(Model, {"batch": 3, "retries": 1}) == (
        plugins.CallOptions(retries=1),
        {"batch": 3},
    )


def test_the_first_parameter_is_no_option():
    assert len(run_operator({"name": f"{__name__}:names_its_groups_batch", "batch": 2}, groups(1)[0]).kept) == 1


def test_call_options_are_checked_and_only_batch_changes_the_signature():
    with pytest.raises(RollbookError, match="concurrency: Input should be greater than or equal to 1"):
        plugins.check("operator", {"name": "drop_truncated", "concurrency": 0})
    options = [{}, {"concurrency": 8, "retries": 1}, {"batch": 2}]
    plain, concurrent, batched = (Pipeline([{"name": "drop_truncated"} | more], None, True, 5) for more in options)
    assert plain.signature == concurrent.signature != batched.signature


def test_a_failed_call_is_retried_and_leaves_nothing_behind():
    failures = [ConnectionError("503")]

    def flaky(experiences, state, add_group):
        state["calls"] = state.get("calls", 0) + 1
        experiences[0].info["calls"] = experiences[0].info.get("calls", 0) + state["calls"]
        add_group([{"role": "assistant", "content": "4"}])
        if failures:
            raise failures.pop()
        return experiences

    [result] = run_operators([flaky], groups(1), retries=1)
    assert (result.kept[0].info, len(result.added)) == ({"calls": 1}, 1)
    failures += [ConnectionError("503")] * 2
    with pytest.raises(RollbookError, match=r"operator flaky failed on group .*503"):
        run_operators([flaky], groups(1), retries=1)


def test_an_operator_that_yields_is_retried():
    failures = [ConnectionError("503")]

    def flaky(experiences):
        yield experiences[0]
        if failures:
            raise failures.pop()

    assert run_operators([flaky], groups(1), retries=1)[0].dropped_by == [None, "flaky"]


def test_concurrent_calls_overlap_up_to_their_limit_and_give_the_serial_result():
    in_flight, peaks = set(), []

    async def count(experiences, state):
        number = state.get("count", 0) + 1
        in_flight.add(id(state))
        peaks.append(len(in_flight))
        await asyncio.sleep(0.02)
        in_flight.remove(id(state))
        state["count"] = number
        return [turn.replace(reward=number) for turn in experiences]

    results = run_operators([count], groups(6), concurrency=3)
    assert ([result.kept[0].reward for result in results], max(peaks)) == ([1, 2, 3, 4, 5, 6], 3)


def test_a_batch_operator_gets_lists_and_each_group_sees_the_writes_before_it():
    sizes = []

    def count(batch, state):
        sizes.append(len(batch))
        for of_group in state:
            of_group["count"] = of_group.get("count", 0) + 1
        return [[group[0].replace(reward=of_group["count"])] for group, of_group in zip(batch, state, strict=True)]

    assert [result.kept[0].reward for result in run_operators([count], groups(3), batch=4)] == [1, 2, 3]
    assert sizes == [3]
    with pytest.raises(RollbookError, match="a list of records for each of its 2 group"):
        run_operators([lambda batch: batch[:1]], groups(2), batch=2)


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (lambda records, metrics: metrics.update(x=float("nan")) or records, "metric x must be a finite number"),
        (lambda records, metrics: metrics.update(dropped=1) or records, "a metric's name"),
        (lambda records, state: state.__setitem__("seen", {1}), "must be JSON"),
        (lambda records, state: state.get(("a", "b")), "key of the state"),
        (lambda records, add_group: add_group("text"), "list of messages"),
    ],
)
def test_a_misused_keyword_is_named(operator, message):
    with pytest.raises(RollbookError, match=message):
        run_operator(operator, groups(1)[0])


def moderate(experiences):
    return [turn for turn in experiences if "rude" not in turn.response]


def test_a_dropped_turn_takes_the_later_turns_along():
    group = make_group("Hi.", [["Hello.", "And?", "Something rude.", "Oh!", "Sorry."], ["Hello.", "And?", "Bye."]])
    result = run_operator(moderate, group)
    assert result.dropped_by == [None, "moderate", "moderate", None, None]
    assert result.metrics["operator/moderate/dropped"] == 2


def test_a_rewritten_history_counts_and_a_branch_without_the_dropped_turn_does_not():
    def turn(number, history, response):
        roles = ("user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, history, strict=False)]
        call = record([number], [20 + number, 2], episode_id="e", turn=number, prompt=history[-1], response=response)
        return call.replace(message_layout=layout_of(messages, (), history[-1], None))

    turns = [
        turn(0, ["Hi."], "<think>Hm.</think>\nSomething rude."),
        turn(1, ["Hi.", "Something rude.", "Sum it up."], "An insult was made."),
        turn(2, ["So far: An insult was made."], "Sorry."),
        turn(3, ["Write a title."], "Greetings"),
    ]
    assert run_operator(moderate, Group(id="g", experiences=turns)).dropped_by == ["moderate"] * 3 + [None]


def test_without_messages_a_dropped_turn_is_recognized_by_its_last_tokens():
    thinking, answer = range(30, 40), range(40, 50)
    turns = [
        record([1], [*thinking, *answer, 2], response="rude"),
        record([1, *answer, 2, 3], [4, 2], turn=1),
        record([1, 3], [5, 2], turn=2),
    ]
    group = replace(groups(1)[0], experiences=[turn.replace(episode_id="e") for turn in turns])
    assert run_operator(moderate, group).dropped_by == ["moderate", "moderate", None]


def test_a_short_answer_is_recognized_after_its_thinking_is_removed():
    turns = [
        record([1], [*range(30, 40), 50, 2], response="<think>Hm.</think>rude"),
        record([1, 50, 2, 3], [4, 2], turn=1),
    ]
    group = Group(id="g", experiences=[turn.replace(episode_id="e") for turn in turns])
    assert run_operator(moderate, group).dropped_by == ["moderate", "moderate"]


@pytest.mark.parametrize("arguments", [{"text": "rude"}, '{"text":"rude"}'])
def test_a_dropped_tool_call_is_recognized_in_a_rebuilt_history(arguments):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "say", "arguments": arguments}}]}
    question = {"role": "user", "content": "Hi."}
    first = record([1], [20, 2], prompt="Hi.", response='<tool_call>{"name": "say", "arguments": {"text": "rude"}}')
    second = record([3], [21, 2], turn=1, prompt="Hi.", response="Done.")
    turns = [
        turn.replace(episode_id="e", message_layout=layout_of(messages, (), "Hi.", None))
        for turn, messages in ((first, [question]), (second, [question, call]))
    ]
    assert run_operator(moderate, Group(id="g", experiences=turns)).dropped_by == ["moderate", "moderate"]


def test_an_operator_can_be_tested_inside_a_running_event_loop():
    async def notebook_cell():
        return run_operator(moderate, make_group("Hi.", ["rude", "kind"]))

    assert asyncio.run(notebook_cell()).dropped_by == ["moderate", None]


def test_the_docs_examples():
    names = {}
    for block in blocks("docs/operators.md", "python"):
        exec(block, names)
        is_function = block.startswith("def ")
        assert not is_function or block in Path("examples/pipeline.py").read_text()
    task = Task(id="train:0", prompt="Is it 4?", answer=4)
    assert run_operator(names["drop_leaked_answers"], groups(1)[0], task).kept == []
    solved = [make_group("2+2?", ["4"], [1]) for _ in range(4)]
    results = run_operators([names["retire_solved_tasks"]], solved, [task] * 4)
    assert [len(result.kept) for result in results] == [1, 1, 1, 0]
    result = run_operator(names["teach_unsolved_tasks"], make_group("2+2?", ["5"]), task)
    assert (result.kept, result.added[0].response) == ([], "4")

    async def create(input):
        return SimpleNamespace(results=[SimpleNamespace(flagged="rude" in text) for text in input])

    names["client"] = SimpleNamespace(moderations=SimpleNamespace(create=create))
    results = run_operators([names["moderate"]], [make_group("Hi.", [text]) for text in ("rude", "kind")], batch=2)
    assert [len(result.kept) for result in results] == [0, 1]
