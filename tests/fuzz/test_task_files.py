"""An answer in a CSV file keeps its sign, however a spreadsheet writes it, or the file is refused."""

import csv

import pytest

from rollbook.config.schema import TaskSet
from rollbook.data.dataset import TaskDataset
from rollbook.errors import ConfigError
from rollbook.explorer.rewards import math


def task_with(folder, answer):
    """Return the task of a file's second row. Rows after the first are checked in a quicker way."""
    with (path := folder / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), ("How much?", "1"), ("How much?", answer)])
    return TaskDataset(TaskSet(name="train", path=path), uses_math_reward=True)[1]


@pytest.mark.parametrize(
    ("answer", "negative"), [("(7)", "-7"), ("(7.50) ", "-7.50"), ("(1,500.00)", "-1,500.00"), ("7-", "-7")]
)
def test_an_answer_whose_sign_is_ambiguous_is_refused(tmp_path, answer, negative):
    with pytest.raises(ConfigError, match=f"line 3: .* Write {negative} if it is"):
        task_with(tmp_path, answer)


@pytest.mark.parametrize(
    ("answer", "response"), [("($7.00)", "-7"), ("(1,500)", "(1, 500)"), (r"\boxed{(7)}", "7"), (r"\boxed{2-}", "2-")]
)
def test_an_answer_whose_sign_is_clear_is_read(tmp_path, answer, response):
    assert math(rf"\boxed{{{response}}}", task_with(tmp_path, answer)) == 1
