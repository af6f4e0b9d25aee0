"""Typed Python functions and methods as tools: their OpenAI schemas, and calls whose arguments are checked."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.experience import Task
from rollbook.utils.concurrency import SerialExecutor


@dataclass(frozen=True)
class ToolResult:
    """What a tool returns to give a step reward beside its output."""

    content: Any
    reward: float | None = None


@dataclass(frozen=True)
class Signature:
    """A tool as the model knows it."""

    name: str
    schema: dict[str, Any]
    arguments: type[pydantic.BaseModel]

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as their annotated types. Raises ValueError with a message for the model."""
        try:
            checked = self.arguments.model_validate(given)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ValueError(f"bad arguments for {self.name}. {'; '.join(problems)}") from None
        return {str(field.alias): getattr(checked, name) for name, field in self.arguments.model_fields.items()}


class ToolProvider:
    """One entry of `tools`: a function, or a class whose public methods are tools and which each episode makes anew."""

    def __init__(self, spec: plugins.Spec) -> None:
        self._target, self._options = plugins.check("tool", spec)
        if inspect.isclass(self._target):
            members = inspect.getmembers(self._target, inspect.isfunction)
            names = [name for name, _ in members if not name.startswith("_") and name != "close"]
            if not names:
                raise ConfigError(f"The tool class {self._target.__name__} has no public method, so it offers no tool.")
            self.signatures = [_signature(name, getattr(self._target, name), {"self"}) for name in names]
        else:
            self.signatures = [_signature(plugins.label("tool", spec), self._target, {"task", *self._options})]

    async def open(self, task: Task, lane: SerialExecutor) -> tuple[dict[str, Callable[..., Any]], Any]:
        """Each tool's function by name, and the object that holds their state, if there is one."""
        supplied = {"task": task} if "task" in inspect.signature(self._target).parameters else {}
        bound = functools.partial(self._target, **self._options, **supplied)
        if not inspect.isclass(self._target):
            return {self.signatures[0].name: bound}, None
        made = await lane.call(bound)
        return {each.name: getattr(made, each.name) for each in self.signatures}, made


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _signature(name: str, function: Callable[..., Any], hidden: set[str]) -> Signature:
    summary, _, rest = (inspect.getdoc(function) or "").partition("Args:")
    described = dict(re.findall(r"(?m)^\s+(\w+)(?: \(.*?\))?: +(.+)$", rest.partition("\n\n")[0]))
    try:
        types, fields = typing.get_type_hints(function, include_extras=True), {}
        for key, parameter in inspect.signature(function).parameters.items():
            if key in hidden or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if key not in types:
                raise TypeError(f"its parameter '{key}' has no type annotation")
            details: dict[str, Any] = {"description": described[key]} if key in described else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            # Under an alias, since names such as `json` and `schema` are taken on a pydantic model.
            fields[f"argument_{key}"] = types[key], pydantic.Field(default, alias=key, **details)
        arguments = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)  # type: ignore[call-overload]
        parameters = arguments.model_json_schema(schema_generator=_Untitled)
    except (TypeError, NameError, pydantic.PydanticUserError) as error:
        raise ConfigError(f"The tool {name} has no schema: {str(error).splitlines()[0]}") from error
    parameters = {key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")}
    function_schema = {"name": name, "description": summary.strip(), "parameters": parameters}
    return Signature(name, {"type": "function", "function": function_schema}, arguments)
