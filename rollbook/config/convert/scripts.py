"""Read the settings out of a launch script without running it. A value that only running it would give is UNKNOWN."""

import ast
import functools
import operator
import os
import re
import shlex
from pathlib import Path
from typing import Any

from rollbook.config.convert.conversion import UNKNOWN, typed
from rollbook.errors import ConfigError

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
_ASSIGNMENT = re.compile(r"(?:export\s+|local\s+)?(\w+)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?[-=]([^{}]*))?\}")
_ARITHMETIC = re.compile(r"\$\(\(((?:[^()]|\([^()]*\))*)\)\)")
_SUBSTITUTION = re.compile(r"\$\([^()]*\)|`[^`]*`|\$\{[^{}]*\}")
_HYDRA_OVERRIDE = re.compile(r"\+{0,2}([a-z_]+(?:\.\w+)+)=(.*)", re.DOTALL)
_HYDRA_CONFIG = re.compile(r"--config-name[= ](\S+)")
_TRL_COMMAND = re.compile(r"\btrl grpo\b|grpo\w*\.py")
_MAX_VALUE_CHARACTERS = 100_000
_PYTHON_NAMES = {  # By call, TRL's option for each argument. The first ones may also be passed by position.
    "GRPOTrainer": {"model": "model_name_or_path", "reward_funcs": "reward_funcs"},
    "load_dataset": {"path": "dataset_name", "name": "dataset_config", "split": "dataset_train_split"},
    "LoraConfig": {"r": "lora_r", "target_modules": "lora_target_modules"},
    "GRPOConfig": {"output_dir": "output_dir"},
}
_OBJECT_ARGUMENTS = ("args", "train_dataset", "peft_config", "processing_class")  # Other calls build these.


def shell_settings(source: bytes, path: Path) -> dict[str, Any]:
    """Return the Hydra overrides that a shell script passes to verl, or the options that it passes to `trl grpo`."""
    try:
        text = source.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    variables = {"HOME": "~"}
    settings: dict[str, Any] = {}
    depth = 0  # of `if` and `case` blocks, which may or may not run
    for line in re.sub(r"\\[ \t]*(\r\n?|\n)", " ", text).splitlines():
        command = line.strip()
        depth += bool(re.match(r"(if|case)\b", command)) - bool(re.search(r"(^|; *)(fi|esac)\b", command))
        words = _words(command, variables)
        assignment = _ASSIGNMENT.fullmatch(" ".join(words[:2] if words[:1] in (["export"], ["local"]) else words[:1]))
        if assignment:
            variables[assignment[1]] = UNKNOWN if depth > 0 else assignment[2]
            words = [word.strip("()") for word in [assignment[2], *words[1:]]]  # It may be an array of overrides.
        if _TRL_COMMAND.search(command):
            settings |= _options(words)
        elif base_config := _HYDRA_CONFIG.search(" ".join(words)):
            settings["defaults"] = [base_config[1]]
        for word in words:
            if override := _HYDRA_OVERRIDE.fullmatch(word):
                *sections, name = override[1].split(".")
                parent = functools.reduce(_subsection, sections, settings)
                value = typed(override[2])
                parent[name] = UNKNOWN if depth > 0 and parent.get(name, value) != value else value
    return settings


def python_settings(source: bytes, path: Path) -> dict[str, Any]:
    """Return the literal arguments with which a Python script builds TRL's `GRPOConfig` and `GRPOTrainer`."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid Python: {error}") from error
    assigned: dict[str, list[ast.expr]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            assigned.setdefault(node.targets[0].id, []).append(node.value)
    constants = {name: values[0] for name, values in assigned.items() if len(values) == 1}
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call)]
    settings: dict[str, Any] = {}
    for call in sorted(calls, key=lambda call: -call.lineno):  # Of two calls of one function, the first one wins.
        function = ast.unparse(call.func).rpartition(".")[2]
        if (names := _PYTHON_NAMES.get(function)) is None:
            continue
        arguments = dict(zip(names, call.args, strict=False)) | {word.arg or "**": word.value for word in call.keywords}
        for name, argument in arguments.items():
            node = constants.get(argument.id, argument) if isinstance(argument, ast.Name) else argument
            if name not in _OBJECT_ARGUMENTS:
                settings[names.get(name, name)] = _reward_names(node) if name == "reward_funcs" else _literal(node)
        if function == "GRPOTrainer" and "peft_config" in arguments:
            settings["use_peft"] = True
    if settings.get("use_peft"):
        settings = {"lora_r": 8, "lora_alpha": 8} | settings  # PEFT's defaults
    if "dataset_name" in settings and any(ast.unparse(call.func).endswith((".map", ".filter")) for call in calls):
        settings["dataset.map or dataset.filter"] = "Save the changed dataset, and name it in tasks.path."
    return settings


def _reward_names(node: ast.expr) -> list[str]:
    """Return each reward's name. In TRL's Python API, a string names a reward model."""
    items = node.elts if isinstance(node, ast.List | ast.Tuple) else [node]
    names = (f"model:{item.value!s}" if isinstance(item, ast.Constant) else ast.unparse(item) for item in items)
    return [name if name.startswith("model:") else name.partition("(")[0].rpartition(".")[2] for name in names]


def _literal(node: ast.expr) -> object:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return UNKNOWN
    return list(value) if isinstance(value, tuple | set) else value


def _subsection(section: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section.get(name), dict):
        section[name] = {}
    subsection: dict[str, Any] = section[name]
    return subsection


def _words(command: str, variables: dict[str, str]) -> list[str]:
    """Split a command into words, and expand its variables and arithmetic."""
    values: list[str] = []

    def hold(value: str) -> str:
        """Keep a value out of the text until it is split, so that its quotes and spaces stay as they are."""
        values.append(restore(value)[:_MAX_VALUE_CHARACTERS])
        return f"\0{len(values) - 1}\0"

    def restore(text: str) -> str:
        return re.sub(r"\0(\d+)\0", lambda match: values[int(match[1])], text)

    def variable(match: re.Match[str]) -> str:
        name, default = match[1] or match[2], match[3]
        fallback = UNKNOWN if default is None else _VARIABLE.sub(variable, default.strip("\"'"))
        return hold(variables.get(name) or os.environ.get(name) or fallback)

    command = command.replace("\0", "")
    while (expanded := _VARIABLE.sub(variable, command)) != command:  # A default may hold another variable.
        command = expanded
    command = _ARITHMETIC.sub(lambda match: hold(_calculate(restore(match[1]), variables)), command)
    while (expanded := _SUBSTITUTION.sub(lambda _: hold(UNKNOWN), command)) != command:
        command = expanded
    try:
        return [restore(word) for word in shlex.split(re.sub(r"(^|\s)#[^\"']*$|^#.*", "", command))]
    except ValueError:  # A quote is not closed on this line, as in the text of a long `echo`.
        return []


def _calculate(expression: str, variables: dict[str, str]) -> str:
    def value_of(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](value_of(node.left), value_of(node.right)))
        return int(variables[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node))

    try:
        return str(value_of(ast.parse(expression.strip().replace("/", "//"), mode="eval").body))
    except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        return UNKNOWN


def _options(words: list[str]) -> dict[str, object]:
    """Read `--name value`, `--name=value`, `--name first second` and `--flag`."""
    options: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = options[name.replace("-", "_")] = [value] if equals else []
        elif word.endswith(".py") or word in ("|", ">", "2>&1", "&", "$@"):  # This ends the last option's values.
            values = []
        else:
            values.append(word)
    parsed = {name: [typed(value) for value in values] or [True] for name, values in options.items()}
    return {name: values[0] if len(values) == 1 else values for name, values in parsed.items()}
