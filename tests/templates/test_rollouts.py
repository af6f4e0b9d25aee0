"""With every real template, each turn is sampled in the context that the model would be given by a server.

The reference is transformers, given the conversation in OpenAI's form. The model's turns are cut from its output.
"""

import functools
import json
import re

import pytest

from rollbook.errors import ConfigError
from rollbook.explorer.workflows import ToolAgent
from tests.templates import families
from tests.templates.scripted import prompt_of, records

HERE = "tests.templates.test_rollouts"
QUESTION = {"role": "user", "content": "Well?"}
ARGUMENTS = {"code": "  x = 7", "count": 7, "label": "7", "options": {"dry": True, "rooms": ["hall", "attic"]}}
RESULT = {"state": "lit"}

NO_TOOLS = (
    "cohere|deepseek_r1|deepseekv3|gemma3?$|idefics|llama3(_1_v2)?$|llava|mistral(_v.)?$|olmo3_think|phi"
    "|qwen2(_base|_5_vl)?$|smol(?!lm3)|tinyllama"
)
LEAVES_CALLS_OUT = "lfm2(_v3)?$|smollm3"
NEEDS_PARTS = "idefics|llava|smolvlm$"
QUOTES_RESULTS = "gptoss|llama3_[12]$"
# These templates never show the reasoning of a final answer, so its form is taken from the model card.
WRITTEN_BY_HAND = {
    "deepseek_r1|deepseekv3(_v2)?$": "<think>\nTwo nines.\n</think>\n\nNine.<｜end▁of▁sentence｜>",  # noqa: RUF001
    "gemma4(_v[2-46-9])?$": "<|channel>thought\nTwo nines.\n<channel|>Nine.<turn|>",
    "olmo3_think": "<think>Two nines.</think>Nine.<|im_end|>",
}


def lamp(code: str, count: int, label: str, options: dict) -> dict:
    """Light a lamp.

    Args:
        code: a text with significant spaces
        count: a number
        label: a text that looks like a number
        options: nested values
    """
    assert {"code": code, "count": count, "label": label, "options": options} == ARGUMENTS
    return RESULT


async def two_turns(task, chat):
    await chat.send(task.prompt)
    await chat.send("Sure?")


def parts(response, task, reasoning, content):
    return {f"{reasoning}|{content}": 1.0}


AGENT = {"name": "tool_agent", "tools": [f"{HERE}:lamp"]}
TOOLS = [signature.schema for signature in ToolAgent(tools=AGENT["tools"])._providers[0].signatures]


def reference(family, tokenizer, messages, tools=None, finished=False):
    if re.match(NEEDS_PARTS, family):
        messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    options = {"tools": tools, "add_generation_prompt": not finished, **tokenizer.template.variables}
    return tokenizer.hf_tokenizer.apply_chat_template(messages, tokenize=False, **options)


def assistant(content, reasoning=None, **fields):
    thoughts = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
    return {"role": "assistant", "content": content, **thoughts, **fields}


def written(family, tokenizer, message, tools=None):
    """Return what a model writes for `message`, through its stop token. None means that it cannot follow the prompt."""
    prompt = reference(family, tokenizer, [QUESTION], tools)
    text = reference(family, tokenizer, [QUESTION, message], tools, finished=True)
    if not text.startswith(prompt):
        return None
    stops = families.stop_tokens(family)
    turn = text.removeprefix(prompt) + stops[-1]  # GLM ends a turn with the next role's marker.
    return turn[: re.search("|".join(map(re.escape, stops)), turn).end()]


@functools.cache
def thinking_on(family):
    switches = {"enable_thinking": True} if "enable_thinking" in families.source(family) else {}
    return families.chat_tokenizer(family, **switches)


def test_the_second_turn_has_the_history_that_the_template_expects(family):
    tokenizer = thinking_on(family)
    message = assistant("Nine.", "Two nines.")
    response = written(family, tokenizer, message)
    for pattern, turn in WRITTEN_BY_HAND.items():
        if re.match(pattern, family):
            opening = re.search(r"(<think>\n?)?\Z", reference(family, tokenizer, [QUESTION]))[0]
            response, message = turn.removeprefix(opening), assistant(turn.rpartition("<")[0])
    first, second = records(tokenizer, f"{HERE}:two_turns", [response], reward=f"{HERE}:parts")
    history = [QUESTION, message, {"role": "user", "content": "Sure?"}]
    assert prompt_of(tokenizer, first) == reference(family, tokenizer, [QUESTION])
    assert prompt_of(tokenizer, second) == reference(family, tokenizer, history)
    assert tokenizer.decode(second.tokens[second.action_mask]) == response
    [part] = second.info["rewards"]
    assert part.removesuffix("<|END_RESPONSE|>") == ("Two nines.|Nine." if "Two nines." in response else "|Nine.")


def test_a_call_is_run_and_answered_or_the_template_is_refused(family):
    tokenizer = thinking_on(family)
    if re.match(NO_TOOLS, family):
        with pytest.raises(ConfigError, match=r"template (does not|cannot) show"):
            records(tokenizer, AGENT, ["unused"])
        return
    call = {"id": "c00001000", "type": "function", "function": {"name": "lamp", "arguments": ARGUMENTS}}
    message = assistant("", "This needs <tool_call> tags.", tool_calls=[call])
    if re.match(LEAVES_CALLS_OUT, family):
        keywords = ", ".join(f"{name}={value!r}" for name, value in ARGUMENTS.items())
        message = assistant(f"<|tool_call_start|>[lamp({keywords})]<|tool_call_end|>")
    if family.startswith("smollm3"):
        message = assistant(f"<tool_call>{json.dumps(call['function'])}</tool_call>")
    responses = [written(family, tokenizer, turn, TOOLS) for turn in (message, assistant("Lit.", "It is on."))]
    asking, answering = records(tokenizer, AGENT, responses)
    [noted] = asking.info["tool_calls"]
    assert (noted["name"], noted["arguments"], noted["error"]) == ("lamp", ARGUMENTS, None)
    content = RESULT if re.match(QUOTES_RESULTS, family) else json.dumps(RESULT)
    result = {"role": "tool", "name": "lamp", "tool_call_id": call["id"], "content": content}
    assert prompt_of(tokenizer, answering) == reference(family, tokenizer, [QUESTION, message, result], TOOLS)
    assert r"\"state" not in prompt_of(tokenizer, answering)
    assert "tool_calls" not in answering.info


@pytest.mark.parametrize(
    "family", [name for name in families.NAMES if not re.match(f"{NO_TOOLS}|{LEAVES_CALLS_OUT}", name)]
)
def test_a_malformed_call_is_answered_with_an_error(family):
    tokenizer = thinking_on(family)
    call = {"id": "c00001000", "type": "function", "function": {"name": "lamp", "arguments": {"label": "hall"}}}
    response = written(family, tokenizer, assistant("", "Hm.", tool_calls=[call]), TOOLS)
    broken = re.sub(r"hall.{0,2}?[^\w\s].", "hall", response, count=1, flags=re.DOTALL)  # The value is never closed.
    prompt = tokenizer.render([QUESTION], TOOLS)
    turn = broken.removesuffix(next((stop for stop in families.stop_tokens(family) if broken.endswith(stop)), ""))
    [parsed] = tokenizer.template.tool_syntax.extract(tokenizer.template.opening + turn, TOOLS)[1]
    assert parsed.error
    history = [QUESTION, assistant(turn), {"role": "tool", "content": "Error: broken"}]
    assert "Error: broken" in tokenizer.render(history, TOOLS).removeprefix(prompt)


def test_minicpms_cdata_may_hold_the_tags_of_a_call():
    code = "a < b\n</param></function>"
    response = f'<function name="lamp"><param name="code"><![CDATA[{code}]]></param></function>'
    _, [call] = thinking_on("minicpm5").template.tool_syntax.extract(response, TOOLS)
    assert (call.name, call.arguments) == ("lamp", {"code": code})


def test_a_prefilled_turn_is_continued(family, tokenizer):
    prompt = [QUESTION, assistant("Working slowly: ")]
    [record] = records(
        tokenizer, "single_turn", ["9" + families.stop_tokens(family)[-1]], prompt, reward=f"{HERE}:parts"
    )
    whole = reference(family, tokenizer, [QUESTION, assistant("Working slowly: 9")], finished=True)
    assert prompt_of(tokenizer, record) == whole.partition("slowly: 9")[0] + "slowly: "
    assert (record.response, record.info["rewards"]) == ("9", {"|Working slowly: 9": 1})


def test_a_prompt_that_is_already_rendered_is_not_rendered_again(family, tokenizer):
    prompt = reference(family, tokenizer, [QUESTION])
    later = [assistant("Nine."), {"role": "user", "content": "Sure?"}]
    rendered = {"role": "user", "content": prompt}
    assert tokenizer.render([rendered]) == prompt
    assert tokenizer.render([rendered, *later]) == reference(family, tokenizer, [QUESTION, *later])
