"""The `python` tool, by itself and in an episode."""

import contextlib

import psutil
import pytest

from rollbook.sandbox.python_tool import Python
from tests.explorer import stage
from tests.explorer.workflows.test_tools import call


@pytest.fixture
def python():
    with contextlib.closing(Python(timeout=0.5)) as tool:
        yield tool.python


def test_variables_and_files_last_through_errors(python):
    assert python("x = 20\nwith open('note', 'w') as file: file.write('é')") == "(no output)"
    error = python("print('before')\nx += 1\n1 / 0")
    assert error.startswith('before\nTraceback (most recent call last):\n  File "<cell 2>", line 3')
    assert "SyntaxError" in python("def") and "EOFError" in python("input()") and "SystemExit" in python("exit()")
    assert python("import os\nos.system('cat note')\nos.fork()\nNone") == "é"
    assert python("x * 2") == "42"


@pytest.mark.parametrize(
    ("code", "reason"), [("import time; time.sleep(5)", "time limit"), ("import os; os._exit(0)", "exited")]
)
def test_the_model_is_told_when_its_state_is_lost(python, code, reason):
    python("x = 1")
    with pytest.raises(RuntimeError, match=f"{reason}. Its variables and files are lost"):
        python(code)
    assert "NameError" in python("x")


def test_each_episode_has_its_own_interpreter_which_ends_with_it():
    count = call("python", code="n = globals().get('n', 0) + 1\nn")
    records = stage.records({"name": "tool_agent", "tools": ["python"]}, [count, count, "Done."], size=2)
    results = [tool_call["result"] for record in records for tool_call in record.info.get("tool_calls", ())]
    assert results == ["1", "2", "1", "2"]
    assert "bwrap" not in [child.name() for child in psutil.Process().children()]
