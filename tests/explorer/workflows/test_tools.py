"""The `tool_agent` workflow: schemas, parsing, timeouts and tools with state."""

import asyncio
import contextlib
import json
import runpy
import sqlite3
import threading
import time
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from rollbook import Task, plugins
from rollbook.errors import ConfigError
from rollbook.explorer.workflows import Environment, ToolAgent, ToolResult
from rollbook.policy.tokenizer import ChatTokenizer
from tests.explorer import stage
from tests.explorer.stage import play, records

HERE = "tests.explorer.workflows.test_tools"
both = threading.Barrier(2)


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: the first
    """
    return a + b


async def convert(json: Annotated[float, Field(description="how much")], unit: Literal["m", "ft"], task, rate: float):
    return {"value": json * rate, "for": task.id}


def meet() -> str:
    both.wait(10)
    return "met"


def misbehave(how: str) -> str:
    time.sleep(3 if how == "hang" else 0)
    return {"ramble": "x" * 500}[how]


def untyped(a):
    return a


class Notes:
    closed = 0

    def __init__(self, task):
        self._database = sqlite3.connect(":memory:")  # It belongs to this thread.
        self._database.execute("CREATE TABLE notes AS SELECT ? AS text", [task.id])

    def write(self, text: str) -> ToolResult:
        self._database.execute("INSERT INTO notes VALUES (?)", [text])
        return ToolResult("done", reward=0.25)

    def read(self) -> list[str]:
        return [text for (text,) in self._database.execute("SELECT * FROM notes")]

    def close(self):
        self._database.close()
        Notes.closed += 1


def agent(*tools, **options):
    return {"name": "tool_agent", "tools": [f"{HERE}:{t}" if isinstance(t, str) else t for t in tools], **options}


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def parse(response):
    return ChatTokenizer(stage.tokenizer()).template.tool_syntax.extract(response)[1]


def results(record):
    return [tool_call["result"] for tool_call in record.info["tool_calls"]]


def test_a_plain_answer_has_two_turns_and_one_tool_round_has_four():
    [plain] = records(agent("add"), ["5"])
    asking, answering = records(agent("add"), [call("add", a=2, b="3"), "5"])
    assert (plain.info["num_turns"], answering.info["num_turns"]) == (2, 4)
    [noted] = asking.info["tool_calls"]
    assert noted.pop("seconds") > 0
    assert noted == {"name": "add", "arguments": {"a": 2, "b": "3"}, "result": "5", "error": None}
    assert (answering.prompt, answering.reward) == ("5", 1.0)


def test_two_results_in_a_row_give_the_ids_of_the_whole_conversation_and_neither_is_trained():
    on, response = stage.policy(), call("meet") * 2
    turns = records(agent("meet"), [response, "so"], on=on)
    conversation = [("user", "Well?"), ("assistant", response), ("tool", "met"), ("tool", "met")]
    schemas = [s.schema for s in plugins.build("workflow", agent("meet"))._providers[0].signatures]
    messages = [{"role": role, "content": content} for role, content in conversation]
    whole = on.tokenizer.hf_tokenizer.apply_chat_template(messages, tools=schemas, add_generation_prompt=True)
    assert turns[1].tokens[~turns[1].action_mask].tolist() == whole["input_ids"]
    assert [on.tokenizer.decode(r.tokens[r.action_mask]) for r in turns] == [response + stage.END, "so" + stage.END]
    assert stage.gap(on, turns) < 1e-4


def test_schemas_are_openais_and_leave_out_what_the_model_does_not_choose():
    converter = {"name": f"{HERE}:convert", "rate": 2}
    built = plugins.build("workflow", agent("add", converter))
    adding, converting = (provider.signatures[0].schema for provider in built._providers)
    properties = {"a": {"type": "integer", "description": "the first"}, "b": {"type": "integer", "default": 1}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    assert adding == {
        "type": "function",
        "function": {"name": "add", "description": "Add two numbers.", "parameters": parameters},
    }
    assert converting["function"]["parameters"]["properties"] == {
        "json": {"type": "number", "description": "how much"},
        "unit": {"type": "string", "enum": ["m", "ft"]},
    }
    asking, _ = records(agent(converter), [call("convert", json=4, unit="m"), "so"])
    assert results(asking) == ['{"value": 8.0, "for": "t"}']


def test_a_class_keeps_state_for_one_episode_and_gives_step_rewards():
    closed, script = Notes.closed, [call("write", text="a") + call("write", text="b"), call("read"), "so"]
    for writing, reading, last in stage.by_episode(records(agent("Notes"), script, size=2)):
        assert results(reading) == ['["t", "a", "b"]']
        assert (writing.step_rewards[-1], last.reward, last.info["rewards"]) == (
            0.5,
            1.5,
            {"constant": 1, "steps": 0.5},
        )
    assert Notes.closed == closed + 2


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ("<tool_call>{name: add}</tool_call>", "not valid JSON"),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN}}', "not valid JSON"),
        ('<tool_call>{"name": "add", "arguments": {"a": ' + "[" * 70 + "]" * 70 + "}}", "nested more than"),
        ("<tool_call>7</tool_call>", "write a call as"),
        (call("ad"), "Did you mean 'add'?"),
        (call("add", a="two"), "a: Input should be a valid integer"),
        (call("add", a=1, c=2), "c: Extra inputs"),
        (call("misbehave", how="raise"), "KeyError: 'raise'"),
        (call("misbehave", how="hang"), "no result after 0.5 s"),
        (call("misbehave", how="ramble"), "x" * 99 + "\n[400 more characters were left out]"),
        (call("add", a=1) * 3, "1 more call(s) were not run"),
    ],
)
def test_what_goes_wrong_with_a_call_goes_back_to_the_model_as_text(response, message):
    limits = {"tool_timeout": 0.5, "max_output_chars": 100, "max_parallel_calls": 2}
    asking, answering = records(agent("add", "misbehave", **limits), [response, "so"])
    assert message in answering.prompt and answering.reward == 1
    assert (asking.info["tool_calls"][-1]["error"] is None) == ("ramble" in response)


def test_a_model_that_keeps_calling_is_stopped_and_scored():
    turns = records(agent("add", max_turns=3), [call("add", a=1)])
    assert [(r.stop_reason, r.reward) for r in turns] == [("eos", 1), ("eos", 1), ("max_env_steps", 1)]


def test_a_call_that_is_truncated_is_never_run():
    closed = Notes.closed
    [truncated] = records(agent("Notes"), [call("write", text="a")], model={"max_response_tokens": 56})
    assert parse(truncated.response)[0].name == "write"
    assert (truncated.reward, truncated.step_rewards, Notes.closed) == (None, None, closed + 1)


def test_calls_are_found_in_the_forms_that_models_write_them():
    one = '{"name": "add", "parameters": {"a": 1}}'
    forms = [one, f"<|python_tag|>{one}", f"Well: <tool_call>\n[{one}]\n</tool_call>", f"<tool_call>{one}"]
    forms.append('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>')
    assert [[(c.name, c.arguments) for c in parse(form)] for form in forms] == [[("add", {"a": 1})]] * 5
    assert parse('{"name": "Ada"}') == parse("42") == parse("[]") == []


@pytest.mark.parametrize("ignored", ["if tools", "message.content + '</tool_response>"])
def test_a_template_that_ignores_tools_is_an_error(ignored):
    template = stage.TEMPLATE.replace(ignored, "if false" if ignored == "if tools" else "'")
    with pytest.raises(ConfigError, match=r"Set model\.chat_template"):
        play(agent("add"), ["so"], Task(prompt="Well?"), on=stage.policy(template))


@pytest.mark.parametrize(
    ("tools", "cause"),
    [(["untyped"], "'a' has no type annotation"), (["add", "add"], "two tools"), (["no"], "has no 'no'")],
)
def test_a_bad_tool_is_refused_with_the_config(tools, cause):
    with pytest.raises(ConfigError, match=cause):
        plugins.check("workflow", agent(*tools))


def test_the_calculator_does_arithmetic_and_nothing_else():
    calculator = runpy.run_path("configs/calculator.py")["calculator"]
    assert [calculator(text) for text in ("123 * 456", " -(1 + 2) / 4", "0.1 + 0.2")] == ["56088", "-0.75", "0.3"]
    for text in ("print(1)", "9 ** 9 ** 9", "'a' * 3", "1+" * 200 + "1"):
        with pytest.raises(ValueError, match=r"not arithmetic|longer than"):
            calculator(text)


async def blocks_though_async() -> str:
    return str(both.wait(10))


def test_an_async_tool_that_blocks_holds_up_its_own_call_alone():
    turns = records(agent("blocks_though_async"), [call("blocks_though_async"), "so"], size=2)
    assert sorted(r.prompt for r in turns if r.turn) == ["0", "1"]


class Bank:
    def __init__(self):
        self.total, self._thread = 0, threading.get_ident()

    async def add(self, seconds: float) -> int:
        before = self.total
        await asyncio.sleep(seconds)
        self.total = before + (threading.get_ident() == self._thread)
        return self.total


def test_a_classs_calls_run_in_order_in_its_thread_and_each_has_its_own_time():
    calls = "".join(call("add", seconds=seconds) for seconds in (0.6, 0.6, 99, 0))
    asking, _ = records(agent("Bank", tool_timeout=1), [calls, "so"])
    assert results(asking) == ["1", "2", "Error: TimeoutError: no result after 1 s", "3"]


ODD = {
    "search result": ([{"type": "video", "title": "a", "url": "b"}], '"title": "a"'),
    "form field": ({"type": "text", "name": "email"}, '"name": "email"'),
    "tuple keys": ({(1, 2): 3}, "Error: TypeError"),
    "surrogate": ("a\ud83d", "a\ud83d"),
    "lost image": ({"type": "image", "image": "nowhere.png"}, "Error: FileNotFoundError"),
}


def odd(kind: str):
    return ODD[kind][0]


@pytest.mark.parametrize("kind", ODD)
def test_whatever_a_tool_returns_reaches_the_model_as_text(kind):
    assert ODD[kind][1] in records(agent("odd"), [call("odd", kind=kind), "so"])[1].prompt


class Connected:
    """It connects on its first call, and keeps a task group open until `close`, as an MCP client does."""

    def __init__(self):
        self._stack, self._tasks, self._beats = contextlib.AsyncExitStack(), None, 0

    async def wait(self, seconds: float, fail: bool = False) -> int:
        if not self._tasks:
            self._tasks = await self._stack.enter_async_context(anyio.create_task_group())
            self._tasks.start_soon(self._beat, fail)
        await asyncio.sleep(seconds)
        return self._beats

    def run_a_loop(self) -> str:
        return asyncio.run(asyncio.sleep(0, "ran"))

    async def _beat(self, fail):
        while not fail:
            self._beats += 1
            await asyncio.sleep(0.001)
        raise ConnectionError("the line went dead")

    async def close(self):
        self._tasks.cancel_scope.cancel()
        await self._stack.aclose()


@pytest.mark.parametrize("shared_loop", [False, True])
def test_an_object_lives_in_one_task_that_outlasts_a_timeout_and_runs_between_calls(shared_loop):
    script = [call("wait", seconds=0), call("wait", seconds=0) + call("wait", seconds=9) + call("run_a_loop"), "so"]
    first, second, last = records(agent("Connected", tool_timeout=0.5), script, shared_loop=shared_loop)
    beats, late, ran = results(second)
    assert int(beats) > int(results(first)[0]) + 5
    assert (late, ran, last.reward) == ("Error: TimeoutError: no result after 0.5 s", "ran", 1)


def test_a_failed_background_task_fails_the_episode_with_its_cause():
    [failure] = play(agent("Connected"), [call("wait", seconds=9, fail=True), "so"]).failures
    assert "the line went dead" in failure.error


class Client(BaseModel):
    address: str

    def model_post_init(self, _):
        started.append(self.address)

    def where(self) -> str:
        return self.address


started = []


def test_checking_the_config_starts_no_tool():
    workflow = agent({"name": f"{HERE}:Client", "address": "here"})
    plugins.check("workflow", workflow)
    assert started == []
    assert results(records(workflow, [call("where"), "so"])[0]) == started == ["here"]


def look_up(task, shelf, admin=False, **arguments):
    return [task.id, shelf, admin, arguments]


QUERY = {"type": "object", "properties": {"top-k": {"type": "integer", "minimum": 1}}, "required": ["top-k"]}


def described(schema):
    return agent({"function": {"name": f"{HERE}:look_up", "shelf": "A"}, "schema": schema})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "function", "function": {"name": "search", "parameters": QUERY}},
        {"name": "search", "input_schema": QUERY},
    ],
)
def test_a_tool_may_be_a_json_schema_and_a_function(schema):
    on, attempts = stage.policy(), [{"top-k": 2}, {"top-k": 0}, {"top-k": 1, "admin": True}]
    asking, _ = records(described(schema), ["".join(call("search", **tried) for tried in attempts), "so"], on=on)
    good, too_low, unlisted = results(asking)
    assert json.dumps(QUERY) in on.tokenizer.decode(asking.tokens)
    assert good == '["t", "A", false, {"top-k": 2}]'
    assert "top-k: 0 is less than the minimum" in too_low and "'admin' was unexpected" in unlisted


def test_an_open_schema_does_not_let_the_model_set_the_task_or_an_option():
    workflow = described({"name": "search", "parameters": {"additionalProperties": True}})
    asking, _ = records(workflow, [call("search", shelf="B") + call("search", task=1) + call("search", x=1), "so"])
    assert ["no such argument" in result for result in results(asking)] == [True, True, False]


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        ({"function": f"{HERE}:add"}, "Write a tool that has a JSON schema as"),
        ({"function": f"{HERE}:add", "schema": QUERY}, "needs a name"),
        ({"function": f"{HERE}:add", "schema": {"name": "s", "parameters": {"type": "dict"}}}, "not a JSON schema"),
        ({"function": f"{HERE}:add", "schema": {"name": "s", "parameters": QUERY}}, "does not fit its schema"),
    ],
)
def test_a_bad_schema_is_refused_with_the_config(tool, cause):
    with pytest.raises(ConfigError, match=cause):
        plugins.check("workflow", agent(tool))


async def composed(task, chat):
    class Echo:
        def reset(self, *, seed, options):
            return "Say it.", {}

        def step(self, action):
            return "", float(action == "5"), True, False, {}

    await ToolAgent(tools=[add, Notes])(task, chat)
    return await Environment(env=Echo)(task, chat)


def test_a_workflow_may_await_the_built_in_ones_with_plain_functions_and_classes():
    asking, _, playing = records(f"{HERE}:composed", [call("add", a=4) + call("read"), "5"])
    assert (results(asking), playing.prompt, playing.reward) == (["5", '["t"]'], "Say it.", 1)
