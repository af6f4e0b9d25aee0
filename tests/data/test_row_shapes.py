"""The quick check of a dataset gives what making a task of every row gives, and the workers need not repeat it."""

import gzip
import hashlib
import json
import random
import sys

import pytest

from rollbook import RollbookError
from rollbook.answers.reference import check_reference, read_reference
from rollbook.config.schema import TaskSet
from rollbook.data import readers
from rollbook.data.dataset import TaskDataset
from rollbook.data.row_shapes import RowShapes
from rollbook.data.task_sampler import DatasetLoader

USER, ASSISTANT = {"role": "user", "content": "q"}, {"role": "assistant", "content": "4"}
LAYOUTS = [
    ("rollouts", {"Question": "q", "answer": "4"}, {}),
    ("rollouts", {"instruction": "q", "input": "x", "label": 4}, {}),
    ("rollouts", {"prompt": [USER], "reward_model": {"ground_truth": "4"}}, {}),
    ("rollouts", {"messages": [USER, ASSISTANT]}, {}),
    ("rollouts", {"context": "c", "ask": "q", "answer": 4}, {"prompt_template": "{context} {ask}"}),
    ("sft", {"prompt": "q", "completion": "a", "label": True}, {}),
    ("sft", {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, {}),
    ("preference", {"prompt": "q", "chosen": "a", "rejected": "b"}, {}),
    ("preference", {"chosen": [USER, ASSISTANT], "rejected": [USER, ASSISTANT | {"content": "5"}]}, {}),
]
VALUES = [
    *("other", "7", "", " ", "n/a", "1/0", "see <image>", "<think>a</think>b", '[{"role": "user"', "tool_agent"),
    *(json.dumps([USER]), "assistant", "tool", None, 0, 1.5, True, False, [], [USER], [["a", "b"]], [{"name": "f"}]),
]
EXTRA_COLUMNS = ["system", "tools", "functions", "images", "video", "history", "workflow", "input", "ANSWER", "note"]


def changed(value, rng):
    """Replace one value somewhere in a row."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = changed(value[key], rng)
    return copy


def outcome(path, purpose, keys):
    try:
        dataset = TaskDataset(TaskSet(name="a", path=path, **keys), purpose, uses_math_reward=purpose == "rollouts")
    except RollbookError as error:
        return str(error)
    return dataset.fingerprint, dataset.sample_rows, dataset.row_workflows, list(dataset)


@pytest.mark.parametrize(("purpose", "row", "keys"), LAYOUTS)
def test_the_check_agrees_with_making_a_task_of_every_row(purpose, row, keys, tmp_path, monkeypatch):
    rng, path, refusals = random.Random(0), tmp_path / "tasks.jsonl", 0
    for _ in range(120):
        first = row | ({rng.choice(EXTRA_COLUMNS): rng.choice([None, *VALUES])} if rng.random() < 0.4 else {})
        rows = [first, first, changed(first, rng)]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        quick = outcome(path, purpose, keys)
        with monkeypatch.context() as patch:
            patch.setattr(RowShapes, "shape", lambda *_: None)
            assert quick == outcome(path, purpose, keys), rows
        refusals += isinstance(quick, str) and "line 3" in quick
    assert 10 < refusals < 110


def test_rows_of_one_shape_are_made_into_one_task_and_keep_the_released_fingerprint(tmp_path, monkeypatch):
    rows = [{"question": f"é {n} < {n}?", "answer": n / 4, "id": [n, None, float("nan")]} for n in range(1, 50)]
    (path := tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    made, make_task = [], TaskDataset._make_task
    monkeypatch.setattr(TaskDataset, "_make_task", lambda *arguments: made.append(1) or make_task(*arguments))
    dataset = TaskDataset(TaskSet(name="a", path=path), uses_math_reward=True)
    digest = hashlib.sha256("".join(map(json.dumps, rows)).encode()).hexdigest()
    assert (len(made), dataset.fingerprint) == (1, f"49 tasks with digest {digest[:12]}")


def test_the_quick_check_of_an_answer_refuses_what_reading_it_refuses():
    def refuses(check, answer):
        try:
            check(answer)
        except ValueError:
            return True
        return False

    rng = random.Random(0)
    pieces = ["So <<1+2=3>>3.", "\n#### ", "\n#### 12", "7", "-0.5", "/0", "<think>", r"\boxed{}", "Answer: ", "nan"]
    answers = [float("nan"), 10**400, *("".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(1500))]
    assert [answer for answer in answers if refuses(check_reference, answer) != refuses(read_reference, answer)] == []


def test_a_worker_gets_the_checked_tasks_without_reading_the_file(tmp_path):
    (path := tmp_path / "tasks.csv").write_text("question;answer;workflow\nHalf?;0,5;\nTwo?;2;single_turn\n")
    arguments, launcher = (TaskSet(name="a", path=path), "rollouts", "tool_agent", True), DatasetLoader()
    checked = launcher.load(*arguments)
    path.unlink()
    assert launcher.load(*arguments) is checked
    with launcher.hand_over(tmp_path / "checked"):
        loaded = DatasetLoader(tmp_path / "checked").load(*arguments)
        with pytest.raises(RollbookError, match="Cannot read"):  # Other settings need another check.
            DatasetLoader(tmp_path / "checked").load(*arguments[:3], False)
    assert list(tmp_path.iterdir()) == []
    assert list(loaded) == list(checked) and loaded[0].answer == "0.5"
    for name in ("fingerprint", "report", "sample_rows", "row_workflows"):
        assert getattr(loaded, name) == getattr(checked, name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"question": "a, b", "answer": "1"}\n'),
        ("a.json", '[{"question": "a, b", "answer": "1"}]'),
        ("a.csv", '\ufeffquestion,answer\r\n"a, b",1\r\n'),
        ("a.tsv", "question\tanswer\na, b\t1\n"),
    ],
)
def test_a_gzip_file_is_read_with_a_progress_bar_and_a_cut_one_is_refused(name, text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(readers, "PROGRESS_BYTES", 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    (path := tmp_path / f"{name}.gz").write_bytes(packed := gzip.compress(text.encode()))
    assert [row for _, row in readers.read_rows(path)] == [{"question": "a, b", "answer": "1"}]
    assert f"Checking {path.name}" in capsys.readouterr().err
    for damaged in (packed[:-9], text.encode()):
        path.write_bytes(damaged)
        with pytest.raises(RollbookError, match="Cannot unpack"):
            list(readers.read_rows(path))
    (tmp_path / name).write_bytes(packed)
    with pytest.raises(RollbookError, match="gzip"):
        list(readers.read_rows(tmp_path / name))
