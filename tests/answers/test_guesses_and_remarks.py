"""Responses that hedge, break off or add remarks, and notations that spreadsheets and physics answers use."""

import pytest

from rollbook import Task
from rollbook.explorer.rewards import math


def scores(response, answers, prompt=None):
    return [math(response, Task(prompt=prompt, answer=answer)) for answer in answers]


@pytest.mark.parametrize(
    "response",
    [
        "Answer: 39\nAnswer: 40\nAnswer: 41",
        "#### 39\n#### 40\n#### 41",
        "<answer>39</answer><answer>40</answer><answer>41</answer>",
        "The answer is 39. The answer is 40. The answer is 41.",
        "1. \\boxed{39}\n2. \\boxed{40}\n3. \\boxed{41}",
        "- \\boxed{40}\n- \\boxed{41}",
        "Answer:\n41\n40\n39",
        r"40 or \boxed{41}",
        r"39, 40, \boxed{41}",
        r"\boxed{41}, 40, 39",
        r"\boxed{40} (or maybe \boxed{41})",
        r"\boxed{40}. Alternatively, \boxed{41}.",
        "The answer is 41. It might also be 40.",
        "The answer is 41 or forty.",
        # ranges, bounds and parts of a larger value
        "She has 40 to 41 apples.",
        "The answer is at least 41.",
        "The answer is half of 41.",
        "The answer is the square root of 41.",
        "The answer is 41 divided by 40.",
        "The answer is 41 Million.",
        "The answer is 41 hundredths.",
        # denied, supposed, abandoned or unfinished
        "It cannot be 41.",
        "I don't think the answer is 41.",
        "Suppose the answer is 41. Then we get a contradiction.",
        "Answer: 41\n\nHmm, that doesn't seem right.",
        "\\boxed{41}\n\nWait, I misread the problem.",
        "First, she has 41 apples. Next, we need to",
    ],
)
def test_a_response_that_commits_to_no_value_is_not_paid(response):
    assert scores(response, ["41", "40"]) == [0, 0]


@pytest.mark.parametrize(
    "response", [r"\boxed{B} or A", r"A or \boxed{B}", "Answer: B\nA\nC", "A\nB", r"\boxed{yes} or no", "Yes, and no."]
)
def test_guesses_among_choices_are_not_paid(response):
    assert scores(response, ["A", "B", "yes", "no"]) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    "response",
    [
        "**Final Answer:**\n- April: 40\n- May: 1\n- **Total: 41**",
        "Answer - 41",
        "Answer: 41 (40 + 1)",
        "Answer: <b>41</b>",
        "The answer is ~~40~~ 41.",
        "The answer is _41_ \N{SMILING FACE WITH SMILING EYES}",
        "The answer is 41 \N{EM DASH} one more than 40.",
        r"\[ x = 41 \tag{40} \]",
        r"So $x = 41$. $\blacksquare$",
        r"\boxed{\Large \text{B. } 41}",
        r"When the side is 40, $\boxed{41}$ is the length.",
        "It rose from 40 to 41.",
        "She needs at least 41 boxes.",
        r"\boxed{40}. Ignore that; the total is 41.",
        r"\boxed{41}. Is there another solution? No.",
        r"\boxed{41}. If you got 40, that is incorrect.",
        r"\boxed{41}. The answer is rounded to 40 decimal places.",
        r"\boxed{41}. The answer is an odd number.",
        r"\boxed{41}. The correct answer is (B).",
        "```python\nanswer = 40\nprint(answer + 1)\n```\nSo there are 41.",
    ],
)
def test_remarks_and_decoration_leave_the_answer_standing(response):
    assert scores(response, ["41", "40"]) == [1, 0]


def test_a_bound_answers_a_question_that_asks_for_one():
    assert scores("Answer: at least 41", ["41"], "What is the minimum number of boxes?") == [1]


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"\boxed{\frac13} \quad \text{or} \quad \boxed{0.333}", "1/3", "0.3"),
        (r"The answer is $\boxed{\frac13}$ (or 0.333).", "1/3", "0.3"),
        ("Answer: 1/3 (≈ 0.333)", "1/3", "0.3"),
        (r"\boxed{\frac13 = 0.33}", "1/3", "0.3"),
        (r"\boxed{\begin{cases} x=1 \\ y=2 \end{cases}}", "x=1, y=2", "x=2, y=1"),
        (r"\boxed{\frac12\begin{pmatrix}2&0\\0&4\end{pmatrix}}", "((1,0),(0,2))", "((2,0),(0,4))"),
        (r"\boxed{12 \text{ A}}", "12", "12 mA"),
        (r"\boxed{12 \frac{\text{m}}{\text{s}}}", "12", "13"),
        (r"\boxed{41^{\text{st}}}", "41", "40"),
        (r"\boxed{∛2}", "2^{1/3}", r"\sqrt2"),
        (r"\boxed{1234567}", "1.234.567", "1.234"),
        (r"\boxed{1234.5}", "1 234,5", "1 234,6"),
        (r"\boxed{0.0015}", "1,5E-03", "1,5E-04"),
        (r"\boxed{12.5}", "12,5 %", "12,6 %"),
        (r"\boxed{-47}", "($47.00)", "(47)"),
        (r"\boxed{47}", "Rs. 47", "USD 48"),
        (r"\boxed{2, 1}", "['1', '2']", "['1']"),
    ],
)
def test_other_notations_are_compared_whole(response, right, wrong):
    assert scores(response, [right, wrong]) == [1, 0]


def test_a_decimal_that_is_no_rounding_of_the_fraction_is_a_second_guess():
    assert scores(r"\boxed{\frac13} or \boxed{0.35}", ["1/3", "0.35"]) == [0, 0]


@pytest.mark.parametrize("answer", ["#CALC!", "#WERT!", "Err:502", "(null)", "[nan]", "['']", '{"value": 1}'])
def test_an_error_value_or_a_serialized_object_is_refused(answer):
    with pytest.raises(ValueError, match="answer"):
        math("1", Task(answer=answer))


@pytest.mark.parametrize(
    ("response", "final", "other"),
    [
        (r"A common mistake is \boxed{72}. She has 70 clips.", "70", "72"),
        (r"A quick sum gives \boxed{72}. The correct total is 70.", "70", "72"),
        ("The answer is 72; 48 came from April.", "72", "48"),
        ("So it is \\boxed{72}.\n\n#### Good luck", "72", "70"),
        (r"\boxed{12\text{-year-old}}", "12", "13"),
        ("Answer: 1_000", "1000", "1"),
    ],
)
def test_the_final_value_is_paid_and_the_other_one_is_not(response, final, other):
    assert [math(response, Task(answer=answer)) for answer in (final, other)] == [1, 0]
