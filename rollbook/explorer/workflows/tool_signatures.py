"""A tool's OpenAI schema and the validation of its arguments, from type annotations or from a JSON schema."""

import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from rollbook.errors import ConfigError


@dataclass(frozen=True)
class ToolSignature:
    """`validate` returns the arguments to call the tool with, or raises ValueError with a message for the model."""

    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    validate: Callable[[Mapping[str, object]], dict[str, object]] = dict

    @property
    def schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def from_annotations(name: str, function: Callable[..., object], hidden: set[str]) -> ToolSignature:
    """Derive a signature from the annotations and the `Args:` section. The model does not see `hidden` parameters."""
    summary, _, args_section = (inspect.getdoc(function) or "").partition("Args:")
    descriptions = dict(re.findall(r"(?m)^\s+(\w+)(?: \(.*?\))?: +(.+)$", args_section.partition("\n\n")[0]))
    try:
        model = _arguments_model(name, function, hidden, descriptions)
        parameters = model.model_json_schema(schema_generator=_SchemaWithoutTitles)
    except (TypeError, NameError, pydantic.PydanticUserError) as error:
        raise ConfigError(f"The tool {name} has no schema: {str(error).splitlines()[0]}") from error

    def validate(arguments: Mapping[str, object]) -> dict[str, object]:
        try:
            validated = model.model_validate(arguments)
        except pydantic.ValidationError as error:
            raise _bad_arguments(name, ((detail["loc"], detail["msg"]) for detail in error.errors())) from None
        return {str(field.alias): getattr(validated, key) for key, field in model.model_fields.items()}

    parameters = {key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")}
    return ToolSignature(name, summary.strip(), parameters, validate)


def from_schema(schema: object, function: Callable[..., object], hidden: set[str]) -> ToolSignature:
    """Read a tool definition in OpenAI's, Anthropic's or MCP's form. The model may not set `hidden` parameters."""
    import jsonschema  # It is slow to import.
    import referencing

    definition = schema.get("function", schema) if isinstance(schema, Mapping) else None
    if not isinstance(definition, Mapping) or not isinstance(name := definition.get("name"), str) or not name:
        raise ConfigError(f"A tool's schema needs a name, a description and parameters, but it is {schema!r:.80}.")
    parameter_keys = [key for key in ("parameters", "input_schema", "inputSchema") if key in definition]
    parameters: dict[str, Any]
    parameters = definition[parameter_keys[0]] if parameter_keys else {"type": "object", "properties": {}}
    try:
        jsonschema.Draft202012Validator.check_schema(parameters)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"The parameters of the tool {name} are not a JSON schema: {error.message}.") from error
    _check_function_fits(name, function, parameters.get("properties", {}).keys(), hidden)
    # Unless the schema allows others, the model gets only the arguments that it lists. No `$ref` is ever downloaded.
    closed_schema = {"unevaluatedProperties": False, **parameters}
    validator = jsonschema.Draft202012Validator(closed_schema, registry=referencing.Registry())

    def validate(arguments: Mapping[str, object]) -> dict[str, object]:
        problems = [(error.path, error.message) for error in validator.iter_errors(arguments)]
        problems += [([key], "there is no such argument") for key in arguments if key in hidden]
        if problems:
            raise _bad_arguments(name, problems)
        return dict(arguments)

    return ToolSignature(name, definition.get("description") or "", parameters, validate)


def _check_function_fits(name: str, function: Callable[..., object], listed: Iterable[str], hidden: set[str]) -> None:
    try:
        inspect.signature(function).bind(**dict.fromkeys(hidden), **dict.fromkeys(listed))
    except TypeError as error:
        raise ConfigError(f"The function of the tool {name} does not fit its schema: {error}.") from error


def _arguments_model(
    name: str, function: Callable[..., object], hidden: set[str], descriptions: Mapping[str, str]
) -> type[pydantic.BaseModel]:
    types = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for key, parameter in inspect.signature(function).parameters.items():
        if key in hidden or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if key not in types:
            raise TypeError(f"its parameter '{key}' has no type annotation")
        details: dict[str, Any] = {"description": descriptions[key]} if key in descriptions else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        # The field needs an alias, because names such as `json` and `schema` are taken on a pydantic model.
        fields[f"argument_{key}"] = types[key], pydantic.Field(default, alias=key, **details)
    return pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)


def _bad_arguments(name: str, problems: Iterable[tuple[Iterable[object], str]]) -> ValueError:
    """Return the error for a list of problems, each of which is the path of an argument and a message."""
    lines = (f"{'.'.join(map(str, path))}: {message}".removeprefix(": ") for path, message in problems)
    return ValueError(f"bad arguments for {name}. {'; '.join(lines)}")


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Generates schemas without titles, which only repeat the names and cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
