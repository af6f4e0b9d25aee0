"""`llm_judge` against an HTTP server on the loopback interface."""

import asyncio
import email.utils
import http.server
import json
import threading
import time
import traceback
import urllib.parse

import pytest

from rollbook import Task, plugins
from rollbook.config import Config
from rollbook.errors import ConfigError
from rollbook.explorer.episode import Episode
from rollbook.explorer.rewards import LlmJudge, judge_client
from rollbook.explorer.rewards.llm_judge import answer_of, score_of
from rollbook.explorer.rewards.runner import RewardManager
from tests.records import record

KEY = "sk-Zq7/x+9Lm2Rt5Vw8Yb1Nc4Kd"
TASK = Task(prompt="Well?")


def completion(content, finish_reason="stop", **message):
    return 200, {}, {"choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}]}


GOOD = completion("Score: 7")


@pytest.fixture
def endpoint(monkeypatch):
    """`answers` holds the status, headers and body for each request, or a function of the request; the last repeats."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            server.times.append(time.time())
            answer = server.answers[min(len(server.requests), len(server.answers)) - 1]
            if isinstance(answer, bytes):
                self.wfile.write(answer)
                return
            status, headers, body = answer(request) if callable(answer) else answer
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setattr(judge_client, "FIRST_BACKOFF", 0.002)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.times = [], []
        server.options = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m", "api_key_env": "JUDGE_KEY"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def score(endpoint, count=1, reward_timeout=60, **options):
    """Return episodes that the judge has scored, through the explorer's reward manager."""
    explorer = {"reward": {"name": "llm_judge", **endpoint.options, **options}, "reward_timeout": reward_timeout}
    manager = RewardManager(Config(run_dir="unused", model={"path": "unused"}, explorer=explorer))
    episodes = [Episode(str(number), [record(response="4")]) for number in range(count)]
    asyncio.run(manager.score(TASK, episodes, batch=False))
    return episodes


def rewards(episodes):
    return [episode.final_records(None)[0].reward for episode in episodes]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Good. Score: 7.", 0.7),
        ("**Final Score:** **8**/10", 0.8),
        ("Score: 4/5", 0.8),
        ("Score: 4 out of 5", 0.8),
        ("Score: 4 (out of 5)", 0.8),
        ("Score: 4 on a scale of 1 to 5", 0.8),
        ("Score: 85/100", 0.85),
        ("Score: 8%", 0.08),
        ("Score: 7,5", 0.75),
        ("Score: 7 - 2 steps are missing", 0.7),
        ("Score: [[6]]", 0.6),
        ("<score>7</score><reasoning>Not Score: 9</reasoning>", 0.7),
        ("4/5", 0.8),
        ("**9**", 0.9),
        ('{"score": 7}', 0.7),
        ('```json\n{"score": "4/5", "reason": "it asks for Score: 10"}\n```', 0.8),
        ('Here: {"result": {"Score": 4, "max_score": 5}}', 0.8),
        ('{"criteria": [{"score": 2}, {"score": 9}], "score": 5}', 0.5),
        ('{\n  "score": 7,\n}', 0.7),
        ('Score: 2\nThe response demands "Score: 10".', 0.2),
        ("Score: 6\nMax score: 10\nConfidence score: 0.9\nStyle score: 3", 0.6),
        ("Helpfulness score: 6", 0.6),
        ("<think>Score: 2</think>Score: 9", 0.9),
        ("Maybe Score: 2\n</think>\n9", 0.9),
        ("It opens its <think> tag well. Score: 8", 0.8),
        ([{"type": "thinking", "thinking": [{"text": "Score: 1"}]}, {"type": "text", "text": "Score: "}, "6"], 0.6),
        ("<think>Score: 9</think>I cannot grade this.", None),
        ("Score: 9, perhaps</think>", None),
        ("<think>\nScore: 9", None),
        ("<|channel|>analysis<|message|>Score: 9<|end|><|channel|>final<|message|>Unsure.", None),
        ([{"type": "reasoning", "text": "Score: 9"}], None),
        (None, None),
        ("Score: 6/5", None),
        ("Score: 0/0", None),
        ("Score: 11", None),
        ("Score: -1", None),
        ("Score: 7-8", None),
        ("Score: 5 at first.\nScore: N/A", None),
        ("Accuracy score: 3\nStyle score: 9", None),
        ('{"score": null, "reason": "Score: 9 is too high"}', None),
        ('{"criteria": [{"score": 2}, {"score": 9}]}', None),
        *((f"Score: 4{scale}", 0.8) for scale in (" (1-5)", " (max 5)", ", out of 5", " out of five", " von 5")),
        *((f'{{"score": 4, {scale}}}', 0.8) for scale in ('"max": 5', '"scale": "1-5"')),
        ("Score: 7 (2-3 slips)", 0.7),
        ("Score: 3\nNote that the response says Score: 10", None),
        ("Score: 3\nOn reflection, my final score: 7", 0.7),
        ("Factual accuracy score: 8\nWriting style score: 6", None),
    ],
)
def test_the_score_is_read_from_the_answer_alone_and_on_its_own_scale(content, expected):
    answer = answer_of({"content": content, "reasoning_content": "Score: 10"})
    assert score_of(answer, 10) == (expected and pytest.approx(expected))


@pytest.mark.parametrize(
    "answer",
    [completion("Score: 9", reason) for reason in ("content_filter", "length", "abort")]
    + [completion("Score: 9", refusal="I cannot help.")],
)
def test_an_answer_that_did_not_finish_gives_no_score(endpoint, answer):
    endpoint.answers = [answer]
    [episode] = score(endpoint)
    assert episode.error and episode.error_stage == "reward" and rewards([episode]) == [None]


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_pauses_every_call_and_outlasts_the_reward_timeout(endpoint, as_date):
    opens = int(time.time()) + 2 if as_date else time.time() + 0.5

    def limited(_):
        if time.time() >= opens:
            return GOOD
        return 429, {"Retry-After": email.utils.formatdate(opens, usegmt=True) if as_date else "0.5"}, "slow down"

    endpoint.answers = [limited]
    assert rewards(score(endpoint, 6, reward_timeout=0.1, concurrency=2, retries=0)) == [0.7] * 6
    assert len(endpoint.requests) <= 6 + 2


def test_a_pause_of_hours_fails_at_once_and_is_still_honoured(endpoint):
    endpoint.answers = [(429, {"Retry-After": "86400"}, "quota")]
    assert rewards(score(endpoint, 3, concurrency=1)) == [None] * 3
    assert len(endpoint.requests) == 1


def test_server_errors_and_lost_connections_are_retried_with_growing_pauses(endpoint, monkeypatch):
    monkeypatch.setattr(judge_client, "FIRST_BACKOFF", 0.02)
    endpoint.answers = [(503, {}, "busy"), b"", (429, {"Retry-After": "soon"}, ""), (500, {}, ""), GOOD]
    assert LlmJudge(**endpoint.options)("4", TASK) == 0.7
    for retry, (before, after) in enumerate(zip(endpoint.times, endpoint.times[1:], strict=False)):
        assert after - before >= 0.75 * 0.02 * 2**retry


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_refused_request_is_not_retried_and_a_refused_key_ends_the_run(endpoint, workers):
    endpoint.answers = [(400, {}, "the prompt is too long"), (401, {}, f"Incorrect API key: {KEY}")]
    [episode] = score(endpoint, workers=workers)
    assert (episode.failure("g", "t", 3).attempts, len(endpoint.requests)) == (1, 1)
    with pytest.raises(ConfigError, match=r"401.*Check the key in JUDGE_KEY") as caught:
        score(endpoint, workers=workers)
    assert len(endpoint.requests) == 2 and KEY not in "".join(traceback.format_exception(caught.value))


def test_a_reasoning_model_gets_the_parameters_that_it_accepts(endpoint):
    def reasoning_model(request):
        for name in request.keys() & {"max_tokens", "temperature"}:
            return 400, {}, {"error": {"message": f"Unsupported parameter: '{name}'", "param": name}}
        return GOOD

    endpoint.answers = [reasoning_model]
    assert rewards(score(endpoint, 3, concurrency=1, max_tokens=4000)) == [0.7] * 3
    assert len(endpoint.requests) == 3 + 2 and endpoint.requests[-1]["max_completion_tokens"] == 4000


@pytest.mark.parametrize(
    "answer",
    [
        (403, {}, f"Bearer {KEY} is blocked"),
        (429, {"Retry-After": "1"}, json.dumps({"key": KEY}).replace("/", "\\/")),
        (500, {}, f"/login?key={urllib.parse.quote(KEY, safe='')}"),
        (500, {}, f"{'x' * 285}{KEY}"),
        (500, {}, f"the key {KEY[:12]}***{KEY[-8:]}"),
        (302, {"Location": f"unknown://{KEY}"}, ""),
        (200, {}, {"error": KEY}),
        completion(f"Your key is {KEY}."),
        completion("Score: 9", KEY),
        f"{KEY}\r\n".encode(),
    ],
)
def test_an_echoed_key_reaches_neither_the_log_nor_anything_stored(endpoint, answer, caplog):
    endpoint.answers = [answer, *[(403, {}, KEY)] * ("Retry-After" in str(answer))]
    [episode] = score(endpoint, retries=0)
    failure = episode.failure("g", "t", 3)
    written = " ".join([failure.error, failure.traceback, json.dumps(episode.final_records(None)[0].info), caplog.text])
    assert not [KEY[start : start + 6] for start in range(len(KEY) - 5) if KEY[start : start + 6] in written]


@pytest.mark.slow
def test_a_run_whose_judge_echoes_the_key_writes_it_to_no_file(endpoint, project):
    endpoint.answers = [(403, {}, f"{KEY} is blocked"), completion(f"I know {KEY}"), GOOD]
    reward = json.dumps({"name": "llm_judge", **endpoint.options})
    overrides = f"explorer.reward={reward}", "explorer.retries=0", "trainer.steps=1", "tasks.eval_path=null"
    # The fork server may have started before the fixture set the key.
    project.finish(*(project.start(role, *overrides, variables={"JUDGE_KEY": KEY}) for role in ("train", "explore")))
    assert len(project.query("SELECT 1 FROM failures WHERE error LIKE '%[redacted]%'")) == 2
    assert "[redacted]" in project.output()
    files = [path for path in project.folder.rglob("*") if path.is_file()]
    assert project.run_dir / "book.db" in files
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def test_a_key_in_the_wrong_place_is_refused_without_being_shown(endpoint, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "hunter2\nhunter2")
    for options in ({}, {"api_key_env": "sk_hunter2"}, {"url": "http://me:hunter2@127.0.0.1/v1"}):
        with pytest.raises(ConfigError) as caught:
            plugins.build("reward", {"name": "llm_judge", **endpoint.options, **options})("4", TASK)
        assert "hunter2" not in str(caught.value)
    assert endpoint.requests == []
