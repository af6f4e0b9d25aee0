"""Tokenizing SFT conversations, and the loss mask on their assistant turns."""

import pytest

from rollbook import RollbookError, Task
from rollbook.data.sft import tokenize_messages
from rollbook.policy.tokenizer import ChatTokenizer
from tests.data.test_columns import SYSTEM, TOOL, WITH_A_CALL, assistant, user
from tests.explorer import stage
from tests.policy import tiny_vlm
from tests.policy.test_vision import image, text

TURNS = [SYSTEM, user("so"), assistant("so"), user("and so"), assistant("<think>hm</think>so so")]
CONTENT = "'\\n' + message.content -"


def spans(tokenizer, record):
    edges = [
        index
        for index in range(1, len(record.tokens) + 1)
        if record.action_mask[index - 1] != (*record.action_mask, 0)[index]
    ]
    return [tokenizer.decode(record.tokens[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def encode(messages, template=stage.TEMPLATE, tools=()):
    tokenizer = ChatTokenizer(stage.tokenizer(template=template))
    records = tokenize_messages(tokenizer, messages, tools, max_tokens=9999)
    return [span for record in records for span in spans(tokenizer, record)]


def test_only_the_assistants_turns_are_trained_each_with_its_eos():
    assert encode(TURNS) == encode(TURNS, None) == ["so<|im_end|>", "<think>hm</think>so so<|im_end|>"]
    assert encode([user("a"), assistant("b", weight=0), user("c"), assistant("d"), user("e")]) == ["d<|im_end|>"]


def test_a_template_that_removes_earlier_thinking_or_opens_a_response_itself_gets_the_right_mask():
    forgetful = stage.TEMPLATE.replace(
        CONTENT, "'\\n' + (message.content if loop.last else message.content.split('</think>')[-1]) -"
    )
    opening = stage.TEMPLATE.replace("'<|im_start|>assistant\\n'", "'<|im_start|>assistant\\n<think>'")
    assert encode([*TURNS, user("more"), assistant("end")], forgetful) == [
        "so<|im_end|>",
        "<think>hm</think>so so<|im_end|>",
        "end<|im_end|>",
    ]
    assert encode(TURNS[:3], opening) == ["</think>so<|im_end|>"]


def test_a_tool_call_is_trained_and_its_result_is_not():
    tools = [{"type": "function", "function": TOOL}]
    call = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call><|im_end|>'
    assert encode(WITH_A_CALL, tools=tools) == [call, "A<|im_end|>"]
    with pytest.raises(RollbookError, match="leaves out the tool calls"):
        encode(WITH_A_CALL, stage.TEMPLATE.replace("message.tool_calls or []", "[]"), tools)


def test_one_question_gives_the_same_ids_for_sft_and_for_a_rollout(tmp_path):
    for policy, content in (
        (stage.policy(), "Well?"),
        (tiny_vlm.load(tiny_vlm.save("idefics3", tmp_path)), [image(0), text("a")]),
    ):
        [sampled] = stage.records("single_turn", ["so"], Task(prompt=[user(content)]), on=policy)
        [example] = tokenize_messages(policy.tokenizer, [user(content), assistant("so")], max_tokens=9999)
        assert (example.tokens.tolist(), example.action_mask.tolist()) == (
            sampled.tokens.tolist(),
            sampled.action_mask.tolist(),
        )
        assert example.inputs.keys() == sampled.inputs.keys() and policy.validate_record(example) is None


def test_a_template_that_ends_no_turn_with_an_eos_is_refused():
    with pytest.raises(RollbookError, match="never learn to stop"):
        encode(TURNS, stage.TEMPLATE.replace("<|im_end|>", "<pad>"))
