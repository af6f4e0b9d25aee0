"""A call that a real chat template writes parses back to itself, and nothing that a model writes breaks a parser."""

import functools
import json
import re

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from rollbook.buffer.serialization import pack, unpack
from rollbook.explorer.agent_tool_calls import with_tool_calls
from rollbook.policy import thinking, tool_calls
from rollbook.policy.tool_calls import ANY_SYNTAX, SYNTAXES, ToolCall
from rollbook.utils.text import sanitize_text
from tests.fuzz.strategies import (
    ODD_CHARACTERS,
    ODD_JSON,
    edited,
    examples,
    joined,
    json_values,
    mutated_json,
)
from tests.records import record
from tests.templates import families
from tests.templates.scripted import records
from tests.templates.test_rollouts import AGENT, NO_TOOLS

# The template that writes each syntax.
FAMILIES = {
    "Qwen XML": "qwen3_coder",
    "GLM": "glm4_7",
    "JSON in tags": "qwen2_5",
    "Mistral": "mistral_medium_3_5",
    "Gemma": "gemma4",
    "Harmony": "gptoss",
    "invoke XML": "deepseekv4_1_flash",
    "MiniCPM XML": "minicpm5",
    "DeepSeek": "deepseekv3_v4",
    "Inkling": "inkling",
    "LFM Python": "lfm2_2_5_v5",
    "OLMo Python": "olmo3_instruct",
    "Llama JSON": "llama3_1",
}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
ARGUMENTS = {"label": "7", "count": 7, "options": {"dry": True, "rooms": ["hall", None]}}
each_syntax = pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.name)


def tools_with(parameters):
    return [{"type": "function", "function": {"name": "lamp", "description": "A lamp.", "parameters": parameters}}]


def tools_for(arguments):
    types = {key: JSON_TYPES.get(type(value), "null") for key, value in arguments.items()}
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    return tools_with({"type": "object", "properties": properties})


TOOLS = tools_for(ARGUMENTS)


def written(syntax, arguments):
    """Return the turn that the syntax's template writes for a call."""
    template = families.chat_tokenizer(FAMILIES[syntax.name]).template
    assert template.tool_syntax is syntax
    call = {"function": {"name": "lamp", "arguments": arguments}}
    messages = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    turn = template.render(messages, tools_for(arguments), finished=True).partition("Well?")[2]
    turn = turn.removeprefix(template.without_thinking_markers(template.generation_prompt))
    return min((turn.partition(stop)[0] for stop in families.stop_tokens(FAMILIES[syntax.name])), key=len)


@functools.cache
def usual_call(syntax):
    return written(syntax, ARGUMENTS)


# No tokenizer decodes to a surrogate, and Python's syntax has no place for a NUL.
WRITABLE = [text for text in ODD_CHARACTERS if sanitize_text(text) == text]
values = joined([*WRITABLE, *"a7 ,;:=<>&{}[]()", "null", "true", "None", "1.0", "```", r"\n"], max_size=5)
keys = st.sampled_from(["a", "b_2", "name", "arguments", "type", "é"])


@each_syntax
@examples(0.2)
@given(st.dictionaries(keys, values | json_values(values, keys), max_size=3))
def test_a_call_that_a_template_writes_parses_back_to_itself(syntax, arguments):
    _, calls = syntax.extract(written(syntax, arguments), tools_for(arguments))
    assert [(call.name, call.error) for call in calls] == [("lamp", None)]
    assert json.dumps(calls[0].arguments, sort_keys=True) == json.dumps(arguments, sort_keys=True)


THINKING_MARKERS = [marker for syntax in thinking.SYNTAXES for marker in (syntax.open, syntax.close)]
PYTHON_VALUES = ["0x" + "f" * 4000, "9" * 400 + "+1j", "1j", "b''", "...", "{1}", "{[]: 1}", "{**{}}", "-" * 9000 + "1"]
INSERTIONS = [*ODD_CHARACTERS, *ODD_JSON, *PYTHON_VALUES, *THINKING_MARKERS, *(syntax.marker for syntax in SYNTAXES)]


def assert_can_be_stored(response, tools=TOOLS):
    """The response is also read by the parsers of the other syntaxes."""
    for syntax in (*SYNTAXES, ANY_SYNTAX):
        remainder, calls = syntax.extract(response, tools)
        assert len(remainder) <= len(response)
        assert all(call.error or call.name is not None for call in calls)
        if calls:
            original = with_tool_calls(record(), calls, tools)
            assert unpack(pack([original]), [("", "")]) == [original]


@examples(1.5)
@given(st.sampled_from(SYNTAXES), st.data())
def test_an_edited_call_is_a_call_or_an_error_that_can_be_stored(syntax, data):
    assert_can_be_stored(data.draw(edited(usual_call(syntax), INSERTIONS)))


@each_syntax
def test_an_odd_value_is_a_call_or_an_error_that_can_be_stored(syntax):
    before, _, after = written(syntax, {"count": 12345}).partition("12345")
    for value in (*ODD_JSON, *PYTHON_VALUES):
        [call] = syntax.extract(before + value + after, TOOLS)[1]
        assert call.error or call.arguments.keys() == {"count"}
        original = with_tool_calls(record(), [call], TOOLS)
        assert unpack(pack([original]), [("", "")]) == [original]


@examples(0.5)
@given(st.sampled_from([syntax for syntax in SYNTAXES if not re.match(NO_TOOLS, FAMILIES[syntax.name])]), st.data())
def test_an_episode_is_scored_whatever_call_the_model_writes(syntax, data):
    """The template must write the call again in the next prompt."""
    family = FAMILIES[syntax.name]
    call = data.draw(edited(usual_call(syntax), INSERTIONS))
    responses = [text + families.stop_tokens(family)[-1] for text in (call, "No.")]
    episode = records(families.chat_tokenizer(family), AGENT, responses)
    assert episode[-1].reward is not None
    assert unpack(pack(episode), [(turn.prompt, turn.response) for turn in episode]) == list(episode)


@pytest.mark.timeout(60)  # A parser that searched from each opening to the end would take minutes.
def test_a_model_that_repeats_an_opening_marker_hangs_no_parser():
    [syntax] = [syntax for syntax in SYNTAXES if syntax.name == "MiniCPM XML"]
    _, [call] = syntax.extract('<function name="lamp"><param name="label">' + "<![CDATA[" * 100_000, TOOLS)
    assert call.error


PARAMETERS = {
    "type": "object",
    "$defs": {"Label": {"anyOf": [{"type": "string"}, {"type": "null"}]}},
    "properties": {"label": {"$ref": "#/$defs/Label"}, "count": {"type": ["integer", "null"]}},
}
GLM = next(syntax for syntax in tool_calls.SYNTAXES if syntax.name == "GLM")
SEVEN = "<tool_call>lamp<arg_key>label</arg_key><arg_value>7</arg_value></tool_call>"


@given(mutated_json(PARAMETERS).filter(lambda text: len(text) < 900))
@example('{"properties": {"label": true}}')
@example('{"properties": null}')
@example('{"properties": {"label": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"anyOf": [{"$ref": "#/$defs/A"}]}}}')
def test_no_schema_makes_a_well_formed_call_an_error(parameters):
    _, [call] = GLM.extract(SEVEN, tools_with(json.loads(parameters)))
    assert call in (ToolCall("lamp", {"label": 7}), ToolCall("lamp", {"label": "7"}))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "7"),
        ({"allOf": [{"$ref": "#/$defs/Text"}]}, "7"),
        ({"$ref": "#/definitions/Words"}, "7"),
        ({"$ref": "#/properties/other"}, "7"),
        ({"$ref": "#/$defs/Alias"}, "7"),
        ({"enum": ["7", "8"]}, "7"),
        ({"const": "7"}, "7"),
        ({"enum": [7, "all"]}, 7),
        ({}, 7),
    ],
)
def test_an_unquoted_value_is_text_however_the_schema_says_so(schema, value):
    text = {"type": "string"}
    parameters = {"$defs": {"Text": text, "Alias": {"$ref": "#/$defs/Text"}}, "definitions": {"Words": text}}
    tools = tools_with(parameters | {"properties": {"label": schema, "other": text}})
    assert GLM.extract(SEVEN, tools)[1] == [ToolCall("lamp", {"label": value})]


prose = joined([*ODD_CHARACTERS, *"a7 <>[]|/", "think"])


@given(st.sampled_from(thinking.SYNTAXES), prose, prose)
def test_thinking_splits_into_what_was_joined(syntax, reasoning, content):
    closed = f"{syntax.open}{reasoning}{syntax.close}{content}"
    assert thinking.split_reasoning(closed) == (reasoning.strip(), content.strip())
    assert thinking.split_reasoning(syntax.open + reasoning) == (reasoning.strip(), "")
    assert thinking.is_unclosed(syntax.open + reasoning) and not thinking.is_unclosed(closed)


@given(st.sampled_from(SYNTAXES), st.sampled_from(thinking.SYNTAXES), prose, st.booleans())
def test_a_call_inside_thinking_is_never_a_call(syntax, thinking_syntax, text, is_closed):
    call = usual_call(syntax)
    assume(thinking_syntax.close not in call)
    assume(not re.match(syntax.pattern, thinking_syntax.open))  # Muse begins to think as gpt-oss begins a call.
    response = thinking_syntax.open + text + call + thinking_syntax.close * is_closed
    assert syntax.extract(response, TOOLS) == (response, [])
