"""The `code` reward finds the program in a response, and gives a score to any text, in its real sandbox."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollbook import Task
from rollbook.explorer.rewards.code_reward import Code, _find_program
from tests.fuzz.strategies import ODD_CHARACTERS, edited, examples, joined

prose = joined([*ODD_CHARACTERS, "Here it is:", "`double` ", "`` ", " ", "python"])
bodies = joined([*ODD_CHARACTERS, "    return 2 * x", "# `` ", "print('```')", "\n\n"])
other_blocks = st.sampled_from(["", "```\n4\n```\n", "```python\nprint(double(2))\n```\n", "```sh\npython a.py\n```\n"])


@given(prose, other_blocks, st.sampled_from(["python", "Python3", "py title=a.py"]), bodies, other_blocks, prose)
def test_the_program_is_found_unchanged_among_prose_and_other_blocks(intro, before, label, body, after, outro):
    program = f"def double(x):\n{body}\n"
    response = f"{intro}\n{before}```{label}\n{program}```\n{after}{outro}"
    assert _find_program(response, [r"\bdef double\b"]) == program


FUNCTION = "```python\ndef double(x):\n    return 2 * x\n```"
SCRIPT = "```python\nprint(2 * int(input()))\n```"
TASKS = {
    FUNCTION: Task(row={"test_list": ["assert double(2) == 4"]}),
    SCRIPT: Task(row={"input_output": {"inputs": ["2\n"], "outputs": ["4\n"]}}),
}
INSERTIONS = [*ODD_CHARACTERS, "```", "<think>", "</think>", "(" * 300, "-" * 3000, "9" * 5000, "# coding: x\n"]


@pytest.fixture(scope="module")
def reward():
    return Code()


@pytest.mark.parametrize("solution", TASKS, ids=["function", "script"])
def test_the_solutions_are_right_until_they_are_edited(reward, solution):
    assert reward(solution, TASKS[solution]) == 1


@examples(0.1)
@given(st.sampled_from(list(TASKS)).flatmap(lambda text: st.tuples(st.just(text), edited(text, INSERTIONS))))
@example((SCRIPT, "print('\ud800')\0"))
def test_any_response_gets_a_score(reward, case):
    solution, response = case
    assert reward(response, TASKS[solution]) in (0, 1)
