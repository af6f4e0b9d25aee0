"""Write python_api.md from the docstrings of the public names: `python docs/python_reference.py`."""

import ast
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rollbook.plugins import Options

PAGE = Path(__file__).with_name("python_api.md")
INTRODUCTION = """\
# Python API reference

This page is generated from the docstrings. It lists every Python name that [stays stable](api.md) between releases.
"""
MODULES = {  # Each public module, and the page that shows how to use it.
    "rollbook": "[Training from Python](python.md), [records](records.md), [the buffer](buffer.md)",
    "rollbook.explorer.rewards": "[Rewards](rewards.md)",
    "rollbook.operators": "[Operators](operators.md)",
    "rollbook.testing": "[Operators](operators.md)",
    "rollbook.explorer.workflows": "[Workflows](workflows.md)",
    "rollbook.trainer.algorithms": "[Algorithms](algorithms.md)",
    "rollbook.data.sft": "[Data](data.md)",
    "rollbook.sandbox": "[Running generated code](code.md)",
    "rollbook.policy": "[Games](games.md)",
    "rollbook.envs.mahjong": "[Games](games.md)",
}
NAMES = {"rollbook.data.sft": ["records_from_messages"]}  # These modules are otherwise private.
# Rollbook creates these objects and passes them to user code. Their attributes are public, but not their constructors.
PASSED_TO_USERS = {"Buffer", "Run", "Lease", "Chat", "Table", "Seat", "Tokens", "State"}
PUBLIC_BASES = {"Algorithm", "RollbookError"}  # A subclass links to these instead of repeating their members.
WIDTH = 100  # A longer signature has one parameter on each line.


def definition(target: Any) -> tuple[Any, list[str]]:
    """Return the syntax tree and the source lines of a function or a class."""
    source = textwrap.dedent(inspect.getsource(target))
    return ast.parse(source).body[0], source.splitlines()


def docstring(target: Any, name: str) -> str:
    """Return a docstring as Markdown. It is read from the source, since Python invents one for a dataclass."""
    if not (text := ast.get_docstring(definition(target)[0])):
        raise ValueError(f"{name} is public, so it needs a docstring.")
    return re.sub(r"^    (\**\w+): ", r"- `\1`: ", text.replace("Args:\n", ""), flags=re.MULTILINE)


def annotation(node: ast.expr) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)


def signature(function: Callable[..., object], name: str) -> str:
    """Return the signature as the source spells it, which unlike `inspect.signature` is the same in every Python."""
    node, _ = definition(function)
    arguments = node.args

    def parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
        return f"{argument.arg}: {annotation(argument.annotation)}" + (f" = {ast.unparse(default)}" if default else "")

    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = [parameter(*pair) for pair in zip(arguments.args, defaults, strict=True) if pair[0].arg != "self"]
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (parameter(arguments.vararg) if arguments.vararg else ""))
    parameters += map(parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + parameter(arguments.kwarg))
    start = f"async {name}(" if isinstance(node, ast.AsyncFunctionDef) else f"{name}("
    end = ")" if node.name == "__init__" else f") -> {annotation(node.returns)}"
    if len(text := start + ", ".join(parameters) + end) > WIDTH:
        text = "\n".join([start, *(f"    {item}," for item in parameters), end])
    return f"```text\n{text}\n```"


def comment(node: ast.stmt, lines: list[str], name: str) -> str:
    """Return the comment beside an assignment, or else the one above it."""
    beside = lines[node.end_lineno - 1][node.end_col_offset :].strip()
    above = itertools.takewhile(lambda line: line.startswith("#"), map(str.strip, reversed(lines[: node.lineno - 1])))
    if not (comments := [beside] if beside else list(above)[::-1]):
        raise ValueError(f"{name} is public, so it needs a comment that says what it means.")
    return " ".join(line.removeprefix("# ") for line in comments)


def default_of(cls: Any, name: str, node: ast.AnnAssign) -> str:
    if issubclass(cls, BaseModel) and (field := cls.model_fields.get(name)):
        return "required" if field.is_required() else f"`{textwrap.shorten(repr(field.default), 60, placeholder=' …')}`"
    return f"`{ast.unparse(node.value).replace('field(default_factory=dict)', '{}')}`" if node.value else "required"


def field_rows(cls: type) -> Iterator[list[str]]:
    tree, lines = definition(cls)
    for node in tree.body:
        if isinstance(node, ast.AnnAssign) and not (name := ast.unparse(node.target)).startswith("_"):
            meaning = comment(node, lines, f"{cls.__name__}.{name}")
            yield [f"`{name}`", f"`{annotation(node.annotation)}`", default_of(cls, name, node), meaning]


def attribute_rows(cls: type) -> Iterator[list[str]]:
    tree, lines = definition(cls.__init__)
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if match := re.fullmatch(r"self\.([a-z]\w*)", ast.unparse(target)):
                yield [f"`{match[1]}`", comment(node, lines, f"{cls.__name__}.{match[1]}")]


def table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        escaped = [[cell.replace("|", r"\|") for cell in row] for row in [header, ["---"] * len(header), *rows]]
        yield "\n".join(f"| {' | '.join(row)} |" for row in escaped)


def class_blocks(cls: type) -> Iterator[str]:
    name = cls.__name__
    bases = [base for base in cls.__mro__ if base.__module__.startswith("rollbook") and base is not Options]
    public_bases = [base for base in bases[1:] if base.__name__ in PUBLIC_BASES]
    bases = [base for base in bases if base not in public_bases]
    methods = {
        node.name: getattr(cls, node.name)
        for base in bases
        for node in definition(base)[0].body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    if "__init__" in methods and name not in PASSED_TO_USERS and not issubclass(cls, Exception):
        yield signature(methods["__init__"], name)
    yield docstring(cls, name)
    yield from (f"It derives from [`{base.__name__}`](#{base.__name__.lower()})." for base in public_bases)
    yield from table(["field", "type", "default", "meaning"], [row for base in bases for row in field_rows(base)])
    if name in PASSED_TO_USERS and "__init__" in methods:
        yield from table(["attribute", "meaning"], [row for base in bases for row in attribute_rows(base)])
    for member, method in methods.items():
        if not member.startswith("_") and not hasattr(BaseModel, member):
            yield f"#### `{name}.{member}`"
            if not isinstance(method, property):
                yield signature(method, member)
            yield docstring(method.fget if isinstance(method, property) else method, f"{name}.{member}")


def module_blocks(module_name: str) -> Iterator[str]:
    module = importlib.import_module(module_name)
    yield f"## `{module_name}`"
    yield f"See: {MODULES[module_name]}."
    names = NAMES.get(module_name) or module.__all__
    for name in sorted(names, key=lambda name: inspect.isclass(getattr(module, name))):
        target = getattr(module, name)
        yield f"### `{name}`"
        if inspect.isclass(target):
            yield from class_blocks(target)
        else:
            yield from (signature(target, name), docstring(target, name))


def page() -> str:
    contents = "\n".join(f"- [`{name}`](#{name.replace('.', '')})" for name in MODULES)
    blocks = [block for name in MODULES for block in module_blocks(name)]
    return "\n\n".join([INTRODUCTION.strip(), contents, *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
