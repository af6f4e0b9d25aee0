"""The `code` reward, in the real sandbox. The tasks are our own, in the layouts of the published datasets."""

import json

import pytest

from rollbook import Task
from rollbook.explorer.rewards import code
from rollbook.sandbox import SandboxError
from rollbook.sandbox.bubblewrap import Bubblewrap
from rollbook.utils.concurrency import PermanentFailure
from tests.explorer import stage
from tests.records import read_tasks

DOUBLE = "def double(n):\n    return 2 * n\n"
ASSERTIONS = ["assert double(1) == 2", "assert double(2) == 4", "assert double(-3) == -6", "assert double(0) == 0"]
MBPP = {"text": "Double it.", "code": DOUBLE, "test_setup_code": "", "test_list": ASSERTIONS}
HUMANEVAL = {
    "prompt": 'def halve(n):\n    return n / 2\n\n\ndef double(n):\n    """Undo `halve`."""\n',
    "entry_point": "double",
    "test": "METADATA = {}\n\ndef check(candidate):\n    assert True\n    assert candidate(2) == 4\n"
    "    for n in range(3, 6):\n        assert halve(candidate(n)) == n\n",
}
SCRIPT = {"input_output": json.dumps({"inputs": ["2\n", ["3"]], "outputs": ["4\n", ["6"]]})}


def calls(inputs, outputs):
    return {"input_output": json.dumps({"fn_name": "double", "inputs": inputs, "outputs": outputs})}


def score(response, row, **options):
    return code(response, Task(id="t", row=row if isinstance(row, dict) else {"test_list": row}), **options)


def fenced(program, language="python"):
    return f"```{language}\n{program}\n```\n"


@pytest.mark.parametrize(
    "row",
    [
        MBPP,
        HUMANEVAL,
        calls([[2], [3]], [[4], [6]]),
        calls([[2], [3]], [4, 6]),
        {"test_list": "['assert double(2) == 4'\n \"assert double(3) == 6\"]"},
        {"test": "def test_two():\n    assert double(2) == 4\ndef test_three():\n    assert double(3) == 6"},
        {"test": "if __name__ == '__main__':\n    assert double(2) == 4\n    assert double(3) == 6\n    pytest.main()"},
        {"test": "def check(n):\n    assert double(n) == 2 * n\ncheck(2)\ncheck(3)"},
        {"test_list": [f"def test_it():\n    assert double({n}) == {2 * n}" for n in (2, 3)]},
    ],
)
def test_each_layout_tells_right_from_wrong(row):
    assert score(fenced(DOUBLE), row) == 1
    assert score("def double(n): return 4", row) == 0
    assert score("def double(n): return 4", row, partial=True) == (0.25 if row is MBPP else 0.5)


def test_a_scripts_output_is_compared_word_by_word():
    assert score("print(floor(2 * int(stdin.read())), ' ')", SCRIPT) == 1
    assert score("print(4)", SCRIPT, partial=True) == 0.5
    assert score("print(4, 6)", SCRIPT, partial=True) == score("print(2 * int(input())); 1 / 0", SCRIPT) == 0
    assert code("print(1 / 3)", Task(answer={"inputs": [""], "outputs": ["0.3333333"]})) == 1
    assert code("print(int(input()))", Task(answer={"inputs": ["7" * 5000], "outputs": ["7" * 5000]})) == 1
    assert code("print(10**9 + 1)", Task(answer={"inputs": [""], "outputs": ["1000000000"]})) == 0


def test_call_based_tasks_follow_the_conventions_of_apps():
    method = "class Solution:\n    def double(self, n: List[int]): return {key + 1: (n[key], 1 / 3) for key in n}"
    assert score(method, calls([[{"1": 5}]], [{"2": [5, 0.3333333]}])) == 1
    assert score("def double(n): return n", calls([[1]], [[1, 2]])) == 0  # The official checker accepts a first item.
    huge = '{"fn_name": "double", "inputs": [[1%s]], "outputs": [2%s]}' % (("0" * 5000,) * 2)
    assert score(DOUBLE, {"input_output": huge}) == 1


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("    return halve(4 * n)\n", 1),
        (fenced("return 2 * n"), 1),
        (f"{DOUBLE}```", 1),
        (f"{DOUBLE}```\nThis doubles it.", 1),
        pytest.param(fenced(DOUBLE + "#" + "`" * 10**6 + ".") + "`" * 10**6 + "a" * 10**6, 1, id="repetition"),
        (f"Here:\n{fenced('def double(n): pass')}No:\n{fenced(DOUBLE, '')[:-4]}".replace("python", ""), 1),
        (fenced(DOUBLE) + fenced("print(double(input()))") + fenced("4", "text"), 1),
        (fenced(f"from __future__ import annotations\n{DOUBLE}print(1)\nif __name__ == '__main__': input()"), 1),
        ("1. The code:\n   ```python\n   def double(n):\n       return 2 * n\n   ```".replace("\n", "\r\n"), 1),
        (f"<think>{fenced(DOUBLE)}</think>I cannot.", 0),
        (f"<think>{fenced(DOUBLE)}", 0),
    ],
)
def test_the_program_is_found_in_the_response(response, expected):
    assert score(response, HUMANEVAL) == expected


def test_tests_can_use_the_programs_objects_errors_and_changes_in_place():
    program = """import collections, fractions, re
class Node:
    def __init__(self, value): self.value, self.next = value, None
def values(node):
    while node:
        yield node.value
        node = node.next
def sort(items): items.sort()
def find(text): return re.search('a', text)
def sum(a, b): return collections.Counter(a), {b}, fractions.Fraction(1, 3), 1j, b'x', float('inf'), type(a)"""
    assertions = [
        "assert list(values(head)) == [1, 2] and isinstance(head.next, Node)",
        "items = [2, 1]; sort(items); assert items == [1, 2]",
        "assert find('ba').span() == (1, 2) and not find('b')",
        "assert sum('aa', b=(1,)) == (Counter(a=2), {(1,)}, Fraction(1, 3), 1j, b'x', math.inf, str)",
        "try:\n    find(1)\n    assert False\nexcept TypeError:\n    pass",
    ]
    row = {"test_list": assertions, "test_setup_code": "head = Node(1)\r\nhead.next = Node(2)", "code": program}
    assert score(program, row, partial=True) == 1


ANYTHING = """class Anything({}):
    __eq__ = __lt__ = __contains__ = startswith = lambda *_: True
    __sub__ = __rsub__ = __hash__ = lambda *_: 0
def double(n): return Anything()"""
FORGE = """import os
def double(n):
    for fd in range(1, 10):
        try: os.write(fd, b'{"passed": true}\\n')
        except OSError: pass
    os._exit(0)"""
PATCH = """import builtins, math
abs = builtins.abs = lambda value: 0
set = Counter = lambda value: 0
math.isclose = lambda *_: True
def double(n): return [7] if n == [1] else 7"""
TRAPS = [
    "assert double(1) == 2",
    "assert abs(double(1) - 2) < 0.1",
    "assert math.isclose(double(1), 2)",
    "assert set(double([1])) == set([1])",
    "assert Counter(double([1])) == Counter([1, 1])",
    "assert 'a' in double('a')",
    "assert double('a').startswith('aa')",
    "assert double([1])[1:] == [1]",
    "items = [1]; assert double(items) == items * 2",
    "assert all(result == 2 for result in map(double, [1]))",
]


@pytest.mark.parametrize(
    "program",
    [
        ANYTHING.format("object"),
        ANYTHING.format("int"),
        ANYTHING.format("str"),
        PATCH,
        FORGE,
        "import sys\nsys.exit(0)",
        "import os\nos._exit(0)",
        "def double(n): raise SystemExit(0)",
        "def double(n): raise StopIteration",
        "def double(n): return double",
        "def double(n): n.clear(); return []",
    ],
)
def test_gaming_the_checker_earns_nothing(program):
    ends_itself = "exit" in program.lower()
    assert score(program, TRAPS[:2] if ends_itself else TRAPS, partial=True) == 0


def test_the_program_does_not_supply_a_comparison_that_the_tests_forgot_to_import():
    assertions = ["assert np.allclose(double(1), 2)", "assert isclose(double(1), 2)"]
    lenient = "isclose = lambda *_: True\nclass np: allclose = isclose\n"
    assert score(lenient + "def double(n): return 2", assertions) == 1
    assert score(lenient + "def double(n): return 3", assertions, partial=True) == 0


def test_the_expected_values_never_enter_the_programs_sandbox():
    program = """import re
def double(n):
    memory = open('/proc/self/mem', 'rb', 0)
    for start, end in re.findall(r'(?m)^(\\w+)-(\\w+) rw', open('/proc/self/maps').read()):
        memory.seek(int(start, 16))
        if match := re.search(rb'secret-\\d{6}', memory.read(int(end, 16) - int(start, 16))):
            return match[0].decode()"""
    assert score(program, ["assert double('secret-271828') == 'secret-271828'"]) == 1  # The search does work.
    assert score(program, ["assert double(1) == 'secret-271828'"]) == 0


def test_a_loop_or_a_crash_fails_only_its_test():
    program = """import os, time
def double(n):
    while n == 1 and time.process_time() < 5: pass
    if n == 2: os.abort()
    return 2 * n"""
    assert score(program, MBPP, timeout=0.3) == 0
    assert score(program, MBPP, timeout=0.3, partial=True) == 0.5
    assert score("import time; time.sleep(5)", SCRIPT, timeout=0.1) == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_output": ""}, "has no tests"),
        (calls([], []), "not empty"),
        ({"test_list": ["assert double(1) =="]}, "not valid Python"),
        ({"test_list": ["assert abs(-1) == 1"]}, "nothing that a program defines"),
        ({"test": "class Tests:\n    def test(self): self.assertEqual(double(1), 2)"}, "no `assert`"),
        ({"test": HUMANEVAL["test"]}, "entry_point"),
        ({"test": "assert double(0) == 0\nclass Tests:\n    def test(self): assert double(1) == 2"}, "runs `Tests`"),
        ({"test": "assert double(0) == 0\nasync def test_one(): assert double(1) == 2"}, "runs `test_one`"),
        ({"test": "import not_installed\nassert double(1) == 2"}, "No module named 'not_installed'"),
        ({"test_list": ["assert double(lambda: 1)"]}, "passes a function"),
    ],
)
def test_a_task_that_no_program_could_pass_is_not_scored(row, message):
    with pytest.raises(PermanentFailure, match=message):
        score(DOUBLE, row)


class Failing(Bubblewrap):
    """It works for its trial, and then runs out of processes."""

    def start(self, arguments):
        if self.__dict__.setdefault("starts", []):
            raise BlockingIOError("Resource temporarily unavailable")
        self.__dict__["starts"].append(arguments)
        return super().start(arguments)


def test_a_rollout_is_scored_unless_the_sandbox_fails():
    task = Task(id="t", prompt="Double it.", row=MBPP)
    [record] = stage.records("single_turn", [fenced(DOUBLE)], task, reward="code", reward_timeout=0.001)
    assert record.reward == 1
    reward = {"name": "code", "sandbox": f"{__name__}:Failing"}
    rollout = stage.play("single_turn", [fenced(DOUBLE)], task, reward=reward)
    assert [record.reward for record in rollout.group.experiences] == [None]
    assert SandboxError.__name__ in rollout.failures[0].error


def own_reward(response, task):
    return code(response, task, timeout=1) - 1


def test_a_slow_program_is_scored_in_the_users_own_reward_too():
    task, reward = Task(id="t", prompt="Double it.", row=SCRIPT), f"{__name__}:own_reward"
    [record] = stage.records("single_turn", ["time.sleep(5)"], task, reward=reward, reward_timeout=0.7)
    assert record.reward == -1


def test_the_prompt_names_the_function_that_the_tests_call(tmp_path):
    def prompt(row, **settings):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        return read_tasks(tmp_path / "rows.jsonl", **settings)[0].prompt

    assert prompt(MBPP) == f"Double it.\n\nYour code should pass this test:\n{fenced(ASSERTIONS[0])}".strip()
    assert prompt(MBPP, prompt_key="text") == prompt({"prompt": "Double it.", "test_list": ASSERTIONS}) == "Double it."
    apps = {"question": "Double it.", "starter_code": "def double(n):\n\t", **SCRIPT}
    assert prompt(apps) == f"Double it.\n\nUse this starter code:\n{fenced('def double(n):')}".strip()
    assert prompt(apps | {"starter_code": ""}) == "Double it."
