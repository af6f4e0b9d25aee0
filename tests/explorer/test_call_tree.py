"""`chat.complete`: how a call finds the one that it continues, and what is recorded."""

import asyncio
import contextlib
import json
import sqlite3

import numpy as np
import pytest

from rollbook import Experience, Group, open_buffer
from rollbook.buffer import serialization
from rollbook.buffer.conversation import conversations, parent_turn
from rollbook.explorer.call_tree import CallTree
from rollbook.explorer.recorded_call import RecordedCall
from rollbook.explorer.session import Truncated
from rollbook.operators.pipeline import Pipeline
from rollbook.policy import template_profile
from rollbook.serving.backend import Call
from tests.explorer import stage
from tests.policy import tiny_vlm
from tests.serving.clients import ANSWER, END, QUESTION, TOOLS, TWO_CALLS, GatedEngine, new_chat, without_info
from tests.templates import families

CALL = '<think>Hm.</think><tool_call>{"name":"add","arguments":{"b":2,  "a":1}}</tool_call>'


def user(content):
    return {"role": "user", "content": content}


def result_of(message, content="3"):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": content}


def without_reasoning(message):
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def extends(record, earlier):
    return np.array_equal(record.tokens[: len(earlier.tokens)], earlier.tokens)


def played(scenario, responses, tokenizer=None):
    async def run():
        await scenario(chat := new_chat(GatedEngine(responses, tokenizer)))
        return chat._episodes()[0].records

    return asyncio.run(run())


async def busy_agent(task, chat):
    """Run two sub-agents at once, strip their reasoning, and then go on from a compacted history."""

    async def sub_agent(name):
        history = [user(name)]
        message = without_reasoning(await chat.complete(history, TOOLS))
        history += [message, result_of(message)]
        return [*history, await chat.complete(history, TOOLS)]

    first, _ = await asyncio.gather(sub_agent("First."), sub_agent("Second."))
    await chat.complete([user("A summary."), *first[1:], user("Go on.")], TOOLS, temperature=0.5)


def test_sub_agents_and_compacted_histories_are_branches_of_one_episode_and_are_scored_exactly():
    policy = stage.policy()
    records = stage.records(f"{__name__}:busy_agent", [CALL, "Three."], size=8, on=policy)
    episodes = stage.by_episode(records)
    assert [len(episode) for episode in episodes] == [5] * 8 and stage.gap(policy, records) < 1e-4
    for episode in episodes:
        children = [record for record in episode if parent_turn(record) is not None]
        assert len(children) == 2 and all(extends(record, episode[parent_turn(record)]) for record in children)
        assert [record.temperature for record in episode] == [1, 1, 1, 1, 0.5]
        assert conversations(episode)[-1].messages[0] == user("A summary.")


def test_an_operator_can_drop_one_side_call():
    async def scenario(chat):
        message = await chat.complete(QUESTION, TOOLS)
        await chat.complete([user("Write a title.")])
        await chat.complete([*QUESTION, message, result_of(message)], TOOLS)

    records = [record.replace(reward=1.0) for record in played(scenario, [TWO_CALLS + END, ANSWER + END])]
    pipeline = Pipeline([f"{__name__}:drop_titles"], None, needs_reward=True, timeout=60)
    assert asyncio.run(pipeline.apply(Group(id="g", experiences=records))).dropped_by == [None, "drop_titles", None]


def drop_titles(experiences):
    return [record for record in experiences if "title" not in record.prompt]


async def with_options(task, chat):
    assert await chat.send("One.", temperature=0.3, stop="re") == "Thre"
    await chat.send("Two.")
    await chat.send("Three.", temperature=2, max_tokens=2)


def test_the_options_of_one_send_are_recorded_and_scored():
    policy = stage.policy()
    records = stage.records(f"{__name__}:with_options", ["Three."], on=policy)
    endings = [(record.temperature, record.response, record.stop_reason) for record in records]
    assert endings == [(0.3, "Thre", "re"), (1, "Three.", "eos"), (2, "Th", "max_response_tokens")]
    assert stage.gap(policy, records) < 1e-4


@pytest.mark.parametrize("options", [{"temperature": -1}, {"max_tokens": 0}, {"max_tokens": 1.5}, {"stop": [""]}])
def test_an_invalid_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        played(lambda chat: chat.send("Well?", **options), [ANSWER])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe", "gemma4"])
def test_a_client_that_keeps_the_history_gives_the_tokens_of_send(name):
    tokenizer, tools = families.chat_tokenizer(name), template_profile._TOOLS
    template, stop = tokenizer.template, families.stop_tokens(name)[-1]
    responses = [template.written_call.removeprefix(template.opening) + stop, f"Seven.{stop}"]

    async def by_send(chat):
        chat.tools = tools
        await chat.send("Well?")
        await chat.send([{"role": "tool", "name": "probe_tool", "content": "3"}])

    async def by_complete(chat):
        message = without_reasoning(await chat.complete(QUESTION, tools))
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"text": "7", "count": 7}
        await chat.complete([*QUESTION, message, result_of(message)], tools)

    assert without_info(played(by_complete, responses, tokenizer)) == played(by_send, responses, tokenizer)


@pytest.mark.parametrize(
    ("name", "role"), [("qwen3", "system"), ("qwen3_5_think", "user"), ("qwen3_vl", "user"), ("gptoss", "user")]
)
def test_the_model_sees_developer_messages_and_later_system_messages(name, role):
    tokenizer = families.chat_tokenizer(name)
    messages = [{"role": "developer", "content": "Be brief."}, *QUESTION, {"role": "system", "content": "Hurry."}]
    [record] = played(lambda chat: chat.complete(messages), ["Yes." + families.stop_tokens(name)[0]], tokenizer)
    assert all(message["content"] in tokenizer.decode(record.tokens) for message in messages)
    assert [message["role"] for message in conversations([record])[0].messages] == ["system", "user", role, "assistant"]


def test_other_tools_or_an_edited_response_start_a_new_branch():
    async def scenario(chat):
        message = await chat.complete(QUESTION, TOOLS)
        await chat.complete([*QUESTION, message, result_of(message)], template_profile._TOOLS)
        await chat.complete([*QUESTION, message | {"content": "Edited."}, result_of(message)], TOOLS)
        await chat.complete([*QUESTION, message, result_of(message)], TOOLS)

    records = played(scenario, [TWO_CALLS + END, ANSWER + END])
    assert list(map(parent_turn, records)) == [None, None, None, 0]
    assert "probe_tool" in families.chat_tokenizer("qwen3").decode(records[1].tokens)


def test_the_tool_calls_view_has_an_agents_calls_with_their_results(tmp_path):
    async def scenario(chat):
        history = [*QUESTION, message := await chat.complete(QUESTION, TOOLS)]
        for call, result in zip(reversed(message["tool_calls"]), ("3" * 300, "3"), strict=True):
            history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        history += [message := await chat.complete(history, TOOLS), result_of(message, "No such tool.")]
        await chat.complete([{"role": "system", "content": "You are another agent."}, *history], TOOLS)

    records = played(scenario, [TWO_CALLS + END, CALL.replace("add", "sub") + END, "<tool_call>{oops" + END])
    with open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        buffer.put([Group(id="g", experiences=records)])
    with contextlib.closing(sqlite3.connect(tmp_path / "book.db")) as db:
        rows = db.execute(
            "SELECT turn, name, result, error IS NOT NULL FROM tool_calls ORDER BY 1, position"
        ).fetchall()
    assert rows == [
        (0, "add", "3", 0),
        (0, "add", "3" * 200 + "…", 0),
        (1, "sub", "No such tool.", 1),
        (2, None, None, 1),
    ]


def test_responses_that_differ_only_in_their_reasoning_are_told_apart():
    async def scenario(chat):
        messages = [await chat.complete(QUESTION, TOOLS) for _ in range(2)]
        for message in map(without_reasoning, messages):
            await chat.complete([*QUESTION, message, result_of(message)], TOOLS)

    records = played(scenario, [TWO_CALLS + END, TWO_CALLS.replace("should", "could") + END, ANSWER + END])
    assert extends(records[2], records[0]) and extends(records[3], records[1])


def test_a_malformed_call_comes_back_as_text_and_a_prefill_is_continued():
    async def scenario(chat):
        assert await chat.complete(QUESTION, TOOLS) == {"role": "assistant", "content": "<tool_call>{oops"}
        assert (await chat.complete([*QUESTION, {"role": "assistant", "content": "It"}]))["content"] == " is 3."
        await chat.complete([*QUESTION, {"role": "assistant", "content": "It is 3."}, user("Sure?")])

    records = played(scenario, ["<tool_call>{oops" + END, " is 3." + END], families.chat_tokenizer("qwen2_5"))
    assert parent_turn(records[2]) == 1 and extends(records[2], records[1])


def test_a_prompt_that_does_not_fit_ends_the_episode():
    async def scenario(chat):
        with pytest.raises(Truncated):
            await chat.complete([user("a" * 2**16)])

    assert [record.truncate_status for record in played(scenario, [ANSWER])] == ["prompt_truncated"]


def test_an_episode_that_is_restored_from_its_rows_goes_on_as_it_would_have(tmp_path):
    policy = tiny_vlm.load(tiny_vlm.save("idefics3", tmp_path))
    images = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)

    async def run():
        engine = stage.Prompted(policy, lambda prompt: "A cat.")
        sampling, history = new_chat(engine)._sampling, []
        tree, restored = (CallTree(engine, sampling, "t", "e") for _ in range(2))
        for image in images:
            history.append(user([image, "What?"]))
            call = tree.calls[(completion := await tree.complete(Call(history, stop=["."]))).id]
            if len(history) < 5:
                data = call.pack()
                assert image.nbytes < len(data) < 1.2 * image.nbytes
                parent = call.parent and restored.calls[call.parent.id]
                restored.add(RecordedCall.unpack(call.id, parent, call.digest, call.record.prompt, "A cat.", data))
                assert await restored.complete(Call(history, stop=["."], is_retry=True)) == completion
                history.append(completion.message)
        await restored.complete(Call(history[-1:], stop=["."], previous_id=call.parent.id))
        assert not tree.discard(call.parent.id) and tree.discard(call.id) and len(tree.records) == 2
        return call.record, restored.records[-1]

    original, restored = asyncio.run(run())
    assert np.array_equal(original.tokens, restored.tokens) and original.message_layout == restored.message_layout
    assert parent_turn(restored) == 1 and stage.gap(policy, [restored]) < 1e-4


@pytest.mark.parametrize("branches", [1, 2])
def test_fifty_calls_take_little_more_space_than_their_final_sequences(branches, tmp_path):
    async def scenario(chat):
        histories = [[user(f"Task {number}.")] for number in range(branches)]
        for turn in range(50):
            history = histories[turn % branches]
            message = without_reasoning(await chat.complete(history, TOOLS))
            history += [message, result_of(message, f"{turn} " * 50)]

    records = played(scenario, [TWO_CALLS + END])
    finals = []
    for number, last in enumerate(records[-branches:]):
        turns = records[number::branches]
        mask = np.any([np.pad(turn.action_mask, (0, len(last.tokens) - len(turn.tokens))) for turn in turns], axis=0)
        arrays = {"tokens": last.tokens, "action_mask": mask, "logprobs": -1.0 * mask, "token_versions": 1 * mask}
        finals.append(Experience(**arrays, finish_reason="stop"))
    assert len(serialization.pack(records)) < 1.1 * len(serialization.pack(finals))
    with open_buffer(f"sqlite:///{tmp_path}/book.db") as buffer:
        buffer.put([Group(id="g", experiences=records)])
        assert list(buffer.lease(1).groups[0].experiences) == records
