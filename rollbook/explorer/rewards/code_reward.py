"""The `code` reward: find the program in a response, and run it against the task's tests in a sandbox."""

import collections
import contextlib
import os
import re
import textwrap
import threading
from collections.abc import Sequence
from typing import ClassVar

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.experience import Task
from rollbook.explorer.rewards.code_checker import Outcome, Outcomes, check_functions, check_script
from rollbook.explorer.rewards.code_layouts import FunctionTests, ScriptTests, read_tests
from rollbook.policy import thinking
from rollbook.sandbox import Sandbox
from rollbook.sandbox.interpreter import open_sandbox
from rollbook.utils.concurrency import PermanentFailure, timeout_paused

MAX_TIMEOUTS = 3  # After this many, the remaining tests count as failed. A task may have hundreds.
_FENCE = r"(?<!`)```++[ \t]*+"  # It never backtracks, which would take minutes if a response repeats a character.
_CODE_BLOCK = re.compile(rf"(?ms){_FENCE}(?P<language>[\w+#-]*+)[^\n`]*+\n(?P<code>.*?)(?:{_FENCE}\r?$|\Z)")
_PYTHON_LABELS = ("python", "python3", "py")
# The official checkers of APPS and TACO import these for every program, and their starter code relies on that.
_CONTEST_MODULES = ("collections", "fractions", "heapq", "itertools", "math", "random", "sys", "time")
_CONTEST_NAMES = {
    "collections": "ChainMap Counter OrderedDict defaultdict deque",
    "functools": "lru_cache",
    "heapq": "heapify heappop heappush heappushpop heapreplace merge nlargest nsmallest",
    "itertools": "accumulate combinations permutations product",
    "math": "ceil cos exp fabs floor gcd log log2 sin sqrt tan",
    "sys": "stdin stdout",
    "typing": "Dict List Optional Set Tuple",
}
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_slots = threading.Semaphore(_CORES)  # This bounds the memory of all programs, however many threads ask for scores.


class Code:
    """The `code` reward as a class, which `reward: code` selects. It tests its sandbox before the first rollout."""

    own_timeout: ClassVar[bool] = True  # `explorer.reward_timeout` would leave a slow program unscored.
    concurrency: ClassVar[int] = _CORES  # Each core scores one response at a time.

    def __init__(
        self, partial: bool = False, timeout: float = 5.0, sandbox: plugins.Spec | Sandbox = "bubblewrap"
    ) -> None:
        if timeout <= 0:
            raise ConfigError(f"The code reward needs a timeout above 0, not {timeout}.")
        self._partial, self._timeout, self._sandbox = partial, timeout, open_sandbox(sandbox)

    def __call__(self, response: str, task: Task) -> float:
        try:
            tests = read_tests(task)
        except ValueError as error:
            raise PermanentFailure(f"the task {task.id} cannot be scored: {error}") from error
        total = len(tests.cases) if isinstance(tests, ScriptTests) else sum(step.is_test for step in tests.steps)
        if not (content := thinking.split(response)[1]).strip():
            return 0.0
        counts: collections.Counter[Outcome] = collections.Counter()
        with timeout_paused(), _slots, contextlib.closing(self._check(content, tests)) as outcomes:
            for outcome in outcomes:
                if outcome is Outcome.INVALID or not (outcome is Outcome.PASSED or self._partial):
                    return 0.0
                counts[outcome] += 1
                if counts[Outcome.TIMED_OUT] == MAX_TIMEOUTS:
                    break
        return counts[Outcome.PASSED] / total

    def _check(self, content: str, tests: FunctionTests | ScriptTests) -> Outcomes:
        if isinstance(tests, ScriptTests):
            program = textwrap.dedent(_find_program(content, [r"\b(?:input|stdin|open)\b"]))
            return check_script(program, _contest_imports(program), tests, self._timeout, self._sandbox)
        definitions = [rf"(?m)\b(?:def|class)\s+{re.escape(name)}\b|^{re.escape(name)}\s*=" for name in tests.names]
        program = _find_program(content, definitions)
        if tests.is_continued and not any(re.search(pattern, program) for pattern in definitions):
            sources = [f"{tests.preamble.rstrip()}\n{_as_body(program)}"]
        else:
            preamble = _contest_imports(program) if tests.has_contest_imports else tests.preamble
            sources = [preamble, textwrap.dedent(program)]
        return check_functions(sources, tests, self._timeout, self._sandbox)


def code(
    response: str,
    task: Task,
    partial: bool = False,
    timeout: float = 5.0,
    sandbox: plugins.Spec | Sandbox = "bubblewrap",
) -> float:
    """Return 1 if the response's program passes all the task's tests, and 0 otherwise.

    With `partial`, return the share of the tests that it passes. `timeout` is in seconds for each test. If the sandbox
    fails or the task has no usable tests, an exception is raised.
    """
    return Code(partial, timeout, sandbox)(response, task)


def _find_program(content: str, patterns: Sequence[str]) -> str:
    """Return the last of the code blocks that match the most patterns, since a usage example may follow the program."""
    blocks = list(_CODE_BLOCK.finditer(content))
    programs = [block["code"] for block in blocks if block["code"].strip()]
    if not programs or content.count("```") == 1:  # The prompt may have opened the block.
        programs.insert(0, content.partition("```")[0])
    labelled = [block["code"] for block in blocks if block["language"].lower() in _PYTHON_LABELS]
    programs = labelled or programs
    return max(reversed(programs), key=lambda program: sum(bool(re.search(pattern, program)) for pattern in patterns))


def _as_body(program: str) -> str:
    """Indent the body of a function, unless the response already has."""
    return program if program.lstrip("\r\n").startswith((" ", "\t")) else textwrap.indent(program, "    ")


def _contest_imports(program: str) -> str:
    """Return the imports that a contest program may take for granted. Only those that it mentions cost time."""
    words = set(re.findall(r"\w+", program))
    imports = [f"import {module}" for module in _CONTEST_MODULES if module in words]
    for module, names in _CONTEST_NAMES.items():
        imports += [f"from {module} import {name}" for name in names.split() if name in words]
    return "\n".join([*imports, "import numpy as np"] if re.search(r"\bnp\.", program) else imports)
