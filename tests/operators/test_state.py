"""The operators' state and added groups, on real buffers with no model."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest

from rollbook import open_buffer
from rollbook.buffer import effects, read
from rollbook.buffer.conversation import layout_of
from rollbook.buffer.write import GroupInsert
from rollbook.coordinator import batches
from rollbook.coordinator.flow_control import RunLimits
from rollbook.operators.operator import Job, Operator
from rollbook.operators.pipeline import Pipeline
from rollbook.plugins import CallOptions
from rollbook.testing import make_group, run_operator, run_operators
from tests.records import column, record

on_sqlite = pytest.mark.parametrize("storage", ["sqlite"])


def essay(seed, changed_words=0):
    words = [f"{random.Random(f'{seed} {index}').getrandbits(24):x}" for index in range(100)]
    return " ".join(["other"] * changed_words + words[changed_words:])


def named(group_id, *responses):
    return replace(make_group("Write.", responses), id=group_id)


def pipeline_of(*operators):
    specs = [Operator(item.__name__, item, CallOptions()) if callable(item) else item for item in operators]
    return Pipeline(specs, None, True, 5)


def store(buffer, pipeline, *groups, before_commit=lambda: None, group_pk=None):
    """Filter and store groups as an explorer does, and return why each was dropped."""

    async def commit(results):
        await asyncio.to_thread(before_commit)
        entries = [
            effects.Entry(GroupInsert(group, filtered.result), filtered.effects, group_pk)
            for group, filtered in zip(groups, results, strict=True)
        ]
        buffer._storage.write(effects.store, entries)
        return [filtered.result.group_dropped_by for filtered in results]

    jobs = [Job(group) for group in groups]
    return asyncio.run(pipeline.filter(jobs, commit, buffer._storage, lambda messages, tools: [record(logprobs=None)]))


def count(experiences, state):
    state["count"] = state.get("count", 0) + 1
    return [turn.replace(reward=state["count"]) for turn in experiences]


def test_two_explorers_do_not_both_pass_a_duplicate_and_a_service_is_not_called_again(url, buffer):
    calls = []

    def service(experiences):
        calls.append(experiences[0].task_id)
        return experiences

    with open_buffer(url) as other:

        def overtake():
            store(other, pipeline_of("drop_near_duplicates"), named("first", essay(1)))

        groups = named("unique", essay(2)), named("second", essay(1, changed_words=2))
        verdicts = store(buffer, pipeline_of(service, "drop_near_duplicates"), *groups, before_commit=overtake)
    assert (verdicts, len(calls)) == ([None, "drop_near_duplicates"], 2)
    assert column(buffer, "SELECT group_id FROM experiences WHERE dropped_by IS NULL ORDER BY id") == [
        "first",
        "unique",
    ]


@on_sqlite
def test_a_group_is_no_duplicate_of_itself_after_a_crash_or_going_stale(buffer):
    pipeline = pipeline_of("drop_near_duplicates")
    with pytest.raises(ZeroDivisionError):
        store(buffer, pipeline, named("lost:0", essay(1)), before_commit=lambda: 1 / 0)
    for group_id in ("a:0", "a:0~1", "a:0~2"):
        assert store(buffer, pipeline, named(group_id, essay(1))) == [None]
    assert store(buffer, pipeline, named("a:1", essay(1))) == ["drop_near_duplicates"]


def test_a_dataset_example_is_no_duplicate_of_its_last_epoch():
    def example(row, epoch):
        written = record(response=essay(1), task_id=f"train:{row}", logprobs=None)
        return replace(named(f"train:{row}:{epoch}", ""), experiences=[written])

    results = run_operators(["drop_near_duplicates"], [example(row, epoch) for epoch in range(3) for row in range(2)])
    assert [len(result.kept) for result in results] == [1, 0] * 3


@on_sqlite
def test_new_settings_undo_the_effects_of_waiting_groups_before_they_are_filtered_again(buffer):
    def rewrite(experiences, add_group):
        add_group([])
        return experiences

    groups = [named(name, "text") for name in "abc"]
    store(buffer, pipeline_of(count, rewrite), *groups)
    buffer.lease(1).ack()
    changed = pipeline_of(count, rewrite, "drop_truncated")
    buffer._storage.write(batches.start_training, "trainer", RunLimits(9, 1), changed.signature)
    for group_pk in (3, 5):
        store(buffer, changed, *buffer._storage.read(read.load_groups, [group_pk], True).groups, group_pk=group_pk)
    assert column(buffer, "SELECT reward FROM experiences WHERE parent_id IS NULL ORDER BY id") == [1, 2, 3]
    added = buffer.query("SELECT group_id, dropped_by FROM experiences WHERE parent_id IN ('a', 'b') ORDER BY id")
    assert [tuple(row.values()) for row in added] == [("a+1", None), ("b+1", "superseded"), ("b+2", None)]


@on_sqlite
def test_a_group_that_is_stored_already_writes_nothing_and_blocks_no_other(buffer):
    store(buffer, pipeline_of(count), named("a", "text"), named("b", "text"))
    store(buffer, pipeline_of(count), named("a", "text"), named("c", "text"))
    assert column(buffer, "SELECT group_id FROM operator_state ORDER BY id") == ["a", "b", "c"]


def test_the_state_takes_any_text_as_a_key_and_keeps_each_keys_history(buffer):
    keys, seen = ["\0\ud800", "x" * 10_000, 1, "1"], []

    def remember(experiences, state):
        for index, key in enumerate(keys):
            state[key] = [index, experiences[0].response]
        seen[:] = state.histories(keys, last=2)
        return experiences

    for name in "abc":
        store(buffer, pipeline_of(remember), named(name, name))
    assert seen == [[[index, "b"], [index, "c"]] for index in range(4)]


def test_near_duplicates_agree_with_the_exact_jaccard_similarity():
    def shingles(text):
        return {text[start : start + 5] for start in range(len(text) - 4)}

    verdicts = []
    for seed in range(40):
        first, second = essay(seed), essay(seed, changed_words=seed)
        similarity = len(shingles(first) & shingles(second)) / len(shingles(first) | shingles(second))
        _, result = run_operators(["drop_near_duplicates"], [named("a", first), named("b", second)])
        if abs(similarity - 0.8) > 0.1:
            verdicts.append((similarity > 0.8, not result.kept))
    assert set(verdicts) == {(True, True), (False, False)}


def test_near_duplicates_spare_short_answers_to_other_prompts_and_contrasts_within_a_group():
    groups = [make_group(prompt, ["4"]) for prompt in ("2+2?", "3+1?", "2+2?")]
    assert [len(result.kept) for result in run_operators(["drop_near_duplicates"], groups)] == [1, 1, 0]
    group = make_group("Write.", [essay(1), essay(1, 1), essay(1, 2)], rewards=[0, 1, 0])
    assert run_operator("drop_near_duplicates", group).dropped_by == [None, None, "drop_near_duplicates"]
    groups = [make_group(prompt, ["a", "b"]) for prompt in (essay(1), essay(1, 1), essay(2))]
    results = run_operators([{"name": "drop_near_duplicates", "text": "prompt"}], groups)
    assert [len(result.kept) for result in results] == [2, 0, 2]


@pytest.mark.parametrize("text", ["response", "prompt"])
def test_one_question_about_different_images_is_no_near_duplicate(text):
    def about(pixel):
        group = make_group("Is there a cat?", ["Yes."])
        return replace(group, experiences=[group.experiences[0].replace(inputs={"image": np.array([pixel])})])

    results = run_operators([{"name": "drop_near_duplicates", "text": text}], [about(1), about(2), about(1)])
    assert [len(result.kept) for result in results] == [1, 1, 0]


def test_a_shared_system_prompt_does_not_make_prompts_near_duplicates():
    def asking(question):
        messages = [{"role": "system", "content": essay(1)}, {"role": "user", "content": question}]
        group = make_group(f"{essay(1)}\n\n{question}", ["4"])
        [turn] = group.experiences
        return replace(group, experiences=[turn.replace(message_layout=layout_of(messages, (), turn.prompt, None))])

    groups = [asking(question) for question in ("What is 2+2?", "Name a square.", "what is 2+2?")]
    results = run_operators([{"name": "drop_near_duplicates", "text": "prompt"}], groups)
    assert [len(result.kept) for result in results] == [1, 1, 0]
