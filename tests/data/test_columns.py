"""Formats and layouts as users bring them."""

import csv
import json
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbook import RollbookError
from rollbook.config.schema import TaskSet
from rollbook.data import readers
from rollbook.data.dataset import TaskDataset
from rollbook.data.task_sampler import TaskSampler
from tests.records import read_tasks


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "S"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOL = {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}
ROWS = [{"question": 'a, "b";\nc é', "answer": "007"}, {"question": "d", "answer": "'+'"}]


@pytest.fixture
def read(tmp_path):
    def read(rows, purpose="rollouts", **keys):
        (tmp_path / "rows.json").write_text(json.dumps(rows if isinstance(rows, list) else [rows], indent=1))
        return read_tasks(tmp_path / "rows.json", purpose=purpose, **keys)

    return read


def as_csv(path, delimiter):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [[], ["Question", " ANSWER"], [], *(row.values() for row in ROWS)]
        )
    return path


def test_every_format_gives_the_same_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "JSON_CHUNK_CHARACTERS", 3)
    (tmp_path / "a.json").write_text("\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n") + "\n")
    (tmp_path / "lines.json").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "hub").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "hub/train.parquet")
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    sources = [tmp_path / "a.json", tmp_path / "lines.json", tmp_path / "hub/train.parquet"]
    sources += [
        as_csv(tmp_path / name, delimiter) for name, delimiter in (("a.csv", ","), ("b.CSV", ";"), ("c.tsv", "\t"))
    ]
    sources += [{"name": "huggingface", "path": str(tmp_path / "hub")}]
    sources += [{"name": "huggingface", "path": str(tmp_path / "saved"), "split": "test"}]
    for source in sources:
        assert [(task.prompt, task.answer) for task in read_tasks(source)] == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"prompt": "a"},\n{"prompt":\n oops}]', "a.json, line 4: Expecting value"),
        ("a.json", '[\n{"prompt": "a"},\n\n{"prompt": 3}]', "a.json, line 4: 'prompt' must be text"),
        ("a.json", '[\n{"prompt": "a"}\n', "line 3: Expecting ',' or ']'"),
        ("a.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: Expecting the file's end"),
        ("a.json", '[{"prompt": "a"},\n]', "line 2: Expecting '{'"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": ' + "1" * 5000 + "}]", "line 2: Exceeds the limit"),
        ("a.csv", "prompt,answer\na,1\n\n,2", "a.csv, line 4: 'prompt' must be text"),
        ("a.csv", "prompt,answer\na,1,2", "a.csv, line 2: it has 3 cells"),
        ("a.csv", 'prompt\n"[{""role"": ""user"""', "line 2: 'prompt' begins like a list of messages"),
        ("a.parquet", "PAR1", "as Parquet"),
        (
            "a.jsonl",
            '{"messages": [{"role": "narrator", "content": "a"}]}',
            "line 1: a message has the role 'narrator'",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(RollbookError, match=message):
        read_tasks(tmp_path / name)


SHARE_GPT = [("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "O"), ("gpt", "A")]
OPENAI_CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}],
}
WITH_A_CALL = [user("Q"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "O"}, assistant("A")]


@pytest.mark.parametrize(
    ("row", "conversation", "kind"),
    [
        ({"question": "Q", "answer": 7}, [user("Q"), assistant("7")], "plaintext"),
        ({"prompt": "Q", "completion": "A", "system": "S"}, [SYSTEM, user("Q"), assistant("A")], "plaintext"),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, [user("Q"), assistant("A")], "chatpair"),
        ({"messages": [SYSTEM, user("Q"), assistant("A")]}, [SYSTEM, user("Q"), assistant("A")], "messages"),
        ({"messages": repr([user("Q"), assistant("A")])}, [user("Q"), assistant("A")], "messages"),
        ({"instruction": "Q", "input": 0, "output": "A"}, [user("Q\n\n0"), assistant("A")], "plaintext"),
        (
            {"messages": [user("q"), assistant("a"), user("Q")], "response": {"from": "gpt", "value": "A"}},
            [user("q"), assistant("a", weight=0), user("Q"), assistant("A")],
            "chatpair",
        ),
        ({"messages": json.dumps([user("Q"), assistant("A")])}, [user("Q"), assistant("A")], "messages"),
        (
            {"instruction": "Q", "input": "I", "output": "A", "history": [["q", "a"]]},
            [user("q"), assistant("a", weight=0), user("Q\n\nI"), assistant("A")],
            "plaintext",
        ),
        (
            {"conversations": [{"from": role, "value": text} for role, text in SHARE_GPT], "tools": json.dumps([TOOL])},
            WITH_A_CALL,
            "messages",
        ),
        (
            {"messages": [user("Q"), OPENAI_CALL, *WITH_A_CALL[2:]], "tools": [{"type": "function", "function": TOOL}]},
            WITH_A_CALL,
            "messages",
        ),
    ],
)
def test_a_layout_serves_sft_and_rollouts_alike_and_is_reported(read, row, conversation, kind):
    [example], [task] = read(row, "sft"), read(row)
    assert example.prompt == conversation and f"1 row(s); {kind}, prompt in" in read(row, "sft").report
    prompt = [user(task.prompt)] if isinstance(task.prompt, str) else task.prompt
    assert [m["content"] for m in (*prompt, assistant(str(task.answer)))] == [m["content"] for m in conversation]
    assert example.tools == task.tools == [{"type": "function", "function": TOOL}] * ("tools" in row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"prompt": "Q", "chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")], "messages": []},
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": assistant("B"),
        },
    ],
)
def test_preference_layouts(read, row):
    [pair] = read(row, "preference")
    assert (pair.prompt, pair.answer) == ([user("Q")], [[assistant("A")], [assistant("B")]])


@pytest.mark.parametrize(
    ("row", "purpose", "message"),
    [
        ({"prompt": "Q", "response": "A", "output": "B"}, "sft", "response and output. Set tasks.response_key"),
        ({"prompt": "Q", "reply": "A"}, "sft", "Set tasks.response_key to one of: prompt, reply"),
        ({"prompt": "Q", "good": "A", "bad": "B"}, "preference", "Set tasks.chosen_key"),
        (
            {"chosen": [SYSTEM, user("Q"), assistant("A")], "rejected": [SYSTEM, user("R"), assistant("A")]},
            "preference",
            "one prompt",
        ),
        ({"prompt": "Q", "chosen": "A", "rejected": ""}, "preference", "'rejected' must be text"),
    ],
)
def test_a_layout_that_is_not_clear_names_the_key_to_set(read, row, purpose, message):
    with pytest.raises(RollbookError, match=message):
        read(row, purpose)


def test_verls_answer_is_found_and_any_nested_one_can_be_named(read):
    row = {"prompt": [user("Q")], "reward_model": {"ground_truth": "4"}, "extra_info": {"answer": "5"}}
    assert (read(row)[0].answer, read(row, answer_key="extra_info.answer")[0].answer) == ("4", "5")


def test_rows_with_different_tool_schemas_are_read_as_if_alone(tmp_path, read):
    other = {"name": "g", "parameters": {"properties": {"y": {"type": "string"}}}}
    rows = [{"messages": WITH_A_CALL, "tools": [TOOL]}, {"messages": [user("Q"), assistant("A")], "tools": [other]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    merged = read_tasks(tmp_path / "a.parquet", purpose="sft")
    assert [(task.prompt, task.tools) for task in merged] == [(task.prompt, task.tools) for task in read(rows, "sft")]


@pytest.mark.parametrize("name", ["big.jsonl", "big.json"])
def test_rows_are_kept_on_disk(tmp_path, name):
    lines = [json.dumps({"prompt": f"{number} " + "x" * 1000}) for number in range(20_000)]
    (tmp_path / name).write_text("\n".join(lines) if name == "big.jsonl" else f"[{','.join(lines)}]")
    tracemalloc.start()
    tasks = read_tasks(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 and tasks[-1].prompt.startswith("19999 ")


def seeds(name, count, weight=1):
    return TaskDataset(
        TaskSet(name=name, path={"name": "seeds", "count": count}, weight=weight), workflow="environment"
    )


def test_each_shuffled_epoch_has_every_row_once_in_an_order_that_follows_the_seed():
    def ids(seed, shuffle=True):
        return [TaskSampler([seeds("a", 9)], shuffle, seed).task(number)[1] for number in range(18)]

    assert sorted(ids(0)) == sorted(ids(0, False)) and ids(0) == ids(0) != ids(1)
    assert [group_id[:3] for group_id in ids(0)[:9]] != [group_id[:3] for group_id in ids(0)[9:]]


def test_sources_are_interleaved_by_weight():
    sampler = TaskSampler([seeds("a", 2, weight=3), seeds("b", 50)])
    assert [sampler.task(number)[1] for number in range(5)] == ["a:0:0", "a:1:0", "b:0:0", "a:0:1", "a:1:1"]
    drawn = [sampler.task(number)[1] for number in range(9_900, 10_300)]
    assert len(set(drawn)) == 400 and sum(group_id.startswith("b") for group_id in drawn) == 100


def test_a_row_runs_code_only_if_the_config_names_its_column(tmp_path):
    (tmp_path / "mine.py").write_text("open(__file__ + '.ran', 'w').close()\nasync def play(task, chat): ...")
    (path := tmp_path / "tasks.csv").write_text("prompt,Workflow\na,SingleTurn\nb,mine.py:play\n")

    def workflows(configured="environment", **keys):
        return [task.workflow for task in TaskDataset(TaskSet(name="train", path=path, **keys), workflow=configured)]

    with pytest.raises(RollbookError, match=r"line 3: its workflow .*mine.py:play is code.*tasks.workflow_key"):
        workflows()
    assert workflows(workflow_key=False) == [None, None]
    assert workflows(f"{tmp_path}/mine.py:play") == ["single_turn", None]
    assert not (tmp_path / "mine.py.ran").exists()
    assert workflows(workflow_key="workflow") == ["single_turn", f"{tmp_path}/mine.py:play"]
