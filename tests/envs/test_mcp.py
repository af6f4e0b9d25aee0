"""The `mcp` tool, against real servers over standard input and output and over HTTP."""

import asyncio
import contextlib
import sys

import psutil
import pytest

from rollbook import Task, plugins
from rollbook.errors import ConfigError
from rollbook.explorer.workflows.tools import ToolContext, build_provider
from rollbook.policy.vision import media_io
from tests.envs import mcp_server
from tests.envs.servers import serving
from tests.explorer import stage
from tests.explorer.stage import play, records
from tests.explorer.workflows.test_tools import agent, call, results

pytestmark = pytest.mark.slow

COMMAND = {"name": "mcp", "command": [mcp_server.__file__]}
KEY = "a-test-key"


@pytest.fixture(scope="module")
def url():
    app = mcp_server.server.streamable_http_app()

    async def with_key(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", f"Bearer {KEY}".encode()) not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        elif (b"mcp-name", b"variable") in scope.get("headers", ()):
            await send({"type": "http.response.start", "status": 503})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    with serving(with_key) as address:
        yield f"{address}/mcp"


@pytest.fixture
def remote(url, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    return {"name": "mcp", "url": url, "api_key_env": "TEST_KEY"}


def test_each_episode_has_a_server_that_ends_with_it_and_sees_only_the_variables_that_it_is_given(monkeypatch):
    for name in ("PASSED", "SECRET"):
        monkeypatch.setenv(name, "inherited")
    tool = COMMAND | {"env": {"SET": "set"}, "pass_env": ["PASSED"], "tools": ["process", "variable"]}
    calls = call("process") + "".join(call("variable", name=name) for name in ("SET", "PASSED", "SECRET"))
    first, second = (results(asking) for asking, _ in stage.by_episode(records(agent(tool), [calls, "so"], size=2)))
    assert first[1:] == second[1:] == ["set", "inherited", "unset"]
    assert first[0] != second[0] and not psutil.pid_exists(int(first[0])) and not psutil.pid_exists(int(second[0]))


def test_a_shared_server_serves_every_episode_and_is_replaced_after_a_crash_that_is_not_scored():
    workflow = agent(COMMAND | {"shared": True, "tools": ["process", "crash"]})

    def processes():
        return {record.prompt for record in records(workflow, [call("process"), "so"], size=2) if record.turn}

    def crash():
        [failure] = play(workflow, [call("crash"), "so"]).failures
        assert "The MCP server" in failure.error

    [first] = processes()
    assert processes() == {first}
    crash()
    [second] = processes()
    assert second != first
    crash()


def test_a_url_offers_its_tools_and_the_models_mistakes_go_back_to_it(remote):
    on, calls = stage.policy(), call("wait", seconds="long") + call("wait", seconds=9) + call("crash")
    workflow = agent(remote | {"tools": ["wait", "process"]}, "add", tool_timeout=1)
    mistakes, working, last = records(workflow, [calls, call("wait", seconds=0) + call("add", a=1), "so"], on=on)
    invalid, late, hidden = results(mistakes)
    assert "valid number" in invalid and "no result after 1 s" in late and "no tool named crash" in hidden
    assert all(tool_call["error"] for tool_call in mistakes.info["tool_calls"])
    assert (results(working), last.reward) == (["waited", "2"], 1)
    assert "Return the id of the server's process." in on.tokenizer.decode(mistakes.tokens)


def test_an_exception_in_a_tool_is_scored_and_an_outage_is_not(remote):
    asking, last = records(agent(remote), [call("fail", code=-32603) + call("fail", code=0), "so"])
    assert (results(asking), last.reward) == (["Error: no such file"] * 2, 1)
    [outage] = play(agent(remote), [call("variable", name="HOME"), "so"]).failures
    assert remote["url"] in outage.error


def test_an_image_becomes_a_part_of_the_tools_message(remote):
    async def draw():
        async with contextlib.AsyncExitStack() as stack:
            [tool] = await build_provider(remote | {"tools": ["draw"]}).open(ToolContext(Task(), stack, None, 30))
            return await tool.call({})

    message = media_io.load_media({"role": "tool", "content": media_io.as_content(asyncio.run(draw()))})
    assert [part["type"] for part in message["content"]] == ["image"]


def test_a_server_that_refuses_or_never_answers_fails_the_episode(remote, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "wrong")
    [refused] = play(agent(remote), ["so"]).failures
    silent = {"name": "mcp", "command": [sys.executable, "-c", "import sys; sys.stdin.read()"], "start_timeout": 0.2}
    [late] = play(agent(silent), ["so"]).failures
    assert remote["url"] in refused.error and "no result after 0.2 s" in late.error


def test_a_mistake_that_only_the_server_shows_stops_the_run(remote, tmp_path):
    for tools, cause in (
        ([remote | {"tools": ["waits"]}], "Did you mean 'wait'"),
        ([remote, remote], "two tools are named"),
        ([remote | {"api_key_env": "NO_SUCH_VARIABLE"}], "NO_SUCH_VARIABLE, which is not set"),
        ([{"name": "mcp", "command": str(tmp_path / "missing")}], "No such file"),
    ):
        with pytest.raises(ConfigError, match=cause):
            play(agent(*tools), ["so"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either a command or a url"),
        ({"command": "server", "url": "http://127.0.0.1/mcp"}, "either a command or a url"),
        ({"url": "http://user:hunter2@127.0.0.1/mcp"}, "no password"),
    ],
)
def test_bad_options_are_refused_with_the_config(options, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        plugins.check("workflow", agent({"name": "mcp", **options}))
    assert "hunter2" not in str(refusal.value)
