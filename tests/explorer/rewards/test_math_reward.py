import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollbook import Task
from rollbook.explorer.rewards import math


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("12", "5 + 7 = 12", "5 + 7 = 13"),
        (12, "The answer is 12.", "I do not know."),
        (0, "0", ""),
        (1e-05, "0.00001", "1"),
        ("-3", "It is -3.", "It is 3."),
        ("Half of 36 is 18.\n#### 18", "She makes $18 a day.", "She makes $36 a day."),
        ("18", "First \\(3 + 4 = 7\\).\n#### 18", "First 18 eggs.\n#### 7"),
        ("18", "#### Step 1\nSo there are 18", "#### 18 ways to start\nSo there are 7"),
        ("#### 1,234,567", "1234567", "234"),
        ("1234", "That is 1,234 apples.", "That is 1,243 apples."),
        ("1,000.5", "\\boxed{1000.5}", "\\boxed{1}"),
        ("\\frac{1}{2}", "so \\boxed{0.5}", "so \\boxed{\\frac{1}{3}}"),
        ("Adding gives $\\boxed{x^2+1}$ at last.", "\\boxed{1 + x^2}", "\\boxed{x^2}"),
        ("2\\sqrt{2}", "$\\sqrt{8}$", "$2$"),
    ],
)
def test_answers_are_compared_by_value(answer, right, wrong):
    assert (math(right, Task(answer=answer)), math(wrong, Task(answer=answer))) == (1.0, 0.0)


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: math(f"It is {n}", Task(answer=5)), range(16))) == [n == 5 for n in range(16)]


def test_a_task_without_an_answer_is_an_error_and_not_a_zero():
    with pytest.raises(ValueError, match="answer_key"):
        math("1", Task())


def test_it_agrees_with_the_publishers_labels_on_gsm8k(samples):
    rows = [json.loads(line) for line in (samples / "gsm8k/model_solutions.jsonl").read_text().splitlines()]
    agreements = [
        math(attempt["solution"], Task(answer=row["ground_truth"].replace("\nA: ", "\n#### "))) == attempt["is_correct"]
        for row in rows
        for attempt in row.values()
        if isinstance(attempt, dict)
    ]
    assert len(agreements) == 800
    assert sum(agreements) >= 0.99 * 800
