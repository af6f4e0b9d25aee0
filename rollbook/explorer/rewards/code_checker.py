"""Run a program against its tests. The program's sandbox receives the tests' inputs, and never what they expect.

A script's output is compared here. Tests that are code run in a second sandbox, and this module relays their calls.
"""

import collections
import contextlib
import json
import math
import re
from collections.abc import Generator, Sequence
from enum import Enum

from rollbook.explorer.rewards.code_layouts import FunctionTests, ScriptTests, Step
from rollbook.sandbox import Sandbox, run
from rollbook.sandbox.guest.values import encode
from rollbook.sandbox.interpreter import TIME_LIMIT, Interpreter, ProgramEnded
from rollbook.utils.concurrency import PermanentFailure

TOLERANCE = 1e-6
_DECIMAL = re.compile(r"-?\d*\.\d+(?:[eE][-+]?\d+)?")


class Outcome(Enum):
    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    INVALID = "invalid"  # The program did not load, or failed outside the tests, so it earns nothing.


Outcomes = Generator[Outcome, None, None]


def check_script(program: str, setup: str, tests: ScriptTests, timeout: float, sandbox: Sandbox) -> Outcomes:
    """Yield each test's outcome. Each has a new sandbox."""
    for stdin, expected in tests.cases:
        result = run(program, stdin, timeout, sandbox, setup)
        if result.exit_code == 0 and _is_same_output(result.stdout, expected):
            yield Outcome.PASSED
        else:
            yield Outcome.TIMED_OUT if result.limit == TIME_LIMIT else Outcome.FAILED


def _is_same_output(actual: str, expected: str) -> bool:
    """Compare the words on each line that is not blank."""
    actual_lines, expected_lines = (
        [words for line in text.splitlines() if (words := line.split())] for text in (actual, expected)
    )
    return len(actual_lines) == len(expected_lines) and all(
        len(words) == len(expected_words) and all(map(_is_same_word, words, expected_words))
        for words, expected_words in zip(actual_lines, expected_lines, strict=True)
    )


def _is_same_word(actual: str, expected: str) -> bool:
    if actual != expected and _DECIMAL.fullmatch(expected):
        with contextlib.suppress(ValueError):
            return math.isclose(float(actual), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return actual == expected


def check_functions(sources: Sequence[str], tests: FunctionTests, timeout: float, sandbox: Sandbox) -> Outcomes:
    """Yield each test's outcome. If a test ends the program, the later tests get a new one."""
    look_ups = "\n".join(f"{name} = _request('look_up', {name!r})" for name in tests.names)
    preparation: list[Step] = []
    remaining = collections.deque([Step(look_ups, False), *tests.steps])
    while remaining:
        remaining.extendleft(reversed(preparation))
        preparation.clear()
        with contextlib.ExitStack() as stack:
            try:
                is_in_test = False
                program = stack.enter_context(Interpreter(sandbox, "solution"))
                program.ask(json.dumps(sources).encode(), timeout)
                session = _Session(stack.enter_context(Interpreter(sandbox, "checker")), program, timeout)
                session.set_up(tests.setup)
                while remaining:
                    step = remaining.popleft()
                    if is_in_test := step.is_test:
                        yield Outcome.PASSED if session.passes(step) else Outcome.FAILED
                    elif session.passes(step):
                        preparation.append(step)
                    else:
                        yield Outcome.INVALID
            except ProgramEnded as ended:
                if not is_in_test:
                    yield Outcome.INVALID
                    return
                yield Outcome.TIMED_OUT if ended.limit == TIME_LIMIT else Outcome.FAILED


class _Session:
    """A checker and a loaded program."""

    def __init__(self, checker: Interpreter, program: Interpreter, timeout: float) -> None:
        self._checker, self._program, self._timeout = checker, program, timeout

    def set_up(self, source: str) -> None:
        """Run code that does not involve the program, so that a failure is the task's."""
        try:
            verdict = json.loads(self._checker.ask(json.dumps([source, None]).encode(), self._timeout))
        except ProgramEnded as ended:
            verdict = {"error": str(ended)}
        if "error" in verdict:
            raise PermanentFailure(f"the setup of its tests fails: {verdict['error']}")

    def passes(self, step: Step) -> bool:
        self._checker.reset_clock()
        self._program.reset_clock()
        line = self._checker.ask(json.dumps([step.source, encode(step.data, id)]).encode(), self._timeout)
        while line.startswith(b"["):  # A request is a list, and a verdict is an object. Only the checker gives either.
            line = self._checker.ask(self._program.ask(line, self._timeout), self._timeout)
        verdict = json.loads(line)
        if verdict.get("is_unsupported"):
            raise PermanentFailure(verdict["error"])
        return bool(verdict["passed"])
