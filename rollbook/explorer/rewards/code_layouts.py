"""Read a coding task's tests from the layouts of MBPP, HumanEval, APPS and TACO. No test is executed here."""

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollbook.data.columns import normalize_keys, parse_tests
from rollbook.experience import Task

_FILE_NAME = "<tests>"
warnings.filterwarnings("ignore", module=_FILE_NAME)  # Published tests have invalid escapes, such as "\d".

_TEST_COLUMNS = ("input_output", "test_list", "test", "tests")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Tests often use these without importing them. If the program supplied them, it would choose the expected values.
_DATA_CLASSES = {"Decimal": "decimal", "Fraction": "fractions"} | dict.fromkeys(
    ("Counter", "OrderedDict", "defaultdict", "deque"), "collections"
)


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
        return _from_steps([Step(test, _asserts(_parse(test))) for test in map(str.strip, tests)], row)
    if isinstance(tests, str):
        return _from_module(_parse(tests), row)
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


def _from_module(module: ast.Module, row: Mapping[str, Any]) -> FunctionTests:
    """Split code into steps: its statements, the body of a function `check`, and a call of each `test_*` function."""
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    entry_point, check = row.get("entry_point"), functions.get("check")
    steps = []
    for statement in module.body:
        match statement:
            case ast.Expr(ast.Call(ast.Name("check"), [argument])) if check:
                entry_point = entry_point or ast.unparse(argument)
            case ast.Expr(ast.Call(ast.Name(name), [])) if name in functions and name.startswith("test"):
                pass  # It is called below.
            case _:
                steps.append(_as_step(statement))
    steps += [Step(f"{name}()", True) for name, node in functions.items() if _is_test_function(node)]
    if check and len(check.args.args) == 1 and (entry_point or not any(step.is_test for step in steps)):
        if not entry_point:
            raise ValueError("its tests define `check`, so it needs the name of the function in the column entry_point")
        body = list(map(_as_step, check.body))
        if any(step.is_test for step in body) and all(_compiles(step.source) for step in body):
            steps += [Step(f"{check.args.args[0].arg} = {entry_point}", False), *body]
        else:  # It has a `return`, or its assertions are in a helper.
            steps.append(Step(f"check({entry_point})", True))
    return _from_steps(steps, {**row, "entry_point": entry_point})


def _is_test_function(function: ast.FunctionDef) -> bool:
    return function.name.startswith("test") and not function.args.args


def _as_step(statement: ast.stmt) -> Step:
    return Step(ast.unparse(statement), not isinstance(statement, _DEFINITIONS) and _asserts(statement))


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
    nodes = [node for step in steps for node in ast.walk(_parse(step.source))]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    # A few of MBPP's functions have the name of a builtin, such as `sum`. Only its reference solution tells which.
    required = set(defined_names(str(row.get("code")))) | {entry_point}
    unbound = used - set(_bound_names([*nodes, *ast.walk(_parse(preamble))])) - set(vars(builtins))
    imports = {name: f"import {name}" for name in (unbound - called) & sys.stdlib_module_names}
    imports |= {name: f"from {_DATA_CLASSES[name]} import {name}" for name in unbound & _DATA_CLASSES.keys()}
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
