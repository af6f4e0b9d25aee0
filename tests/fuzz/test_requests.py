"""Any request to `rollbook serve` is either answered and stored, or refused in its API's form with nothing stored.

The app, the episodes, the storage and the chat templates are the real ones. A script stands in for the model.
"""

import asyncio
import contextlib
import json
import uuid

import httpx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollbook.buffer import read, schema
from rollbook.config import Config
from rollbook.coordinator.workers import Worker
from rollbook.explorer.served_calls import EngineGate, EpisodeBackend
from rollbook.explorer.served_groups import Grouper
from rollbook.launcher import run_dir, run_length
from rollbook.serving.access import ServerKey
from rollbook.serving.app import create_app
from rollbook.serving.episode_routes import episode_router
from tests.fuzz.strategies import ODD_CHARACTERS, edited, examples, mutated_json, nested_lists
from tests.fuzz.test_tool_calls import INSERTIONS, PARAMETERS
from tests.templates import families
from tests.templates.scripted import ScriptedEngine

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CALL = "Hm.\n</think>\n\n<tool_call>\n<function=lamp>\n<parameter=label>\n7\n</parameter>\n</function>\n</tool_call>"
FUNCTION = {"name": "lamp", "description": "A lamp.", "parameters": PARAMETERS}
QUESTION = {"role": "user", "content": [{"type": "text", "text": "Well?"}]}
BODIES = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            QUESTION,
            {
                "role": "assistant",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": "c", "function": {"name": "lamp", "arguments": {"label": "7"}}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Lit."},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "stop": ["Stop"],
        "max_tokens": 500,
        "stream_options": {"include_usage": True},
        "model": "any",
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Well?"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "c", "name": "lamp", "arguments": '{"label": "7"}'},
            {"type": "function_call_output", "call_id": "c", "output": "Lit."},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {"type": "namespace", "name": "hall", "tools": [{"type": "function", "name": "door"}]},
        ],
        "max_output_tokens": 500,
        "model": "any",
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            QUESTION,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "c", "name": "lamp", "input": {"label": "7"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Lit."}]},
        ],
        "tools": [{"name": "lamp", "input_schema": PARAMETERS}],
        "stop_sequences": ["Stop"],
        "max_tokens": 500,
        "model": "any",
    },
}


class Server:
    def __init__(self, config, worker, runner):
        self.storage, self._run = worker.storage, runner.run
        self._engine = ScriptedEngine(families.chat_tokenizer("qwen3_5_think"), [])
        self._grouper, gate, key = Grouper(config, worker, None), EngineGate(1), ServerKey(config.serve)
        gate.open()
        app = create_app(EpisodeBackend(config, worker, self._engine, gate, key))
        app.include_router(episode_router(worker, key, config.serve.episode_timeout, self._grouper.wake))
        self._client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")

    def post(self, path, body, headers=None, model_writes=CALL):
        """Return the response, after checking a refusal's form and that it stored nothing. A 500 raises its cause."""
        self._engine._responses, before = [f"{model_writes}<|im_end|>"], self.storage.read(served_rows)
        content = json.dumps(body) if isinstance(body, dict) else body
        response = self._run(self._client.post(path, content=content, headers=headers))
        if response.status_code != 200:
            assert_is_refusal(response, path)
            assert self.storage.read(served_rows) == before
        return response

    def open_episode(self):
        """Return the id of a new episode that is a whole group, and the headers with which it makes its calls."""
        episode = self.post("/v1/episodes", {"group": uuid.uuid4().hex}).json()
        return episode["id"], {"x-api-key": episode["key"]}

    def finish(self, episode_id):
        """Reward an episode, and return its records as the trainer would read them."""
        assert self.post("/v1/rewards", {"id": episode_id, "reward": 1}).status_code == 200
        last_pk = self.storage.read(read.last_group_pk)
        while self._run(self._grouper.close_due()):
            pass
        pages = read.pages(self.storage, range(last_pk + 1, self.storage.read(read.last_group_pk) + 1))
        records = [record for page in pages for stored in page for record in stored.generated]
        return [record for record in records if record.episode_id == episode_id]


def served_rows(db):
    """Return the newest episodes and calls, which are the only ones that a request here can name."""
    episodes = db.execute(schema.episodes.select().order_by(schema.episodes.c.seq.desc()).limit(8)).all()
    return episodes, db.execute(schema.calls.select().where(schema.calls.c.data.is_not(None))).all()


def strict_json(text):
    return json.loads(text, parse_constant=lambda constant: pytest.fail(f"{constant} is not JSON"))


def assert_is_refusal(response, path):
    assert 400 <= response.status_code < 500
    body = strict_json(response.text)
    if path.startswith(MESSAGES):
        assert body.keys() == {"type", "error"} and body["error"].keys() == {"type", "message"}
    else:
        assert body.keys() == {"error"} and body["error"].keys() == {"type", "message", "code", "param"}
    assert body["error"]["type"] == "invalid_request_error" and body["error"]["message"].strip(" .:")


def completion_id(response):
    """Return the id in a response or a stream, all of which must be valid JSON."""
    if response.headers["content-type"] == "application/json":
        return strict_json(response.text)["id"]
    lines = [line for line in response.text.split("\n") if line.startswith("data: {")]
    first, *_ = [strict_json(line.removeprefix("data: ")) for line in lines]
    return first.get("response", first.get("message", first))["id"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"model": {"path": "org/tiny"}, "serve": {"enabled": True}, "explorer": {"group_size": 1}}
    config = Config(run_dir=tmp_path_factory.mktemp("served"), **settings)
    with contextlib.ExitStack() as stack:
        storage = stack.enter_context(run_dir.open_for_run(config))
        worker = stack.enter_context(Worker(storage, "explorer", run_length.run_limits(config), {}))
        yield Server(config, worker, stack.enter_context(asyncio.Runner()))


@st.composite
def requests(draw):
    path = draw(st.sampled_from(list(BODIES)))
    body = draw(mutated_json(BODIES[path] | {"stream": draw(st.booleans())})).encode()
    if draw(st.integers(0, 9)) == 9:
        body = draw(edited(body, [text.encode(errors="surrogatepass") for text in ODD_CHARACTERS]))
    return path, body


def with_count_type(path, source):
    """Return a request in which this JSON text stands for the type of a tool's parameter."""
    return path, json.dumps(BODIES[path]).replace('["integer", "null"]', source).encode()


@examples(0.8)
@given(requests())
@example(with_count_type(CHAT, nested_lists(300)))
@example(with_count_type(RESPONSES, "NaN"))
@example(with_count_type(RESPONSES, "1e999"))
@example((CHAT, json.dumps(BODIES[CHAT]).replace('{"$ref": "#/$defs/Label"}', "true").encode()))
@example((CHAT, b'{"messages": [{"role": "user", "content": "\xed\xa0\xbd\xed\xb8\x80"}]}'))
def test_a_call_is_stored_once_if_it_is_answered_and_otherwise_not_at_all(server, case):
    path, body = case
    episode_id, headers = server.open_episode()
    if path == MESSAGES:
        server.post(f"{MESSAGES}/count_tokens", body, headers)
    response = server.post(path, body, headers)
    answered = [completion_id(response)] if response.status_code == 200 else []
    assert [record.info["completion_id"] for record in server.finish(episode_id)] == answered


@pytest.mark.parametrize("path", BODIES)
def test_the_requests_are_valid_until_they_are_mutated(server, path):
    episode_id, headers = server.open_episode()
    assert server.post(path, BODIES[path], headers).status_code == 200
    [record] = server.finish(episode_id)
    assert record.info["tool_calls"] == [{"name": "lamp", "arguments": {"label": "7"}}]


def continuation(path, answer):
    """Return the request with which an agent sends a response back, followed by a user's message."""
    if path == RESPONSES:
        return BODIES[path] | {"previous_response_id": answer["id"], "input": "Sure?"}
    message = answer["choices"][0]["message"] if path == CHAT else {"role": "assistant", "content": answer["content"]}
    return BODIES[path] | {"messages": [*BODIES[path]["messages"], message, QUESTION]}


@examples(0.2)
@given(st.sampled_from(list(BODIES)), edited(CALL, [text for text in INSERTIONS if len(text) < 5000]))
@example(CHAT, CALL.replace("label>\n7", "count>\n0x" + "f" * 4000))
@example(MESSAGES, CALL.replace("label>\n7", "count>\n" + nested_lists(59)))
def test_whatever_the_model_writes_is_delivered_and_can_be_continued(server, path, text):
    episode_id, headers = server.open_episode()
    first = server.post(path, BODIES[path], headers, model_writes=text)
    assert first.status_code == 200
    second = server.post(path, continuation(path, strict_json(first.text)), headers)
    assert second.status_code == 200
    earlier, _ = server.finish(episode_id)
    assert earlier.response == text.encode(errors="replace").decode()


@given(mutated_json({"id": "ID", "task_id": 7, "group": "g"}), mutated_json({"id": "ID", "reward": 0.5}))
def test_an_episode_and_its_reward_are_stored_as_they_are_acknowledged(server, episode_body, reward_body):
    name = uuid.uuid4().hex
    for path, body in (("/v1/episodes", episode_body), ("/v1/rewards", reward_body)):
        response = server.post(path, body.replace("ID", name))
        if response.status_code == 200:
            answer = strict_json(response.text)
            query = schema.episodes.select().where(schema.episodes.c.id == answer["id"])
            episode = server.storage.read(lambda db, query=query: db.execute(query).one())
            assert episode.reward == answer.get("reward")
            assert answer.get("reward") == json.loads(body).get("reward")


def test_a_header_names_an_episode_in_utf8_or_is_refused(server):
    key = server.post("/v1/episodes", {"id": "café", "group": "café"}).json()["key"]
    for headers in ({}, {"x-api-key": key}):
        assert server.post(CHAT, BODIES[CHAT], headers | {"rollbook-episode": "café".encode()}).status_code == 200
        assert server.post(CHAT, BODIES[CHAT], headers | {"rollbook-episode": b"caf\xe9"}).status_code == 400
    assert len(server.finish("café")) == 2
