"""The three APIs, with the real SDKs as clients, and the guards that they share."""

import asyncio
import base64
import io
import json

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image

from rollbook.engines.torch.engine import TorchEngine
from rollbook.errors import EngineLost
from rollbook.explorer import endpoint
from rollbook.serving import app
from rollbook.serving.backend import Completion
from tests.explorer import stage
from tests.policy import tiny_vlm
from tests.serving import clients as loops
from tests.serving.clients import (
    ANSWER,
    END,
    QUESTION,
    TOOLS,
    TWO_CALLS,
    GatedEngine,
    connected,
    new_chat,
    until,
    without_info,
)

pytestmark = pytest.mark.slow


def served(scenario, *responses):
    """Run a scenario against one chat's endpoint, and return the chat."""

    async def run():
        chat = new_chat(GatedEngine(responses or [ANSWER + END]))
        async with connected(chat) as clients:
            await scenario(clients, chat, chat._engine)
        return chat

    return asyncio.run(run())


def ask(clients, messages=QUESTION, **options):
    return clients.openai.chat.completions.create(model="gpt", messages=messages, **options)


def ask_responses(clients, **options):
    return clients.openai.responses.create(**{"model": "gpt", "input": "Well?"} | options)


def ask_anthropic(clients, **options):
    return clients.anthropic.messages.create(**{"model": "claude", "max_tokens": 999, "messages": QUESTION} | options)


def test_every_client_gives_the_tokens_that_a_workflow_would():
    async def run():
        reference = new_chat(GatedEngine([TWO_CALLS + END, ANSWER + END]))
        reference.tools = TOOLS
        await reference.send("Well?")
        await reference.send([{"role": "tool", "name": "add", "content": text} for text in ("3", "30")])
        for loop in (loops.chat_completions, loops.responses, loops.messages):
            for stream, strips in ((False, False), (True, False), (False, True)):
                chat = new_chat(GatedEngine([TWO_CALLS + END, ANSWER + END]))
                async with connected(chat) as clients:
                    assert await loop(clients, stream, strips) == "They are 3 and 30."
                assert without_info(chat._records) == reference._records, (loop.__name__, stream, strips)
                assert chat.messages == reference.messages

    asyncio.run(run())


@pytest.mark.parametrize("later_instructions", ["Be brief.", "Be bold.", None])
def test_a_previous_response_id_stands_for_its_history_without_its_instructions(later_instructions):
    tools = [{"type": "function", **loops.FUNCTION}]

    def converse(by_id):
        async def scenario(clients, chat, engine):
            history, new_items, previous_id = [], [{"role": "developer", "content": "Add."}, *QUESTION], None
            for instructions in ("Be brief.", later_instructions, later_instructions):
                history += new_items
                options = {"input": new_items, "previous_response_id": previous_id} if by_id else {"input": history}
                response = await ask_responses(clients, tools=tools, instructions=instructions, **options)
                history, previous_id = [*history, *response.output], response.id
                new_items = [
                    {"type": "function_call_output", "call_id": call.call_id, "output": call.arguments}
                    for call in reversed(response.output[2:])
                ]

        return served(scenario, TWO_CALLS + END)._records

    by_id, by_history = converse(True), converse(False)
    assert [record.tokens.tolist() for record in by_id] == [record.tokens.tolist() for record in by_history]
    assert np.array_equal(by_id[2].tokens[: len(by_id[1].tokens)], by_id[1].tokens)


def test_what_claude_code_sends_makes_one_branch():
    async def scenario(clients, chat, engine):
        history = [*QUESTION, {"role": "system", "content": "It is Monday."}]
        for turn in range(2):
            texts = [f"x-anthropic-billing-header: cch={turn};", "Be brief."]
            message = await clients.anthropic.beta.messages.create(
                model="claude",
                max_tokens=999,
                messages=history,
                system=[{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts],
                tools=[{"name": "add", "input_schema": loops.PARAMETERS}],
                thinking={"type": "adaptive"},
            )
            content = [{"type": "tool_reference", "tool_name": "subtract"}]
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": content, "is_error": True}
                for use in message.content[2:]
            ]
            history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]

    first, second = served(scenario, TWO_CALLS + END)._episodes()[0].records
    assert [call["error"] for call in first.info["tool_calls"]] == ["subtract"] * 2
    assert (first.prompt, second.prompt) == ("Be brief.\n\nWell?\n\nIt is Monday.", "subtract\n\nsubtract")


def test_a_function_in_a_namespace_is_called_as_codex_expects():
    tools = [{"type": "namespace", "name": "math", "description": "", "tools": [{"type": "function", "name": "add"}]}]

    async def scenario(clients, chat, engine):
        response = await ask_responses(clients, tools=tools, extra_body={"client_metadata": {"turn_id": "1"}})
        assert [(call.namespace, call.name) for call in response.output[2:]] == [("math", "add")] * 2
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "3"} for call in response.output[2:]
        ]
        await ask_responses(clients, tools=tools, input=[*QUESTION, *response.output, *results])

    assert served(scenario, TWO_CALLS.replace('"add"', '"math__add"') + END)._records[1].prompt == "3\n\n3"


def test_the_config_sets_the_temperature_and_a_client_may_only_lower_the_token_limit():
    async def scenario(clients, chat, engine):
        await ask(clients, temperature=0, top_p=0.1, seed=1, max_tokens=10**6, stop="Stop")
        await ask_responses(clients, max_output_tokens=300)
        message = await ask_anthropic(clients, max_tokens=200, stop_sequences=["A", "B"], system="Be brief.")
        settings = [(sent.temperature, sent.top_p, sent.max_tokens, list(sent.stop)) for sent in engine.requests]
        assert settings == [(1, 1, 400, ["Stop"]), (1, 1, 300, []), (1, 1, 200, ["A", "B"])]
        count = await clients.anthropic.messages.count_tokens(model="claude", messages=QUESTION, system="Be brief.")
        assert count.input_tokens == message.usage.input_tokens == len(engine.requests[-1].tokens)
        for client in (clients.openai, clients.anthropic):
            assert [model.id async for model in client.models.list()] == ["tiny"]

    assert len(served(scenario)._records) == 3


def test_a_truncated_response_says_so_and_ends_the_episode():
    async def chat_completions(clients):
        [choice] = (await ask(clients, tools=TOOLS)).choices
        return choice.finish_reason == "length" and not choice.message.tool_calls

    async def responses(clients):
        *_, last = [event async for event in await ask_responses(clients, stream=True)]
        return (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")

    async def messages(clients):
        return (await ask_anthropic(clients)).stop_reason == "max_tokens"

    async def run():
        for says_so in (chat_completions, responses, messages):
            async with connected(chat := new_chat(GatedEngine([TWO_CALLS]))) as clients:
                assert await says_so(clients)
                with pytest.raises(openai.BadRequestError, match="episode has ended"):
                    await ask(clients)
            assert [record.truncate_status for record in chat._records] == ["response_truncated"]

    asyncio.run(run())


def test_what_is_unsupported_or_malformed_is_refused_in_the_apis_own_form(tmp_path, caplog):
    app._warn_once.cache_clear()
    Image.new("RGB", (4, 4)).save(path := tmp_path / "private.png")

    def with_image(url):
        return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}

    refused = [
        (ask, {"n": 2}, "n=2"),
        (ask, {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        (ask, {"response_format": {"type": "json_object"}}, "response_format"),
        (ask, {"extra_body": {"guided_regex": "a"}}, "Unknown field: guided_regex"),
        (ask, {"max_tokens": 0}, "max_tokens"),
        (ask, {"stop": ""}, "stop"),
        (ask, {"messages": []}, "no messages"),
        (ask, {"messages": [{"role": "robot", "content": ""}]}, "messages.0.role"),
        (ask, with_image(str(path)), "must be a data URL"),
        (ask, with_image("data:image/png;base64,AAAA"), "must be a PNG"),
        (ask, with_image("data:image/png;base64,iVBORw0K"), "cannot identify image"),
        (ask, with_image(f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"), "text-only model"),
        (ask_responses, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (ask_responses, {"tools": [{"type": "web_search"}]}, "tools.0"),
        (ask_responses, {"text": {"format": {"type": "json_object"}}}, "text.format"),
        (ask_anthropic, {"tool_choice": {"type": "any"}}, "tool_choice"),
        (ask_anthropic, {"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "output_config.format"),
    ]

    async def scenario(clients, chat, engine):
        for request, options, cause in refused:
            sdk = anthropic if request is ask_anthropic else openai
            with pytest.raises(sdk.BadRequestError, match=cause) as error:
                await request(clients, **options)
            assert error.value.body.get("error", error.value.body)["type"] == "invalid_request_error"
        with pytest.raises(openai.BadRequestError, match="not valid JSON"):
            await clients.openai.post("/chat/completions", cast_to=object, content=b"{")
        with pytest.raises(openai.NotFoundError, match="/v1/rewards"):
            await clients.openai.post("/rewards", cast_to=object, body={"id": chat.episode_id, "reward": 1})
        assert engine.requests == [] and caplog.text.count("does not support n=2") == 1

    assert served(scenario)._records == []


def test_an_oversized_body_and_a_full_queue_are_refused(monkeypatch):
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 1000)
    monkeypatch.setattr(app, "MAX_CALLS", 2)
    monkeypatch.setattr(endpoint, "CALLS_PER_EPISODE", 0)

    async def scenario(clients, chat, engine):
        with pytest.raises(anthropic.APIStatusError) as error:
            await ask_anthropic(clients, system="a" * 1000)
        assert (error.value.status_code, error.value.body["error"]["type"]) == (413, "request_too_large")
        engine.gate.clear()
        waiting = asyncio.gather(ask(clients), ask(clients))
        await until(lambda: len(engine.requests) == 2)
        with pytest.raises(openai.RateLimitError):
            await ask(clients)
        engine.gate.set()
        await waiting
        await ask(clients)
        assert len({request.seed for request in engine.requests}) == 3

    assert len(served(scenario)._records) == 3


@pytest.mark.parametrize("compacts", [False, True])
def test_a_full_context_truncates_the_episode_unless_the_agent_recovers(compacts):
    async def scenario(clients, chat, engine):
        engine.max_model_len = 100
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as error:
            await ask(clients, [{"role": "user", "content": "a" * 100}])
        assert error.value.code == "context_length_exceeded"
        if compacts:
            await ask(clients)

    [record] = served(scenario)._records
    assert record.truncate_status == (None if compacts else "prompt_truncated")


def test_a_key_reaches_only_its_own_running_episode_and_is_never_recorded():
    async def scenario(clients, chat, engine):
        async with connected(other := new_chat(engine, member=1)) as others:
            assert others.api.url == clients.api.url and clients.api.key not in repr(clients.api)
            await ask(others, [{"role": "user", "content": f"KEY={others.api.key}"}])
        assert [record.prompt for record in other._records] == ["KEY=***"]
        for key in ("wrong", others.api.key):
            with pytest.raises(openai.AuthenticationError):
                await clients.openai.with_options(api_key=key).responses.create(model="gpt", input="Well?")
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                await clients.anthropic.with_options(api_key=key).models.list()
        assert len(engine.requests) == 1

    assert served(scenario)._records == []


def test_a_call_whose_client_disconnects_is_aborted_and_does_not_bar_its_episode():
    async def scenario(clients, chat, engine):
        engine.gate.clear()
        abandoned = asyncio.ensure_future(ask(clients))
        await until(lambda: engine.requests)
        abandoned.cancel()
        await until(lambda: engine.aborted)
        engine.gate.set()
        await ask(clients, extra_headers={"x-stainless-retry-count": "1"})

    assert [(record.turn, record.finish_reason) for record in served(scenario)._records] == [(0, "stop")]


def test_a_retry_gets_the_response_to_its_first_attempt():
    retry = {"extra_headers": {"x-stainless-retry-count": "1"}}

    async def scenario(clients, chat, engine):
        engine.gate.clear()
        first = asyncio.ensure_future(ask(clients))
        await until(lambda: engine.requests)
        early_retry = asyncio.ensure_future(ask(clients, **retry))
        await until(lambda: len(chat._running_calls) == 2)
        engine.gate.set()
        assert (await first).id == (await early_retry).id == (await ask(clients, **retry)).id

    assert len(served(scenario)._records) == 1


def test_a_call_that_finishes_as_its_client_leaves_is_discarded():
    discarded = []

    class Episode:
        async def complete(self, call):
            fields = {"tool_calls": [], "is_truncated": False, "stop_string": None, "content": "", "reasoning": ""}
            return Completion(id="late", prompt_tokens=1, response_tokens=1, **fields)

        async def discard(self, completion_id):
            discarded.append(completion_id)

    async def disconnect():
        return {"type": "http.disconnect"}

    with pytest.raises(app.ClientDisconnect):
        asyncio.run(app._complete_while_connected(app.Request({"type": "http"}, disconnect), Episode(), None))
    assert discarded == ["late"]


def test_a_call_that_outlives_its_endpoint_is_refused_and_not_recorded():
    async def run():
        chat = new_chat(engine := GatedEngine([ANSWER + END]))
        engine.gate.clear()
        async with connected(new_chat(engine, member=1)) as clients:
            async with chat.endpoint() as api:
                client = clients.openai.with_options(api_key=api.key)
                late = asyncio.ensure_future(client.responses.create(model="gpt", input="Well?"))
                await until(lambda: engine.requests)
            with pytest.raises(openai.BadRequestError, match="episode has ended"):
                await late
        assert engine.aborted and chat._records == []

    asyncio.run(run())


def test_a_tool_call_that_utf8_cannot_hold_is_still_delivered():
    async def scenario(clients, chat, engine):
        [choice] = (await ask(clients, tools=TOOLS)).choices
        assert json.loads(choice.message.tool_calls[0].function.arguments) == {"\ud800": 2, "a": 1}
        message = await ask_anthropic(clients, tools=[{"name": "add", "input_schema": {}}])
        assert message.content[-2].input == {"\ud800": 2, "a": 1}

    served(scenario, TWO_CALLS.replace('"b":2.0', r'"\ud800":2') + END)


def test_an_engine_error_is_not_blamed_on_the_agent():
    async def scenario(clients, chat, engine):
        engine.generate = lambda request: 1 / 0
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            await ask(clients)

    assert isinstance(served(scenario)._engine_error, EngineLost)


def test_an_image_is_the_same_in_every_api_and_is_scored_as_it_was_sampled(tmp_path):
    policy = tiny_vlm.load(tiny_vlm.save("idefics3", tmp_path))
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    data = base64.b64encode(png.getvalue()).decode()
    url, source = f"data:image/png;base64,{data}", {"type": "base64", "media_type": "image/png", "data": data}
    requests = [
        (ask, "messages", {"type": "image_url", "image_url": {"url": url}}, "max_tokens"),
        (ask_responses, "input", {"type": "input_image", "image_url": url}, "max_output_tokens"),
        (ask_anthropic, "messages", {"type": "image", "source": source}, "max_tokens"),
    ]

    async def run():
        engine, records = TorchEngine(policy), []
        for request, field, part, limit in requests:
            async with connected(chat := new_chat(engine)) as clients:
                await request(clients, **{field: [{"role": "user", "content": [part]}], limit: 4})
            records += chat._records
        return records

    records = asyncio.run(run())
    assert records[0] == records[1] == records[2] and np.array_equal(records[0].inputs["image/0"], pixels)
    assert stage.gap(policy, records) < 1e-4 and "base64" not in json.dumps(records[0].message_layout)
