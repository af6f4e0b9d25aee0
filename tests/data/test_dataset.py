import pytest

from rollbook import RollbookError
from tests.records import read_tasks

CLEAN = '{"question": "a\u2028é", "answer": "007"}\n{"question": "b", "answer": 7, "level": 2}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, **keys):
        (tmp_path / "tasks.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_tasks(tmp_path / "tasks.jsonl", **keys)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.rstrip(),
        CLEAN.replace("question", "Prompt").replace("answer", "ANSWER ", 1),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    tasks = read(content)
    assert [(t.id, t.prompt, t.answer) for t in tasks] == [("train:0", "a\u2028é", "007"), ("train:1", "b", 7)]
    assert tasks[1].row["level"] == 2


def test_columns_can_be_named_and_a_prompt_can_be_messages(read):
    [task] = read('{"chat": [{"role": "user", "content": "hi"}], "gold": 1}', prompt_key="chat", answer_key="gold")
    assert (task.prompt, task.answer) == ([{"role": "user", "content": "hi"}], 1)
    assert read('{"problem": "p", "solution": "long", "answer": "4"}')[0].answer == "4"


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("", {}, "holds no tasks"),
        (CLEAN + '\n{"question": "c"', {}, "line 4: Expecting"),
        (CLEAN + '{"answer": 1}', {}, "line 3: 'question' must be text"),
        ("[1]", {}, "line 1: Expecting '{' or ']'"),
        ("[" * 100_000, {}, "line 1"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        ('{"text": "a"}', {}, "Set tasks.prompt_key to one of: text"),
        ('{"prompt": "a", "question": "b"}', {}, "prompt and question. Set tasks.prompt_key"),
        (CLEAN, {"answer_key": "anser"}, "Did you mean 'answer'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_line_or_the_key_to_set(read, content, keys, message):
    with pytest.raises(RollbookError, match=message):
        read(content, **keys)


def test_gsm8k_needs_no_settings(samples):
    tasks = read_tasks(samples / "gsm8k/test.jsonl")
    assert (len(tasks), tasks[0].answer[-7:]) == (1319, "#### 18")


def test_an_empty_cell_is_empty_text_in_the_row_and_an_empty_column_is_no_prompt(tmp_path):
    (path := tmp_path / "tasks.csv").write_text("question,prompt,answer,notes,\n1+1,,2,,\n2+2,,4,hard,\n")
    tasks = read_tasks(path)
    assert [(task.prompt, task.row["notes"]) for task in tasks] == [("1+1", ""), ("2+2", "hard")]
