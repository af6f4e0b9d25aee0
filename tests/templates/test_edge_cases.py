"""What models and users write beyond the templates' own output, each with one family that shows it."""

import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook import Task
from rollbook.buffer.conversation import conversations
from rollbook.errors import ConfigError
from rollbook.explorer.rewards import math
from rollbook.policy import thinking, tool_calls
from rollbook.policy.tokenizer import ChatTokenizer
from tests.explorer import stage
from tests.templates.families import chat_tokenizer
from tests.templates.scripted import prompt_of, records
from tests.templates.test_rollouts import AGENT, QUESTION, TOOLS, assistant, reference, written

HERE = "tests.templates.test_edge_cases"
PARTS = "tests.templates.test_rollouts:parts"
END = "<|im_end|>"
CALL = '<tool_call>{"name": "lamp", "arguments": {"label": "a"}}</tool_call>'
SYNTAXES = {syntax.name: syntax for syntax in tool_calls.SYNTAXES}
LAMP = [("lamp", {"label": "a"})]


@pytest.mark.parametrize(
    ("syntax", "response", "calls"),
    [
        ("JSON in tags", f"<think>This needs <tool_call> tags.</think>{CALL}", LAMP),
        ("JSON in tags", f"<think>{CALL}</think>No call.", []),
        ("JSON in tags", f"Well. <think>{CALL}", []),
        ("JSON in tags", CALL.replace('"a"', '"<think></tool_call>"'), [("lamp", {"label": "<think></tool_call>"})]),
        ("Llama JSON", '{"name": "lamp", "parameters": {"label": "a"}}; {"name": "lamp"}', [*LAMP, ("lamp", {})]),
        ("Llama JSON", '<think>Hm.</think>\n{"name": "lamp", "parameters": {"label": "a"}}', LAMP),
        ("Mistral", '[TOOL_CALLS] [{"name": "lamp", "arguments": {"label": "a"}, "id": "abcdefghi"}]', LAMP),
        ("Mistral", '[THINK][TOOL_CALLS]no[/THINK][TOOL_CALLS]lamp[CALL_ID]abc[ARGS]{"label": "a"}', LAMP),
        ("Harmony", '<|channel|>commentary to=functions.lamp <|constrain|>json<|message|>{"label":"a"}', LAMP),
        ("Harmony", "<|channel|>final<|message|>Set it to=5.", []),
        ("GLM", "<tool_call>lamp</tool_call><tool_call>lamp\n</tool_call>", [("lamp", {})] * 2),
        (
            "Qwen XML",
            "<tool_call>\n<function=lamp>\n<parameter=code>\n\tif x:\n\n</parameter>\n<parameter=count>\nmany\n"
            "</parameter>\n</function>\n</tool_call>",
            [("lamp", {"code": "\tif x:\n", "count": "many"})],
        ),
        ("Gemma", '<|tool_call>call:lamp{label:<|"|>{a:1, "b"}<|"|>}<tool_call|>', [("lamp", {"label": '{a:1, "b"}'})]),
    ],
)
def test_calls_are_read_as_models_write_them(syntax, response, calls):
    parsed = SYNTAXES[syntax].extract(response, TOOLS)[1]
    assert parsed == [tool_calls.ToolCall(*call) for call in calls]


FRAGMENTS = [syntax.marker for syntax in tool_calls.SYNTAXES]
FRAGMENTS += [marker for syntax in thinking.SYNTAXES for marker in (syntax.open, syntax.close)]
FRAGMENTS += ["lamp", "(x=", "NaN", "1e999", "{1}", "<|message|>", "call:", '<|"|>', *'{}[]():">\n\0']


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_any_response_gives_calls_that_can_be_stored(response):
    for syntax in tool_calls.SYNTAXES:
        for call in syntax.extract(syntax.marker + response, TOOLS)[1]:
            assert call.error or (call.name is not None and json.dumps(call.arguments, allow_nan=False))


def test_thinking_that_the_prompt_opened_is_never_a_call():
    call = "<tool_call>\n<function=lamp>\n</function>\n</tool_call>"
    for response in (f"Maybe {call}\n</think>\n\nNo.", f"Maybe {call}"):
        [record] = records(chat_tokenizer("qwen3_8"), AGENT, [response + END])
        assert "tool_calls" not in record.info


def test_a_stray_closing_marker_does_not_hide_a_result():
    response = "<|tool_call>call:lamp{}<tool_call|><channel|><|tool_response>"
    _, answering = records(chat_tokenizer("gemma4"), AGENT, [response, "No.<turn|>"])
    assert "bad arguments for lamp" in prompt_of(chat_tokenizer("gemma4"), answering)


def test_a_call_keeps_its_sampled_tokens_where_the_template_allows():
    response = '<think>\nHm.\n</think>\n\n<tool_call>{"name":"lamp","arguments":{}}</tool_call>'
    first, second = records(chat_tokenizer("qwen3"), AGENT, [response + END, "No." + END])
    assert second.tokens[: len(first.tokens)].tolist() == first.tokens.tolist()


def test_a_syntax_that_cannot_be_read_back_is_refused_before_any_rollout():
    template = stage.TEMPLATE.replace("'<tool_call>' + (call.function | tojson)", "'CALL ' + call.function.name")
    with pytest.raises(ConfigError, match="writes a tool call as 'CALL probe_tool"):
        records(ChatTokenizer(stage.tokenizer(template=template)), AGENT, [])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gptoss", "llama3_1", "gemma4", "deepseekv3_v4"])
def test_arguments_are_encoded_once_whether_they_come_as_json_or_not(family):
    def render(arguments):
        message = assistant("", tool_calls=[{"function": {"name": "lamp", "arguments": arguments}}])
        return chat_tokenizer(family).render([QUESTION, message], TOOLS, finished=True)

    assert render('{"label": "attic"}') == render({"label": "attic"})
    assert "attic" in render({"label": "attic"})


def test_template_variables_are_passed_and_checked(caplog):
    assert chat_tokenizer("qwen3", enable_thinking=False).render([QUESTION]).endswith("<think>\n\n</think>\n\n")
    assert "Reasoning: low" in chat_tokenizer("gptoss", reasoning_effort="low").render([QUESTION])
    thinks_again = chat_tokenizer("qwen3", enable_thinking=False).template.with_variables(enable_thinking=True)
    assert thinks_again.render([QUESTION]).endswith("assistant\n")
    assert not caplog.text
    chat_tokenizer("qwen3", enable_thinkng=False)
    assert "Did you mean 'enable_thinking'?" in caplog.text
    with pytest.raises(ConfigError, match="cannot set 'tools'"):
        chat_tokenizer("qwen3", tools=None)


@pytest.mark.parametrize(
    ("family", "prefill", "ending"),
    [
        ("qwen3", assistant("<think>\nHalf"), "assistant\n<think>\nHalf"),
        ("qwen3_8", assistant("<think>\nHalf"), "assistant\n<think>\nHalf"),
        ("qwen3_8", assistant("", "Half"), "assistant\n<think>\nHalf"),
        ("gptoss", assistant("", "Half"), "assistant<|channel|>analysis<|message|>Half"),
    ],
)
def test_thinking_can_be_prefilled(family, prefill, ending):
    tokenizer = chat_tokenizer(family)
    rest = (
        "<|end|><|start|>assistant<|channel|>final<|message|>9<|return|>" if family == "gptoss" else f"</think>9{END}"
    )
    [record] = records(tokenizer, "single_turn", [" of 18." + rest], [QUESTION, prefill], reward=PARTS)
    assert prompt_of(tokenizer, record).endswith(ending)
    assert record.info["rewards"] == {"Half of 18.|9": 1}


def test_a_model_without_a_template_gets_its_reasoning_inline():
    tokenizer = ChatTokenizer(stage.tokenizer(template=None))
    assert tokenizer.render([QUESTION, assistant("9", "Hm.")]) == f"Well?<think>\nHm.\n</think>\n\n9{END}"
    assert tokenizer.render_prompt([QUESTION, assistant("It is")]) == "Well?It is"


def test_nothing_is_put_before_a_rendered_prompt():
    tokenizer = chat_tokenizer("qwen3")
    rendered = {"role": "user", "content": tokenizer.render([QUESTION])}
    with pytest.raises(ValueError, match="already has the chat template applied"):
        tokenizer.render([{"role": "system", "content": "Be brief."}, rendered])


@pytest.mark.parametrize("syntax", thinking.SYNTAXES, ids=lambda syntax: syntax.open.strip())
def test_an_answer_inside_unclosed_thinking_is_no_answer(syntax):
    response = syntax.open + r"It is \boxed{9}."
    assert thinking.split_reasoning(response) == (r"It is \boxed{9}.", "")
    assert math(response, Task(prompt="Half of 18?", answer="9")) == 0


@pytest.mark.parametrize(("response", "warnings"), [("Hm, hm", 1), (f"Hm.{END}", 1), ("Hm.</think>It is", 0)])
def test_responses_that_end_inside_their_thinking_are_reported_once(caplog, response, warnings):
    with caplog.at_level(logging.WARNING):
        records(chat_tokenizer("qwen3_8"), "single_turn", [response], size=8)
    assert caplog.text.count("model.max_response_tokens") == caplog.text.count("chat_template_kwargs") == warnings


async def rewrites_history(task, chat):
    await chat.send([{"role": "system", "content": "Be brief."}, QUESTION])
    chat.messages[1:] = [{"role": "user", "content": "A summary."}, assistant("Noted.")]
    await chat.send([{"role": "user", "content": "Go on."}, assistant("So: ")])
    await chat.send("Sure?")
    chat.info["messages"] = chat.messages


def test_a_rewritten_conversation_is_rebuilt_from_its_records():
    episode = records(chat_tokenizer("qwen2_5"), f"{HERE}:rewrites_history", [f"{turn}{END}" for turn in "abc"])
    first, second, last = (conversation.messages for conversation in conversations(episode))
    assert first[1:] == [QUESTION, assistant("a")]
    assert last == episode[-1].info["messages"]
    assert second == last[:-2] and second[-1] == assistant("So: b")


class Echo:
    def reset(self, *, seed, options):
        return "Go.", {}

    def step(self, action):
        return "", float(action == "north"), True, False, {}


def test_an_environment_never_gets_the_thinking_as_its_action():
    workflow = {"name": "environment", "env": f"{HERE}:Echo"}
    [record] = records(chat_tokenizer("qwen3_8"), workflow, [f"<action>south</action>?\n</think>\n\nnorth{END}"])
    assert record.reward == 1


@pytest.mark.parametrize("family", ["qwen3_8", "glm5"])
def test_reasoning_may_mention_the_marker_that_the_prompt_wrote(family, tokenizer):
    message = assistant("Nine.", "They want <think> tags.")
    workflow = "tests.templates.test_rollouts:two_turns"
    episode = records(tokenizer, workflow, [written(family, tokenizer, message)], reward=PARTS)
    assert episode[1].info["rewards"] == {"They want <think> tags.|Nine.": 1}
    history = [QUESTION, message, {"role": "user", "content": "Sure?"}]
    assert prompt_of(tokenizer, episode[1]) == reference(family, tokenizer, history)
    first, second = conversations(episode)
    assert second.messages[:2] == first.messages


@pytest.mark.parametrize("family", ["qwen3_5_nothink", "qwen3_coder", "glm5", "llama3_1"])
@pytest.mark.parametrize("text", ["a </tool_call> b <tool_call>", "a </parameter> b </arg_value> c", "a </think> b"])
def test_an_argument_may_hold_the_syntaxs_own_tags(family, tokenizer, text):
    call = {"id": "c00001000", "type": "function", "function": {"name": "lamp", "arguments": {"label": text}}}
    message = assistant("", "Hm." if family == "glm5" else None, tool_calls=[call])
    responses = [
        written(family, tokenizer, turn, TOOLS) for turn in (message, assistant("Lit.", "On." * (family == "glm5")))
    ]
    asking, answering = records(tokenizer, AGENT, responses)
    [noted] = asking.info["tool_calls"]
    assert noted["arguments"] == {"label": text}
    result = {"role": "tool", "name": "lamp", "content": noted["result"]}
    assert prompt_of(tokenizer, answering) == reference(family, tokenizer, [QUESTION, message, result], TOOLS)


def test_an_argument_that_is_never_closed_does_not_swallow_the_next():
    response = (
        "<tool_call><function=lamp>\n<parameter=code>\nx\n<parameter=count>\n7\n</parameter></function></tool_call>"
    )
    [call] = SYNTAXES["Qwen XML"].extract(response, TOOLS)[1]
    assert call.error
