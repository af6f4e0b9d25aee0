"""The kinds of entry in `tools`: a typed function, a class, a JSON schema with a function, and a server of tools."""

import contextlib
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.experience import Task
from rollbook.explorer.workflows.tool_signatures import ToolSignature, from_annotations, from_schema
from rollbook.utils.concurrency import SerialExecutor


@dataclass(frozen=True)
class ToolResult:
    """A tool returns this to give a step reward along with its output."""

    content: Any  # The output that the model reads.
    reward: float | None = None  # The step reward for the response that made the call.


class ToolError(Exception):
    """A call failed, and this message is all that the model should read about it."""


class ToolUnavailable(Exception):
    """A tool raises this if it fails through no fault of the model's. The episode fails instead of being scored."""


@dataclass(frozen=True)
class Tool:
    """A tool that is ready for one episode. `call` takes the validated arguments."""

    signature: ToolSignature
    call: Callable[[Mapping[str, object]], Awaitable[object]]


@dataclass(frozen=True)
class ToolContext:
    """What an episode offers to its tools. `stack` is closed when the episode ends."""

    task: Task
    stack: contextlib.AsyncExitStack
    new_executor: Callable[[], SerialExecutor]
    timeout: float  # seconds for one call


class ToolProvider(ABC):
    """One entry of `tools`. Building it starts nothing, because the launcher does so to check the config."""

    @property
    def signatures(self) -> Sequence[ToolSignature]:
        """The tools that are known before an episode starts. A server's are not."""
        return ()

    @abstractmethod
    async def open(self, context: ToolContext) -> list[Tool]:
        """Return the tools for one episode."""


ToolSpec = plugins.Spec | Callable[..., object]  # Python code may pass a function or a class instead of its name.


def build_provider(spec: ToolSpec) -> ToolProvider:
    if isinstance(spec, Mapping) and "name" not in spec and spec.keys() & {"function", "schema"}:
        if spec.keys() != {"function", "schema"}:
            raise ConfigError("Write a tool that has a JSON schema as {function: file.py:object, schema: {...}}.")
        function, options = _resolve(spec["function"])
        if inspect.isclass(function):
            raise ConfigError(f"A schema describes one function, but {function.__name__} is a class.")
        return _Function(function, options, from_schema(spec["schema"], function, _supplied_names(function, options)))
    target, options = _resolve(spec)
    if not inspect.isclass(target):
        name = getattr(spec, "__name__", type(spec).__name__) if callable(spec) else plugins.label("tool", spec)
        return _Function(target, options, from_annotations(name, target, _supplied_names(target, options)))
    return target(**options) if issubclass(target, ToolProvider) else _Class(target, options)


class _Function(ToolProvider):
    """A function, whose calls may run at once."""

    def __init__(self, function: Callable[..., object], options: dict[str, Any], signature: ToolSignature) -> None:
        self._function, self._options, self._signature = function, options, signature

    @property
    def signatures(self) -> Sequence[ToolSignature]:
        return [self._signature]

    async def open(self, context: ToolContext) -> list[Tool]:
        function = _bind(self._function, self._options, context.task)

        async def call(arguments: Mapping[str, object]) -> object:
            with context.new_executor() as executor:
                return await executor.call(functools.partial(function, **arguments), timeout=context.timeout)

        return [Tool(self._signature, call)]


class _Class(ToolProvider):
    """A class that each episode instantiates. Its public methods are the tools, and they run one at a time."""

    def __init__(self, tool_class: type, options: dict[str, Any]) -> None:
        self._class, self._options = tool_class, options
        not_tools = {"close", *(dir(pydantic.BaseModel) if issubclass(tool_class, pydantic.BaseModel) else ())}
        self._signatures = [
            from_annotations(name, method, {"self"})
            for name, method in inspect.getmembers(tool_class, inspect.isfunction)
            if not name.startswith("_") and name not in not_tools
        ]
        if not self._signatures:
            raise ConfigError(f"The tool class {tool_class.__name__} has no public method, so it offers no tool.")

    @property
    def signatures(self) -> Sequence[ToolSignature]:
        return self._signatures

    async def open(self, context: ToolContext) -> list[Tool]:
        executor = context.stack.enter_context(context.new_executor())
        instance = await executor.call(_bind(self._class, self._options, context.task))

        async def call(name: str, arguments: Mapping[str, object]) -> object:
            method = functools.partial(getattr(instance, name), **arguments)
            return await executor.call(method, timeout=context.timeout)

        async def close() -> None:
            with contextlib.suppress(TimeoutError):  # `close` may be queued behind a call that is stuck.
                await executor.call(instance.close, timeout=context.timeout)

        if hasattr(instance, "close"):
            context.stack.push_async_callback(close)
        return [Tool(signature, functools.partial(call, signature.name)) for signature in self._signatures]


def _resolve(spec: ToolSpec) -> tuple[Callable[..., Any], dict[str, Any]]:
    return (spec, {}) if callable(spec) else plugins.check("tool", spec)


def _takes_task(target: Callable[..., object]) -> bool:
    return "task" in inspect.signature(target).parameters


def _supplied_names(function: Callable[..., object], options: Mapping[str, object]) -> set[str]:
    """Return the parameters that Rollbook fills in, and that the model therefore neither sees nor sets."""
    return {*options, "task"} if _takes_task(function) else set(options)


def _bind(target: Callable[..., object], options: Mapping[str, object], task: Task) -> Callable[..., object]:
    return functools.partial(target, **options, **({"task": task} if _takes_task(target) else {}))
