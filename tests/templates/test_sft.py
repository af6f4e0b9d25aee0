"""On every template, a written turn is trained in the context that it has in use, with all that it says, once."""

import itertools
import json
import re

import numpy as np
import pytest

from rollbook import RollbookError, Task
from rollbook.data.sft import tokenize_example, tokenize_messages
from rollbook.data.transcripts import transcripts_of
from rollbook.experience import episode_positions
from rollbook.policy.thinking import THINK_TAGS
from rollbook.trainer.algorithms.sft_dpo import DPO, SFT
from tests.data.test_columns import assistant, user
from tests.templates import families

SCHEMA = {"type": "object", "properties": {"room": {"type": "string", "description": "Which."}}, "required": ["room"]}
TOOLS = [{"type": "function", "function": {"name": "lamp_on", "description": "Light a room.", "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "lamp_on", "arguments": {"room": "Cellar"}}}
WORDS = re.compile(r"Question\d|Answer\d|Thought\d|Cellar|Result")


def trained_turns(tokenizer, messages, tools=()):
    """Return the context and the text of each run of trained tokens."""
    turns = []
    for record in tokenize_messages(tokenizer, messages, tools, max_tokens=2**16):
        position = 0
        for is_trained, run in itertools.groupby(record.action_mask):
            end = position + len(list(run))
            if is_trained:
                assert record.tokens[end - 1] in tokenizer.eos_ids
                turns.append(
                    (tokenizer.decode(record.tokens[:position]), tokenizer.decode(record.tokens[position:end]))
                )
            position = end
    return turns


def test_plain_turns_are_trained_after_the_prompts_of_use(tokenizer):
    messages = [user("Question1"), assistant("Answer1"), user("Question2"), assistant("Answer2")]
    turns = trained_turns(tokenizer, messages)
    assert [context for context, _ in turns] == [tokenizer.render(messages[:1]), tokenizer.render(messages[:3])]
    assert [WORDS.findall(text) for _, text in turns] == [["Answer1"], ["Answer2"]]
    if tokenizer.template.opening:
        assert all(text.count(tokenizer.template.thinking.close) == 1 for _, text in turns)


def test_reasoning_is_trained_as_reasoning_whether_inline_or_in_a_field(tokenizer):
    first, second = (
        assistant("<think>\nThought1\n</think>\n\nAnswer1"),
        assistant("Answer2", reasoning_content="Thought2"),
    )
    turns = trained_turns(tokenizer, [user("Question1"), first, user("Question2"), second])
    assert [WORDS.findall(text) for _, text in turns] == [["Thought1", "Answer1"], ["Thought2", "Answer2"]]

    template, syntax = tokenizer.template, tokenizer.template.thinking
    in_use = first if syntax is THINK_TAGS else assistant("Answer1", reasoning_content="Thought1")
    history = [user("Question1"), in_use, user("Question2")]
    if syntax and not syntax.headers and syntax.close in template.generation_prompt:
        template = template.with_variables(enable_thinking=True, thinking=True)
    assert [context for context, _ in turns] == [template.render(history[:1]), template.render(history)]
    for number, (_, text) in enumerate(turns if syntax else (), 1):
        reasoning, content = syntax.split(template.opening + text)
        assert reasoning.strip() == f"Thought{number}" and content.strip().startswith(f"Answer{number}")


def test_a_tool_conversation_is_trained_or_refused_for_what_the_template_lacks(tokenizer):
    call = assistant("", tool_calls=[CALL], reasoning_content="Thought1")
    messages = [user("Question1"), call, {"role": "tool", "content": "Result"}, assistant("Answer2")]
    try:
        turns = trained_turns(tokenizer, messages, TOOLS)
    except RollbookError as error:
        if "leaves out the reasoning" in str(error):
            assert not tokenizer.template.thinking and "Thought1" not in tokenizer.render(messages[:2], TOOLS, True)
        elif "leaves out the tool calls" in str(error):
            assert "Cellar" not in tokenizer.render(messages[:2], TOOLS, finished=True)
        else:
            with pytest.raises(RollbookError, match=re.escape(str(error))):
                tokenizer.check_tools(TOOLS)
        return
    assert [WORDS.findall(text) for _, text in turns] == [["Thought1", "Cellar"], ["Answer2"]]
    assert turns[1][0] == tokenizer.render(messages[:3], TOOLS)


def test_a_prefill_is_context_and_the_rest_of_its_turn_is_trained(tokenizer):
    prompt = [user("Question1"), assistant("Answer1 and", prefix=True)]
    [(context, text)] = trained_turns(tokenizer, [*prompt, assistant(" Answer2")])
    assert context == tokenizer.render_prompt(prompt) and text.startswith(" Answer2")


@pytest.mark.parametrize(
    ("family", "record_count", "texts"),
    [
        ("qwen2_5", 1, ["<think>\nT\n</think>\n\nA<|im_end|>", "B<|im_end|>"]),
        ("qwen3", 2, ["<think>\nT\n</think>\n\nA<|im_end|>", "<think>\n\n</think>\n\nB<|im_end|>"]),
        ("qwen3_8", 1, ["T\n</think>\n\nA<|im_end|>", "\n</think>\n\nB<|im_end|>"]),
        ("deepseek_r1_distill", 2, ["T\n</think>\n\nA<｜end▁of▁sentence｜>", "\n</think>\n\nB<｜end▁of▁sentence｜>"]),  # noqa: RUF001
        ("glm4moe", 2, ["\n<think>T</think>\nA<|user|>", "\n<think></think>\nB<|user|>"]),
    ],
)
def test_the_exact_text_of_well_known_families(family, tokenizer, record_count, texts):
    messages = [user("a"), assistant("A", reasoning_content="T"), user("b"), assistant("B")]
    assert [text for _, text in trained_turns(tokenizer, messages)] == texts
    records = tokenize_messages(tokenizer, messages, max_tokens=2**16, episode_id="e")
    assert [(record.episode_id, record.turn) for record in records] == [("e", turn) for turn in range(record_count)]


def test_what_cannot_be_trained_is_refused_with_its_cause():
    with pytest.raises(RollbookError, match=r"chat_template_kwargs\.enable_thinking turns thinking off"):
        tokenizer = families.chat_tokenizer("qwen3", enable_thinking=False)
        trained_turns(tokenizer, [user("a"), assistant("A", reasoning_content="T")])
    with pytest.raises(RollbookError, match="leaves out the text beside a tool call"):
        trained_turns(families.chat_tokenizer("llama3_1"), [user("a"), assistant("Wait.", tool_calls=[CALL])], TOOLS)


def test_a_pair_of_several_records_is_weighed_as_two_episodes():
    chosen, rejected = [assistant("A", reasoning_content="T"), user("b"), assistant("B")], [assistant("C")]
    pair = tokenize_example(
        Task(prompt=[user("a")], answer=[chosen, rejected]), "g", families.chat_tokenizer("qwen3"), 99
    )
    assert episode_positions(pair.experiences) == [[0, 1], [2]] and DPO().advantages(pair) == [1, 1, -1]
    lengths = [record.action_mask.sum() for record in pair.experiences]
    shares = np.multiply(SFT(aggregate="episode_mean").weights([pair]), lengths)
    assert [shares[:2].sum(), shares[2]] == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_8"])
def test_a_written_conversation_is_exported_as_it_was_read(tokenizer):
    messages = [
        *[user("Question1"), assistant("Answer1") | {"weight": 0}, user("Question2")],
        assistant("") | {"tool_calls": [CALL], "reasoning_content": "Thought2"},
        {"role": "tool", "content": "Result"},
        *[assistant("Answer2") | {"reasoning_content": "Thought3"}, user("Question3"), assistant("Answer3")],
    ]
    [transcript] = transcripts_of(tokenize_messages(tokenizer, messages, TOOLS, max_tokens=9999))
    assert (transcript.weighted_messages(), transcript.tools) == (messages, TOOLS)


@pytest.mark.parametrize("family", ["qwen3", "gptoss"])
def test_a_response_that_was_cut_off_inside_its_thinking_is_not_trained(tokenizer):
    task = Task(id="t", prompt=[user("Question1"), assistant("<think>\nThought1, and th")])
    [record] = tokenize_example(task, "g", tokenizer, 9999).experiences
    assert "ends inside its thinking" in record.info["error"]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_8", "gptoss"])
def test_a_response_closes_the_thinking_that_its_prefill_left_open(tokenizer):
    prefill = assistant("", reasoning_content="Thought1", prefix=True)
    [(context, text)] = trained_turns(tokenizer, [user("Question1"), prefill, assistant("Answer1")])
    [whole] = trained_turns(tokenizer, [user("Question1"), assistant("Answer1", reasoning_content="Thought1")])
    assert context.endswith("Thought1") and context + text == "".join(whole)


@pytest.mark.parametrize("family", ["qwen3", "llama3_1"])
@pytest.mark.parametrize("result", [{"room": "é"}, [{"lit": True}], 0])
def test_a_result_and_a_schema_may_be_json_values_or_json_text(tokenizer, result):
    def turns(content, tools):
        calling = assistant("", tool_calls=[CALL])
        return trained_turns(
            tokenizer, [user("a"), calling, {"role": "tool", "content": content}, assistant("b")], tools
        )

    assert turns(result, TOOLS) == turns(json.dumps(result, ensure_ascii=False), [json.dumps(TOOLS[0])])
