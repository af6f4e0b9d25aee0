"""The conventions of other trainers' data, and prompts that are built from several columns."""

import json

import pytest

from rollbook import RollbookError
from tests.data.test_columns import CALL, assistant, read, user
from tests.records import read_tasks

__all__ = ["read"]


def weights(task):
    return [message.get("weight", 1) for message in task.prompt if message["role"] == "assistant"]


@pytest.mark.parametrize("mark", [{"loss": False}, {"train": "false"}, {"loss_mask": 0}, {"loss_weight": 0.0}])
def test_a_turn_that_is_marked_is_not_trained(read, mark):
    turns = [user("q"), assistant("a", **mark), user("Q"), assistant("A", **dict.fromkeys(mark, 1))]
    assert weights(read({"messages": turns}, "sft")[0]) == [0, 1]


@pytest.mark.parametrize(
    ("row", "labels", "expected"),
    [
        ({"messages": [user("Q"), assistant("A")]}, (True, False), [1, 0]),
        ({"prompt": "Q", "completion": "A"}, ("TRUE", "FALSE"), [1, 0]),
        ({"prompt": "Q", "completion": "A"}, (1, 0), [1, 0]),
        ({"prompt": "Q", "completion": "A"}, (2, 0), [1, 1]),
        ({"question": "Is it so?"}, (True, False), [1, 1]),
    ],
)
def test_only_a_kto_label_keeps_a_row_from_training(read, row, labels, expected):
    tasks = read([row | {"label": label} for label in labels], "sft")
    assert [weight for task in tasks for weight in weights(task)] == expected
    assert ("is false are not trained" in tasks.report) == (0 in expected)


def test_ms_swifts_text_and_calls_make_one_turn(read):
    call = {"role": "tool_call", "content": json.dumps(CALL["function"])}
    [task] = read(
        {"messages": [user("Q"), assistant("Wait."), call, call, {"role": "tool_response", "content": "O"}]}, "sft"
    )
    assert task.prompt[1:] == [assistant("Wait.", tool_calls=[CALL, CALL]), {"role": "tool", "content": "O"}]


def test_parts_may_hold_their_value(read):
    values = {"reasoning": "T", "text": "A", "tool_call": json.dumps(CALL["function"])}
    parts = [{"type": kind, "value": value} for kind, value in values.items()]
    [task] = read({"messages": [user("Q"), assistant(parts)]}, "sft")
    assert task.prompt[1] == assistant([{"type": "text", "text": "A"}], tool_calls=[CALL], reasoning_content="T")


def test_only_a_prompt_column_ends_in_a_prefill(read):
    turns = [user("Q"), assistant("So")]
    assert read({"prompt": turns, "answer": 1})[0].prompt == turns
    assert read({"messages": turns, "answer": 1})[0].prompt == turns[:1]
    assert read({"prompt": turns, "completion": " A"}, "sft")[0].prompt[1]["prefix"]


@pytest.mark.parametrize("marker", ["<image>", "<image 1>", "<audio>", "<video>", "<|image_2|>"])
def test_a_marker_without_media_is_refused(read, marker):
    with pytest.raises(RollbookError, match=r"line 2: the prompt has the marker"):
        read({"prompt": f"What is {marker}?"})
    assert len(read([{"prompt": f"What is `{marker}`?"}, {"prompt": "Fix <audio>a</audio>."}])) == 2


def test_a_prompt_template_joins_columns(read, tmp_path):
    row = {"Question": "Q {x}", "choices": ["a", "b"], "info": {"level": 2}, "answer": "a"}
    [task] = read(row, prompt_template="{question} {info.level}\n{choices}\n{choices[1]} \\boxed{} {{x}}")
    assert (task.prompt, task.answer) == ("Q {x} 2\na\nb\nb \\boxed{} {x}", "a")
    assert read(row, "sft", prompt_template="{question}!")[0].prompt == [user("Q {x}!"), assistant("a")]
    (tmp_path / "a.csv").write_text("question,context\nQ,\nR,C\n")
    assert [task.prompt for task in read_tasks(tmp_path / "a.csv", prompt_template="{context}{question}")] == [
        "Q",
        "CR",
    ]
    with pytest.raises(RollbookError, match=r"no column 'qestion'.*Did you mean"):
        read(row, prompt_template="{qestion}")
    with pytest.raises(RollbookError, match=r"no value for \{choices\}"):
        read([row, {"Question": "Q"}], prompt_template="{question}{choices}")
