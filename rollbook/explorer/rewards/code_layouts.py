"""Read a coding task's tests from the layouts of MBPP, HumanEval, APPS and TACO. No test is executed here."""

import ast
import builtins
import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollbook.data.columns import normalize_keys, parse_tests
from rollbook.experience import Task

_FILE_NAME = "<tests>"
warnings.filterwarnings("ignore", module=_FILE_NAME)  # Published tests have invalid escapes, such as "\d".

_TEST_COLUMNS = ("input_output", "test_list", "test", "tests")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_RUNNER = re.compile(r"\b(?:unittest|pytest)\.main\(")
# Tests often use these without importing them. If the program supplied them, it would decide what is expected or equal.
_IMPLIED_IMPORTS = {
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
    **{name: f"import {name}" for name in ("numpy", "pandas", "pytest", "scipy", "sympy", "torch")},
    "np": "import numpy as np",
    "pd": "import pandas as pd",
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "approx": "from pytest import approx",
    "isclose": "from math import isclose",
}


class Step(NamedTuple):
    """Some code for the checker. A step that is no test prepares the later ones, and must succeed."""

    source: str
    is_test: bool
    data: object = None  # The source sees this as `_data`.


@dataclass(frozen=True)
class FunctionTests:
    """Tests that use the functions or classes that a program defines."""

    names: Sequence[str]  # what the tests take from the program
    setup: str  # the imports and helpers of the tests, which run before they get those names
    steps: Sequence[Step]
    preamble: str = ""  # code that runs before the program
    is_continued: bool = False  # whether a response may just continue the preamble, which ends in a signature
    has_contest_imports: bool = False


@dataclass(frozen=True)
class ScriptTests:
    """Pairs of a script's standard input and its expected output."""

    cases: Sequence[tuple[str, str]]


def read_tests(task: Task) -> FunctionTests | ScriptTests:
    """Return the tests in the task's row, or else in its answer. Raise ValueError if there are no usable ones."""
    row = normalize_keys(dict(task.row))
    if row.get("inputs") and row.get("outputs"):
        return _from_pairs(row)
    cells = [*(row.get(column) for column in _TEST_COLUMNS), task.answer]
    tests = parse_tests(next((cell for cell in cells if cell), None))
    if isinstance(tests, Mapping) and "inputs" in tests:
        return _from_pairs(tests)
    if isinstance(tests, list) and tests and all(isinstance(test, str) for test in tests):
        return _from_list(tests, row)
    if isinstance(tests, str):
        return _from_module(tests, row)
    raise ValueError(f"it has no tests. Put them in its answer, or in one of the columns {', '.join(_TEST_COLUMNS)}")


def _from_pairs(tests: Mapping[str, Any]) -> FunctionTests | ScriptTests:
    inputs, outputs, name = parse_tests(tests["inputs"]), parse_tests(tests.get("outputs")), tests.get("fn_name")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and 0 < len(inputs) == len(outputs)):
        raise ValueError("its tests need a list of inputs that is not empty, and as many outputs")
    if not name:
        return ScriptTests(list(zip(map(_as_text, inputs), map(_as_text, outputs), strict=True)))
    if not all(isinstance(arguments, list) for arguments in inputs):
        raise ValueError(f"each of its inputs must be a list of the arguments of {name}")
    # The tasks from Codewars wrap every result in a list, and those from LeetCode do not.
    may_be_wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    source = f"_result = {name}(*_data[0]); assert any(_equals_json(_result, option) for option in _data[1])"
    steps = [
        Step(source, True, (list(map(_with_int_keys, arguments)), [output, output[0]] if may_be_wrapped else [output]))
        for arguments, output in zip(inputs, outputs, strict=True)
    ]
    _parse(source)
    return FunctionTests([name], "", steps, has_contest_imports=True)


def _as_text(value: object) -> str:
    """Return the text of a stream, which some tasks store as a list of lines."""
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _with_int_keys(argument: object) -> object:
    """Undo JSON's conversion of integer keys to strings, as the official APPS checker does."""
    if isinstance(argument, dict) and all(re.fullmatch(r"-?\d+", str(key)) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _from_list(items: Sequence[str], row: Mapping[str, Any]) -> FunctionTests:
    """Make one step of each item."""
    blocks = [_statements(item.strip()) for item in items]
    helpers = _asserting_helpers([*_statements(row.get("test_setup_code") or ""), *itertools.chain(*blocks)])
    steps = []
    for block in blocks:
        parts = _split(block, helpers)
        steps.append(Step("\n".join(part.source for part in parts), any(part.is_test for part in parts)))
    return _from_steps(steps, row)


def _from_module(source: str, row: Mapping[str, Any]) -> FunctionTests:
    """Split code into steps, and also the body of its function `check(candidate)`."""
    statements, entry_point = _statements(source), row.get("entry_point")
    helpers = _asserting_helpers(statements)
    functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
    check = functions.get("check")
    if not check or len(check.args.args) != 1:
        return _from_steps(_split(statements, helpers), row)
    calls = {statement: argument for statement in statements if (argument := _checked_argument(statement))}
    others = [statement for statement in statements if statement not in calls]
    is_called_elsewhere = any("check" in _called_names(ast.walk(statement)) for statement in others)
    if len(calls) > 1 or is_called_elsewhere:  # It is a helper, as in `check(double(1) == 2)`.
        return _from_steps(_split(statements, helpers), row)
    if not (entry_point := entry_point or next(iter(calls.values()), None)):
        raise ValueError("its tests define `check`, so it needs the name of the function in the column entry_point")
    body = [_as_step(statement, helpers) for statement in check.body]
    if any(step.is_test for step in body) and all(_compiles(step.source) for step in body):
        others.remove(check)
        body.insert(0, Step(f"{check.args.args[0].arg} = {entry_point}", False))
    else:  # It has a `return`, or it raises its own errors.
        body = [Step(f"check({entry_point})", True)]
    return _from_steps([*_split(others, helpers), *body], {**row, "entry_point": entry_point})


def _checked_argument(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Expr(ast.Call(ast.Name("check"), [argument])):
            return ast.unparse(argument)
    return None


def _statements(source: str) -> list[ast.stmt]:
    """Return the statements that a script would run, except for the call that starts a test runner."""
    statements = []
    for statement in _parse(source).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) in _MAIN_GUARDS:
            statements += [inner for inner in statement.body if not _RUNNER.search(ast.unparse(inner))]
        else:
            statements.append(statement)
    return statements


def _split(statements: Sequence[ast.stmt], helpers: Set[str]) -> list[Step]:
    """Return a step for each statement, and then one call of each `test_*` function."""
    functions = (node for node in statements if isinstance(node, ast.FunctionDef))
    calls = [f"{node.name}()" for node in functions if node.name.startswith("test") and not node.args.args]
    steps = (_as_step(statement, helpers) for statement in statements)
    return [*(step for step in steps if step.source not in calls), *(Step(call, True) for call in calls)]


def _as_step(statement: ast.stmt, helpers: Set[str]) -> Step:
    """A statement is a test if it has an assertion, or calls a helper that has one."""
    is_test = _asserts(statement) or not helpers.isdisjoint(_called_names(ast.walk(statement)))
    return Step(ast.unparse(statement), is_test and not isinstance(statement, _DEFINITIONS))


def _asserting_helpers(statements: Iterable[ast.stmt]) -> set[str]:
    return {node.name for node in statements if isinstance(node, ast.FunctionDef) and _asserts(node)}


def _called_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}


def _refuse_unrun_tests(statements: Iterable[ast.stmt], used_names: Set[str]) -> None:
    """Raise ValueError if some tests would be skipped, since a wrong program could then pass."""
    for node in statements:
        if isinstance(node, _DEFINITIONS) and node.name not in used_names:
            members = [node, *(member for member in node.body if isinstance(member, _DEFINITIONS))]
            if any(member.name.startswith(("test", "check")) for member in members):
                raise ValueError(f"nothing runs `{node.name}` in its tests. Use `assert` or plain `test_*` functions")


def _asserts(code: ast.AST) -> bool:
    """Return whether code has an assertion that can fail. HumanEval has many an `assert True`."""
    conditions = (node.test for node in ast.walk(code) if isinstance(node, ast.Assert))
    return any(not (isinstance(condition, ast.Constant) and condition.value) for condition in conditions)


def _from_steps(steps: Sequence[Step], row: Mapping[str, Any]) -> FunctionTests:
    """Decide which of the names in the tests belong to the program. The checker supplies all the others."""
    if not any(step.is_test for step in steps):
        raise ValueError("its tests have no `assert` statement, `check` function or `test_*` function")
    entry_point = row.get("entry_point") or ""
    stub = _as_stub(row.get("prompt"), entry_point)
    preamble = stub or "\n".join(parse_tests(row.get("test_imports")) or ())
    steps = [Step(row.get("test_setup_code") or "", False), *steps]
    statements = [statement for step in steps for statement in _parse(step.source).body]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    _refuse_unrun_tests(statements, used)
    # A few of MBPP's functions have the name of a builtin, such as `sum`. Only its reference solution tells which.
    required = set(defined_names(str(row.get("code")))) | {entry_point}
    unbound = used - set(_bound_names([*nodes, *ast.walk(_parse(preamble))])) - set(vars(builtins))
    imports = {name: f"import {name}" for name in (unbound - _called_names(nodes)) & sys.stdlib_module_names}
    imports |= {name: _IMPLIED_IMPORTS[name] for name in unbound & _IMPLIED_IMPORTS.keys()}
    names = sorted((unbound - imports.keys()) | (used & (required - set(_bound_names(nodes)) | {entry_point})))
    if not names:
        raise ValueError("its tests use nothing that a program defines. Name the function in the column entry_point")
    setup = [preamble, *(statement for name, statement in sorted(imports.items()) if name not in names)]
    # If the tests' own imports fail, that is the task's fault, so they are tried before the program is involved.
    setup += [step.source for step in steps if re.fullmatch(r"(?:import|from) [^\n;]*", step.source)]
    return FunctionTests(names, "\n".join(setup), steps, preamble, is_continued=bool(stub))


def _as_stub(prompt: object, entry_point: str) -> str:
    """Return the prompt if it is code that begins the function, as in HumanEval. It may also define helpers."""
    return prompt if isinstance(prompt, str) and entry_point in defined_names(prompt) else ""


def defined_names(source: str) -> list[str]:
    """Return the names of the functions and classes that code defines at its top level, if it is valid."""
    try:
        return [node.name for node in _parse(source).body if isinstance(node, _DEFINITIONS)]
    except ValueError:
        return []


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ExceptHandler(name=str(name)):
                yield name
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.alias(name, alias):
                yield alias or name.partition(".")[0]


def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source, _FILE_NAME)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"its tests are not valid Python: {error}") from None


def _compiles(source: str) -> bool:
    try:
        compile(source, _FILE_NAME, "exec")
    except SyntaxError:
        return False
    return True
