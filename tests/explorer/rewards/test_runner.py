"""Weighted, batch and out-of-process rewards, on the real engine."""

import http.server
import itertools
import json
import os
import threading

import pytest

from rollbook import Task
from rollbook.config import Config
from rollbook.errors import ConfigError
from tests.explorer.stage import play, records
from tests.records import column

HERE, HOSTED = __name__, "tests.explorer.hosted"


def scored(reward, responses=("a", "bb", "ccc"), task=None, **options):
    lines = itertools.cycle(responses)
    limit = {"max_response_tokens": 20}
    return play("single_turn", lambda _: next(lines), task, len(responses), model=limit, reward=reward, **options)


def rewards(rollout):
    return [r.reward for r in rollout.group.experiences]


def length(response, task):
    return len(response)


async def style(response, task):
    return {"polite": 1, "unknown": None}


def declines(response, task):
    return None


def too_few(responses, task):
    return [1]


def reads_the_episode(response, task, messages, records):
    return 10 * len(messages) + len(records)


def test_weighted_rewards_add_up_and_each_part_is_stored():
    specs = [{"name": f"{HERE}:length", "weight": 0.5}, {"name": f"{HERE}:style", "weight": 2, "part": "tone"}]
    second = scored([*specs, f"{HERE}:declines"]).group.experiences[1]
    assert second.reward == 0.5 * 2 + 2 * 1
    assert second.info["rewards"] == {"length": 2, "tone/polite": 1, "tone/unknown": None, "declines": None}


def test_parts_can_be_read_in_sql(project):
    project.run(
        f"explorer.reward=[tests.plugins:constant, {{name: '{HOSTED}:ranks', batch: true, weight: -1}}]",
        "trainer.steps=1",
    )
    parts = "(info ->> '$.rewards.constant') - (info ->> '$.rewards.ranks')"
    finished = "experiences WHERE finish_reason = 'stop' AND split = 'train'"
    assert set(column(project, f"SELECT reward = {parts} FROM {finished}")) == {1}


@pytest.mark.parametrize("name", ["ranks", "ranks_later"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_reward_sees_a_groups_finished_episodes_at_once(name, workers):
    reward = {"name": f"{HOSTED}:{name}", "batch": True, "workers": workers}
    assert rewards(scored(reward, ["b", "0" * 30, "a"])) == [1, None, 0]


def test_one_failing_reward_leaves_the_episode_unscored():
    rollout = scored([f"{HERE}:length", {"name": f"{HERE}:too_few", "batch": True}])
    assert rewards(rollout) == [None] * 3
    assert "must return a list of 3 scores" in rollout.failures[0].error


def test_a_reward_may_ask_for_the_conversation_and_the_records():
    turns = records("tests.explorer.workflows.test_workflows:three_turns", ["so"], reward=f"{HERE}:reads_the_episode")
    assert turns[0].reward == 63


@pytest.mark.slow
def test_workers_are_other_processes_that_are_replaced_when_they_hang_or_crash():
    reward = {"name": f"{HOSTED}:Heavy", "start": 1.2, "workers": 2}
    rollout = scored(reward, ["a", "b", "hang", "crash", "", "c"], reward_timeout=1)
    processes = [r.info["rewards"]["process"] for r in rollout.group.experiences if r.reward]
    assert len(processes) == 3 and os.getpid() not in processes
    hang, crash, zero = rollout.failures
    assert "its process was ended" in hang.error and "exit code 5" in crash.error
    assert "1 / len(response)" in zero.traceback


@pytest.mark.parametrize(
    ("reward", "cause"),
    [(["math", "math"], "one name"), ({"name": "math", "weight": "high"}, "weight: Input should be")],
)
def test_bad_reward_settings_are_refused(reward, cause):
    with pytest.raises(ConfigError, match=cause):
        list(Config(run_dir="x", model={"path": "x"}, explorer={"reward": reward}).components())


def trl_style(prompts, completions, completion_ids, level, **_):
    assert (prompts, level) == (["Well?"] * 2, [3] * 2)
    return [len(text) + len(ids) for text, ids in zip(completions, completion_ids, strict=True)]


def test_a_trl_style_function_gets_prompts_completions_and_columns():
    task = Task(prompt="Well?", row={"prompt": "Well?", "level": 3})
    assert rewards(scored({"name": "trl", "function": f"{HERE}:trl_style"}, ["a", "bb"], task)) == [3, 5]


def test_trls_own_rewards_work():
    names = ("accuracy_reward", "think_format_reward")
    reward = [{"name": "trl", "function": f"trl.rewards:{name}", "conversational": True} for name in names]
    rollout = scored(reward, ["\\boxed{4}", "<think></think>5"], Task(prompt="2+2", answer=4))
    assert [r.info["rewards"] for r in rollout.group.experiences] == [
        {"accuracy_reward": 1, "think_format_reward": 0},
        {"accuracy_reward": 0, "think_format_reward": 1},
    ]


@pytest.fixture
def endpoint():
    """Answers each request with what follows `assistant: ` in it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            text = body["messages"][0]["content"].partition("assistant: ")[2].partition("\n")[0]
            self.send_response(503 if text == "busy" else 200)
            self.end_headers()
            choice = {"message": {"content": text}, "finish_reason": "length" if "..." in text else "stop"}
            self.wfile.write(b"<html>" if text == "page" else json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.judge = [], {"name": "llm_judge", "model": "m"}
        server.judge["url"] = f"http://127.0.0.1:{server.server_port}/v1/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_llm_judge_is_asked_and_its_last_score_counts(endpoint, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    responses = ["score:1 Score: 7/10", "**Score**: 2.5", "10", "{answer} Score: 0"]
    rollout = scored(endpoint.judge | {"api_key_env": "JUDGE_KEY"}, responses, Task(prompt="Well?", answer="forty"))
    assert rewards(rollout) == [0.7, 0.25, 1, 0]
    for path, key, body in endpoint.seen:
        assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer secret", "m")
        assert body["messages"][0]["content"].count("forty") == 1


def test_an_llm_judge_that_gives_no_usable_score_gives_no_reward(endpoint):
    causes = {"fine": "no score", "Score: 11": "no score", "Score: 1...": "truncated", "busy": "503", "page": "did not"}
    rollout = scored(endpoint.judge | {"retries": 0}, list(causes))
    assert rewards(rollout) == [None] * 5
    assert all(cause in failure.error for cause, failure in zip(causes.values(), rollout.failures, strict=True))
