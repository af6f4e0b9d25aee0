"""`rollbook serve`, with the real SDKs as clients. The server runs in a thread, on the tiny model."""

import asyncio
import concurrent.futures
import contextlib
import json
import socket
import threading

import anthropic
import httpx
import openai
import pytest

from rollbook.buffer import read, schema
from rollbook.config import load_config
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import read_eval_datasets
from rollbook.explorer.server import serve
from rollbook.launcher import run_dir, run_length
from rollbook.launcher.local import free_port
from tests.project import until
from tests.records import column

KEY = "the-servers-key"
QUESTION = [{"role": "user", "content": "1+1"}]
SETTINGS = (
    *("serve.enabled=true", "serve.api_key_env=TEST_SERVER_KEY", "explorer.group_size=2"),
    *("model.max_response_tokens=200", "model.max_model_len=1000", "explorer.truncated_reward=null"),
)

pytestmark = pytest.mark.slow


class Server:
    def __init__(self, project, *overrides, evaluates=False):
        port = free_port("127.0.0.1")
        self.overrides = [*SETTINGS, f"serve.port={port}", *overrides, *([] if evaluates else ["tasks.eval_path=null"])]
        self.config, self.url = load_config(project.config, self.overrides), f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=f"{self.url}/v1", timeout=30)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=30)

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        run_dir.make_folder(self.config)
        self.storage = self._stack.enter_context(run_dir.open_for_run(self.config))
        worker = self._stack.enter_context(Worker(self.storage, "explorer", run_length.run_limits(self.config), {}))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._task = asyncio.run_coroutine_threadsafe(self._start(worker), self._loop).result()
        until(lambda: worker.status.startswith("serving") or (self._task.done() and self._task.result()))
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._task.cancel)
        until(self._task.done)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._stack.close()

    async def _start(self, worker):
        return asyncio.create_task(serve(self.config, worker, read_eval_datasets(self.config)))

    def post(self, route, key=KEY, expect=200, **body):
        response = self.http.post(route, json=body, headers={"authorization": f"Bearer {key}"} if key else {})
        assert response.status_code == expect, response.text
        return response.json()

    def ask(self, episode=None, messages=QUESTION, key=KEY, **options):
        headers = {"Rollbook-Episode": episode} if episode else {}
        client = self.openai.with_options(api_key=key, default_headers=headers)
        return client.chat.completions.create(model="any", messages=messages, **options)

    def query(self, sql):
        with self.storage.query(sql) as (columns, rows):
            return [dict(zip(columns, row, strict=True)) for row in rows]

    def wait_until_grouped(self, count):
        until(lambda: len(self.query("SELECT 1 FROM served_episodes WHERE status = 'grouped'")) == count)


@pytest.fixture(autouse=True)
def server_key(monkeypatch):
    monkeypatch.setenv("TEST_SERVER_KEY", KEY)


def continued(messages, completion):
    return [*messages, {"role": "assistant", "content": completion.choices[0].message.content}, *QUESTION]


@pytest.mark.parametrize("storage", ["sqlite", "file", "postgresql"])
def test_episodes_outlive_the_server_and_become_groups(project, url):
    server = Server(project, f"buffer.url={url}")
    with server:
        keys = {name: server.post("/episodes", id=name, task_id=7, group="g")["key"] for name in "abc"}
        first = server.ask(key=keys["a"])
        client = anthropic.Anthropic(base_url=server.url, api_key=keys["b"], max_retries=0)
        other = client.messages.create(model="any", messages=QUESTION, max_tokens=200)
        assert column(server, "SELECT id FROM pending_calls ORDER BY episode_id") == [first.id, other.id]
    with server:
        assert server.ask(key=keys["a"]).id == first.id  # The client may never have received that response.
        second = server.ask(messages=continued(QUESTION, first), key=keys["a"])
        server.ask("c")
        for _ in range(2):
            assert server.post("/rewards", id=other.id, reward=0) == {"id": "b", "reward": 0}
        server.post("/rewards", id="a", reward=1.5)
        server.wait_until_grouped(2)
        server.post("/rewards", id=first.id, reward=1.5)
        server.post("/rewards", id="a", reward=2, expect=409)
        with pytest.raises(openai.BadRequestError, match="has its reward"):
            server.ask("a")

        [group] = server.storage.read(read.load_groups, [1]).groups
        assert [(turn.episode_id, turn.reward, turn.info["completion_id"]) for turn in group.experiences] == [
            ("a", 1.5, first.id),
            ("a", 1.5, second.id),
            ("b", 0, other.id),
        ]
        earlier, later, _ = group.experiences
        assert later.tokens[: len(earlier.tokens) - 1].tolist() == earlier.tokens[:-1].tolist()
        assert (later.prompt, later.task_id, len(later.tokens)) == ("1+1", "7", second.usage.total_tokens)
        assert column(server, "SELECT group_id FROM served_episodes ORDER BY id") == [group.id, group.id, None]
        assert column(server, "SELECT episode_id FROM pending_calls") == ["c"]
        assert keys["a"] not in str(server.storage.read(lambda db: db.execute(schema.episodes.select()).all()))


def test_keys_and_bad_requests(project):
    with Server(project) as server:
        key = server.post("/episodes", id="mine")["key"]
        server.post("/episodes", id="mine", group="another", expect=409)
        server.ask("theirs")
        server.post("/episodes", id="theirs", expect=409)
        for wrong_key, status in ((key, 403), ("", 401), (KEY + "x", 401)):
            server.post("/rewards", wrong_key, status, id="mine", reward=1)
            server.post("/episodes", wrong_key, status)
        with pytest.raises(openai.PermissionDeniedError):
            server.ask("theirs", key=key)
        with pytest.raises(openai.AuthenticationError):
            server.ask(key="wrong")
        for body in ({"reward": "1"}, {"reward": None}, {"reward": 10**400}, {}, {"reward": 1, "rewrd": 1}):
            server.post("/rewards", expect=400, id="mine", **body)
        for name in ("", "a\0b", "\ud800", "x" * 300):
            response = server.http.post("/episodes", content=json.dumps({"id": name}), headers={"x-api-key": KEY})
            assert response.json()["error"]["param"] == "id"
        server.post("/rewards", id="nobody", reward=1, expect=404)
        with pytest.raises(openai.BadRequestError, match="too long"):
            server.ask(messages=[{"role": "user", "content": "1" * 2000}], key=key)
        server.ask(key=key)  # An agent that compacts its history can go on.
        assert server.query("SELECT * FROM served_episodes WHERE reward IS NOT NULL OR status <> 'open'") == []
        assert column(server, "SELECT episode_id FROM pending_calls ORDER BY 1") == ["mine", "theirs"]


def test_without_a_server_key_neither_an_episodes_key_nor_a_web_page_gives_rewards(project):
    with Server(project, "serve.api_key_env=null") as server:
        episode = server.http.post("/episodes").json()
        server.post("/rewards", episode["key"], 403, id=episode["id"], reward=1)
        server.post("/rewards", episode["key"] + "x", 401, id=episode["id"], reward=1)
        from_a_page = server.http.post("/rewards", json={"id": episode["id"], "reward": 1}, headers={"origin": "null"})
        assert from_a_page.status_code == 401
        server.post("/rewards", "anything", id=episode["id"], reward=0)


def test_unnamed_episodes_are_shuffled_once_a_steps_worth_is_rewarded_and_train_later(project):
    with Server(project, "explorer.group_size=4") as server:
        ids = [server.ask().id for _ in range(9)]
        for reward, completion_id in enumerate(ids[:7]):
            server.post("/rewards", id=completion_id, reward=reward)
        assert not server.query("SELECT 1 FROM experiences")
        server.post("/rewards", id=ids[7], reward=7)
        server.wait_until_grouped(8)
        rewards = column(server, "SELECT reward FROM experiences ORDER BY id")
        assert sorted(rewards) == list(range(8)) and sorted(rewards[:4]) not in ([0, 1, 2, 3], [4, 5, 6, 7])
        assert column(server, "SELECT count(*) FROM experiences GROUP BY group_id") == [4, 4]
        assert column(server, "SELECT id FROM pending_calls") == ids[8:]
    # A trainer whose config does not say that the run was served still trains on all of it.
    settings = [setting for setting in server.overrides if not setting.startswith("serve.")]
    project.finish(project.start("train", *settings, "tasks.path=null", "trainer.groups_per_step=1"))
    assert column(project, "SELECT count(*) FROM training_log GROUP BY step") == [4, 4]


def test_an_operator_drops_a_side_call_and_a_truncated_episode_that_could_train_awaits_its_reward(project):
    operator = project.folder / "titles.py"
    operator.write_text("def drop(experiences):\n    return [call for call in experiences if call.prompt != 'go']")
    with Server(project, f"operators=[{operator}:drop]", "explorer.truncated_reward=-1") as server:
        for name in "abc":
            server.post("/episodes", id=name, group="g")
        server.ask("c", max_tokens=1)
        for name in "ab":
            server.ask(name, [{"role": "user", "content": "go"}])
            server.ask(name)
            server.post("/rewards", id=name, reward=1)
        server.wait_until_grouped(2)
        assert column(server, "SELECT dropped_by FROM experiences ORDER BY id") == ["drop", None] * 2
        assert column(server, "SELECT episode_id FROM pending_calls") == ["c"]


def test_expiry_and_truncation(project):
    with Server(project, "serve.episode_timeout=2", "explorer.group_size=3") as server:
        for name in ("rewarded", "truncated", "forgotten", "unused"):
            server.post("/episodes", id=name, group="g")
        assert server.ask("truncated", max_tokens=1).choices[0].finish_reason == "length"
        with pytest.raises(openai.BadRequestError, match="truncated"):
            server.ask("truncated")
        for name in ("rewarded", "forgotten"):
            server.ask(name)
        server.post("/rewards", id="rewarded", reward=1)
        server.post("/rewards", id="truncated", reward=1)
        server.wait_until_grouped(4)
        server.post("/rewards", id="forgotten", reward=1, expect=410)
        rows = server.query("SELECT episode_id, reward, dropped_by FROM experiences ORDER BY 1")
        assert [tuple(row.values()) for row in rows] == [
            ("forgotten", None, "no_reward"),
            ("rewarded", 1, None),
            ("truncated", None, "response_truncated"),
        ]


def test_a_client_that_leaves_during_the_commit_or_retries_leaves_no_orphan(project, monkeypatch):
    from rollbook.serving import episodes

    put_calls, is_committing, may_commit = episodes.put_calls, threading.Event(), threading.Event()

    def slow_put_calls(*arguments):
        is_committing.set()
        may_commit.wait(30)
        return put_calls(*arguments)

    with Server(project) as server:
        monkeypatch.setattr(episodes, "put_calls", slow_put_calls)
        body = b'{"messages": [{"role": "user", "content": "2+2"}], "max_tokens": 1}'
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {KEY}\r\nrollbook-episode: e\r\n"
        with socket.create_connection(("127.0.0.1", server.config.serve.port)) as connection:
            connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
            assert is_committing.wait(30)
        server.http.get("/models", headers={"x-api-key": KEY})  # By its answer, the server has seen the client leave.
        may_commit.set()
        is_open = "SELECT 1 FROM served_episodes WHERE status = 'open'"
        until(lambda: server.query(is_open))  # The undelivered response was truncated, which must not end the episode.
        first = server.ask("e")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            retried = pool.map(lambda _: server.ask("e", extra_headers={"x-stainless-retry-count": "1"}), range(3))
            assert {completion.id for completion in retried} == {first.id}
        assert column(server, "SELECT id FROM pending_calls") == [first.id]


@pytest.mark.parametrize("is_colocated", [True, False])
def test_the_trainer_learns_from_the_traffic_and_the_server_evaluates_and_outlasts_it(project, is_colocated):
    server = Server(project, f"sync.take_turns={is_colocated}", "trainer.steps=3", "evaluation.every=2", evaluates=True)

    def converse(number):
        first = server.ask(f"user-{number}")
        server.ask(f"user-{number}", continued(QUESTION, first))
        server.post("/rewards", id=first.id, reward=number % 3)

    with server, concurrent.futures.ThreadPoolExecutor(4) as pool:
        trainer = project.start("train", *server.overrides, variables={"TEST_SERVER_KEY": KEY})
        list(pool.map(converse, range(14)))
        project.finish(trainer)
        newest = "SELECT max(policy_version) FROM pending_calls"
        until(lambda: server.ask() and column(server, newest) == [3])
        until(lambda: list(project.metric("eval/reward")) == [0, 2, 3])
    assert project.metric("train/logprob_gap")[1] < 1e-4
    assert column(project, "SELECT count(*) FROM training_log GROUP BY step") == [8, 8, 8]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("buffer.storage=queue", "lives in memory"),
        ("serve.host=0.0.0.0", "serve.api_key_env"),
        ("serve.api_key_env=NO_SUCH_VARIABLE", "is not set"),
        ("trainer.algorithm=sft", "trains on a dataset"),
        ("launcher.explorers=2", "one explorer"),
        ("explorer.group_size=1", "no baseline"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(project, rollbook, override, message):
    assert message in rollbook("serve", project.config, "serve.port=0", override, expect=2).err
    assert not project.run_dir.exists()


def test_a_taken_port_is_reported_before_the_run_starts(project, rollbook):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        error = rollbook("serve", project.config, f"serve.port={port}", expect=2).err
    assert f"Cannot listen on 127.0.0.1, port {port}" in error
    assert not project.run_dir.exists()
