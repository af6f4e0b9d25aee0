"""Turn typed Python functions and methods into tools: derive their OpenAI schemas, and validate their arguments."""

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
    """A tool returns this to give a step reward along with its output."""

    content: Any
    reward: float | None = None


@dataclass(frozen=True)
class ToolSignature:
    """A tool's name and OpenAI schema, and the pydantic model that validates its arguments."""

    name: str
    schema: dict[str, Any]
    arguments: type[pydantic.BaseModel]

    def validate(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """Return the arguments converted to their annotated types, or raise ValueError with a message for the model."""
        try:
            validated = self.arguments.model_validate(arguments)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            raise ValueError(f"bad arguments for {self.name}. {'; '.join(problems)}") from None
        return {str(field.alias): getattr(validated, name) for name, field in self.arguments.model_fields.items()}


class ToolProvider:
    """One entry of `tools`: a function, or a class that each episode instantiates, whose public methods are tools."""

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

    async def open(self, task: Task, executor: SerialExecutor) -> tuple[dict[str, Callable[..., object]], Any]:
        """Return each tool's function by name, and the class's instance, or None if the provider is a function."""
        supplied = {"task": task} if "task" in inspect.signature(self._target).parameters else {}
        bound = functools.partial(self._target, **self._options, **supplied)
        if not inspect.isclass(self._target):
            return {self.signatures[0].name: bound}, None
        instance = await executor.call(bound)
        return {signature.name: getattr(instance, signature.name) for signature in self.signatures}, instance


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Generates schemas without titles, which only repeat the names and cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _signature(name: str, function: Callable[..., object], hidden: set[str]) -> ToolSignature:
    """Derive a signature from the annotations and the `Args:` section. The model does not see `hidden` parameters."""
    summary, _, args_section = (inspect.getdoc(function) or "").partition("Args:")
    descriptions = dict(re.findall(r"(?m)^\s+(\w+)(?: \(.*?\))?: +(.+)$", args_section.partition("\n\n")[0]))
    try:
        types = typing.get_type_hints(function, include_extras=True)
        fields = {}
        for key, parameter in inspect.signature(function).parameters.items():
            if key in hidden or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if key not in types:
                raise TypeError(f"its parameter '{key}' has no type annotation")
            details: dict[str, Any] = {"description": descriptions[key]} if key in descriptions else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            # The field needs an alias, because names such as `json` and `schema` are taken on a pydantic model.
            fields[f"argument_{key}"] = types[key], pydantic.Field(default, alias=key, **details)
        arguments = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)  # type: ignore[call-overload]
        parameters = arguments.model_json_schema(schema_generator=_SchemaWithoutTitles)
    except (TypeError, NameError, pydantic.PydanticUserError) as error:
        raise ConfigError(f"The tool {name} has no schema: {str(error).splitlines()[0]}") from error
    parameters = {key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")}
    function_schema = {"name": name, "description": summary.strip(), "parameters": parameters}
    return ToolSignature(name, {"type": "function", "function": function_schema}, arguments)
