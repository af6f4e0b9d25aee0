"""Text that is far too long for the model is never tokenized whole, because a tokenizer aborts when out of memory."""

import pytest

from rollbook import Task
from rollbook.data.sft import tokenize_example
from rollbook.policy.tokenizer import ChatTokenizer
from tests.explorer import stage

SIZES = [2**20, 20 * 2**20]


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths, tokenizer = [], type(stage.tokenizer())
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda *args, **kw: lengths.append(len(args[1])) or encode(*args, **kw))
    return lengths


async def reads_a_file(task, chat):
    await chat.send("Read the file.")
    await chat.send([{"role": "tool", "content": task.prompt}])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("workflow", ["single_turn", f"{__name__}:reads_a_file"])
def test_a_huge_prompt_or_tool_result_ends_its_episode_as_too_long(workflow, size, tokenized):
    last = stage.records(workflow, ["ok"], Task(id="t", prompt="a" * size + "z"))[-1]
    assert (last.truncate_status, last.stop_reason) == ("prompt_truncated", "max_model_len")
    assert f"[{size + 1 - 2**17:,} characters omitted]" in last.prompt
    assert last.prompt.endswith("az")
    assert sum(tokenized) < 2**18


@pytest.mark.parametrize("size", SIZES)
def test_a_huge_sft_row_is_marked_as_truncated(size, tokenized):
    messages = [{"role": "user", "content": "Write."}, {"role": "assistant", "content": "a" * size}]
    [record] = tokenize_example(Task(id="t", prompt=messages), "g", ChatTokenizer(stage.tokenizer()), 8192).experiences
    assert (record.truncate_status, record.stop_reason) == ("response_truncated", "max_model_len")
    assert not record.action_mask.any()
    assert sum(tokenized) < 2**18


def test_a_long_text_of_long_tokens_still_fits():
    token = "<" + "x" * 97 + ">"
    tokenizer = ChatTokenizer(stage.tokenizer(token))
    assert tokenizer.overflow_prefix(token * 3000, 3000) is None
    assert tokenizer.overflow_prefix(token * 3000, 1000) is not None
