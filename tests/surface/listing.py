"""List Rollbook's public surface, one fact per line. `python -m tests.surface.listing` adds new ones to public.txt."""

import dataclasses
import enum
import importlib
import inspect
import json
import tempfile
from pathlib import Path
from typing import get_args

import typer.main
from pydantic import BaseModel

from rollbook import open_buffer, plugins
from rollbook.analysis.doctor.context import Finding
from rollbook.analysis.status import status
from rollbook.cli.main import app
from rollbook.config import Config
from rollbook.config.schema import RewardOptions
from rollbook.coordinator.flow_control import RunLimits
from rollbook.coordinator.workers import Worker
from rollbook.data.record_format import COLUMNS

PINNED = Path(__file__).with_name("public.txt")
MODULES = [
    "",
    ".operators",
    ".explorer.rewards",
    ".explorer.workflows",
    ".trainer.algorithms",
    ".envs.mahjong",
    ".policy",
    ".sandbox",
    ".testing",
    ".data.sft",
]
NAMES = {"rollbook.data.sft": ["records_from_messages"]}  # These modules are otherwise private.
VIEWS = ["experiences", "training_log", "metrics", "failures", "tasks", "task_history", "tool_calls"]
VIEWS += ["served_episodes", "pending_calls"]

# Rollbook creates these classes and passes them to user code. These attributes are public, but not the constructors.
PASSED_TO_USERS = {
    "Buffer": [],
    "Run": ["dir"],
    "Lease": ["groups"],
    "Chat": ["episode_id", "evaluating", "info", "member", "messages", "stop_reason", "tools"],
    "Table": ["episode_id", "evaluating", "info", "member"],
    "Seat": [],
    "Tokens": [],
    "State": [],
}
ATTRIBUTES = PASSED_TO_USERS | {"Game": ["fan", "over", "seat", "winner"]}


def signature(function):
    """Return the signature without its annotations, which a release may refine."""
    parameters = (
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(function).parameters.values()
    )
    return str(inspect.Signature(list(parameters))) + (" is async" if inspect.iscoroutinefunction(function) else "")


def options(model, prefix):
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)), None)
        if inner is not field.annotation:
            yield f"{prefix}{name} " + (
                "is required"
                if field.is_required()
                else f"= {json.dumps(field.get_default(call_default_factory=True), default=str)}"
            )
        yield from (f"{prefix}{name} may be {kind}" for kind in kinds if isinstance(kind, str))
        if inner:
            yield from options(inner, f"{prefix}{name}.")


def members(cls, name):
    yield from (
        f"{name} derives from {base.__name__}"
        for base in cls.__mro__[1:]
        if base.__name__ in ("RollbookError", "Algorithm")
    )
    for attribute in ATTRIBUTES.get(cls.__name__, ()):
        assert any(f"self.{attribute}" in inspect.getsource(base) for base in _rollbook_bases(cls)), attribute
        yield f"{name}.{attribute}"
    if issubclass(cls, BaseModel):
        yield from options(cls, f"{name}: ")
        yield from (f"{name}.{variable}" for variable in cls.__class_vars__ if not variable.startswith("_"))
    elif cls.__name__ not in PASSED_TO_USERS and not issubclass(cls, Exception):
        yield f"{name}{signature(cls)}"
    yield from (f"{name}.{field.name}" for field in (dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()))
    for member in {member for base in _rollbook_bases(cls) for member in vars(base)}:
        if member.startswith(("_", "model_")) and member != "__call__":
            continue
        if inspect.isfunction(value := inspect.getattr_static(cls, member)):
            yield f"{name}.{member}{signature(value)}"
        elif isinstance(value, property):
            yield f"{name}.{member}"


def _rollbook_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("rollbook")]


def exports():
    for module in (importlib.import_module(f"rollbook{suffix}") for suffix in MODULES):
        for name in NAMES.get(module.__name__) or module.__all__:
            target, name = getattr(module, name), f"python {module.__name__}.{name}"
            yield from [name, *members(target, name)] if inspect.isclass(target) else [name + signature(target)]


def components():
    for kind, named in plugins.BUILT_IN.items():
        for name, path in named.items():
            module, _, attribute = path.partition(":")
            target = getattr(importlib.import_module(f"rollbook.{module}"), attribute)
            if inspect.isclass(target) and issubclass(target, BaseModel):
                yield from [f"{kind} {name}", *options(target, f"{kind} {name}: ")]
            else:
                yield f"{kind} {name}{signature(target)}"
    yield from options(RewardOptions, "any reward: ")


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter.name for parameter in command.params if parameter.param_type_name == "argument"]
        yield " ".join([f"command {name}", *arguments])
        for option in (
            parameter for parameter in command.params if parameter.param_type_name == "option" and not parameter.hidden
        ):
            yield f"command {name} {option.opts[0]} = {option.default}"
            choices = type(option.default) if isinstance(option.default, enum.Enum) else ()
            yield from (f"command {name} {option.opts[0]} may be {choice}" for choice in choices)


def results():
    with tempfile.TemporaryDirectory() as folder, open_buffer(f"sqlite:///{folder}/book.db") as buffer:
        for view in VIEWS:
            with buffer._storage.query(f"SELECT * FROM {view}") as (columns, _):
                yield from (f"view {view}: column {number} is {name}" for number, name in enumerate(columns, 1))
        with Worker(buffer._storage, "explorer", RunLimits(1, 1), {}):
            run_status = buffer._storage.read(status)
        for key, value in (run_status | {"workers": run_status["workers"][0]}).items():
            yield f"json status: {key}"
            yield from (f"json status: {key}.{inner}" for inner in (value if isinstance(value, dict) else ()))
    yield from (f"exported column {name}" for name in COLUMNS)
    yield from (f"json doctor: {field.name}" for field in dataclasses.fields(Finding))


def facts():
    return {*exports(), *options(Config, "config "), *components(), *commands(), *results()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(facts() | pinned())))
