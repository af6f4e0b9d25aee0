"""The `tool_agent` workflow: a model calls tools until it gives a final response."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import Field, PrivateAttr

from rollbook.errors import ConfigError, suggest
from rollbook.experience import Task
from rollbook.explorer.chat import Chat, last_tool_calls
from rollbook.explorer.session import new_executor
from rollbook.explorer.workflows.one_turn import initial_messages
from rollbook.explorer.workflows.tool_signatures import ToolSignature
from rollbook.explorer.workflows.tools import (
    Tool,
    ToolContext,
    ToolError,
    ToolProvider,
    ToolResult,
    ToolUnavailable,
    build_provider,
)
from rollbook.plugins import Options
from rollbook.policy.messages import Message, Tools, parts_of, text_of
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.policy.tool_calls import ToolCall
from rollbook.policy.vision import media_io
from rollbook.sandbox import SandboxError
from rollbook.utils.concurrency import in_thread

_PROBE_TOOL = ToolSignature("example_tool", "", {"type": "object", "properties": {}})


class _Outcome(NamedTuple):
    message: Message
    reward: float | None = None
    error: str | None = None
    seconds: float = 0.0


class ToolAgent(Options):
    """Sends the task's prompt, and answers the model's tool calls until it makes none. The last response is scored."""

    tools: list[Any] = Field(min_length=1)  # The tools that the model may call.
    system_prompt: str | None = None  # A system message to put before the task's prompt.
    max_turns: int = Field(8, ge=1)  # The maximum number of responses in an episode.
    max_parallel_calls: int = Field(4, ge=1)  # The maximum number of tool calls in one response.
    tool_timeout: float = Field(30.0, gt=0)  # The time limit in seconds for one call.
    max_output_chars: int = Field(4000, ge=1)  # A tool's output is shortened to this many characters.
    _providers: list[ToolProvider] = PrivateAttr()

    def model_post_init(self, _: object) -> None:
        self._providers = [build_provider(spec) for spec in self.tools]
        _require_distinct_names(signature for provider in self._providers for signature in provider.signatures)

    async def __call__(self, task: Task, chat: Chat) -> None:
        async with contextlib.AsyncExitStack() as stack:
            tools = await self._open_tools(task, chat, stack)
            chat.tools = [tool.signature.schema for tool in tools.values()]
            messages = initial_messages(self.system_prompt, task.prompt)
            for turn in range(1, self.max_turns + 1):
                chat.info["num_turns"] = 2 * turn
                await chat.send(messages)
                if not (calls := last_tool_calls(chat)):
                    return
                if turn < self.max_turns:
                    messages = await self._run_calls(chat, tools, calls)
            chat.stop_reason = "max_env_steps"

    async def _open_tools(self, task: Task, chat: Chat, stack: contextlib.AsyncExitStack) -> dict[str, Tool]:
        context = ToolContext(task, stack, functools.partial(new_executor, chat), self.tool_timeout)
        tools = [tool for provider in self._providers for tool in await provider.open(context)]
        _require_distinct_names(tool.signature for tool in tools)
        return {tool.signature.name: tool for tool in tools}

    async def _run_calls(self, chat: Chat, tools: dict[str, Tool], calls: list[ToolCall]) -> list[Message]:
        """Run one response's tool calls concurrently, and return a tool message for each, in their order."""
        limit = self.max_parallel_calls
        if len(calls) > limit:
            error = f"{len(calls) - limit} more call(s) were not run: a reply may make {limit}"
            calls = [*calls[:limit], ToolCall(error=error)]
        outcomes = await asyncio.gather(*(self._run_call(chat, tools, call) for call in calls))
        for outcome in outcomes:
            if outcome.reward is not None:
                chat.reward_step(outcome.reward)
        chat.note(tool_calls=[_describe(call, outcome) for call, outcome in zip(calls, outcomes, strict=True)])
        return [outcome.message for outcome in outcomes]

    async def _run_call(self, chat: Chat, tools: dict[str, Tool], call: ToolCall) -> _Outcome:
        """Run one call. An error becomes the tool's message, unless the model cannot have caused it."""
        header = {"role": "tool", "name": call.name} if call.name else {"role": "tool"}
        try:
            if call.error:
                raise ValueError(call.error)
            if call.name not in tools:
                raise ValueError(f"there is no tool named {call.name}. {suggest(call.name or '', tools)}")
            tool = tools[call.name]
            arguments = tool.signature.validate(call.arguments)
        except ValueError as error:
            return self._failure(header, str(error), seconds=0.0)
        start = time.monotonic()
        try:
            output = await tool.call(arguments)
            result = output if isinstance(output, ToolResult) else ToolResult(output)
            message: Message = header | {"content": media_io.as_content(result.content)}
            if not media_io.is_text([message]):
                message = await in_thread(functools.partial(media_io.load_media, message))
        except (ToolUnavailable, SandboxError, ConfigError):
            raise
        except Exception as error:
            description = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
            return self._failure(header, description, time.monotonic() - start)
        return _Outcome(self._shorten(message), result.reward, seconds=time.monotonic() - start)

    def _failure(self, header: Message, error: str, seconds: float) -> _Outcome:
        message = self._shorten({**header, "content": f"Error: {error}"})
        return _Outcome(message, error=error[: self.max_output_chars], seconds=seconds)

    def _shorten(self, message: Message) -> Message:
        """Limit the text of a tool message to `max_output_chars` in all, and say how much was left out."""
        parts, remaining = [], self.max_output_chars
        for part in parts_of(message):
            if part["type"] == "text":
                text = str(part["text"])
                notice = f"\n[{len(text) - remaining} more characters were left out]" if len(text) > remaining else ""
                part = {"type": "text", "text": text[:remaining] + notice}
                remaining = max(0, remaining - len(text))
            parts.append(part)
        return {**message, "content": parts if isinstance(message["content"], list) else parts[0]["text"]}


def _describe(call: ToolCall, outcome: _Outcome) -> dict[str, object]:
    """Return a call's row for the `tool_calls` view."""
    return {
        "name": call.name,
        "arguments": call.arguments,
        "result": text_of(outcome.message, media_io.MARKERS),
        "error": outcome.error,
        "seconds": round(outcome.seconds, 6),
    }


def _require_distinct_names(signatures: Iterable[ToolSignature]) -> None:
    for name, count in Counter(signature.name for signature in signatures).items():
        if count > 1:
            raise ConfigError(f"two tools are named {name}.")


def has_tool_server(agent: ToolAgent) -> bool:
    return not all(provider.signatures for provider in agent._providers)


def tool_schemas(agent: ToolAgent) -> Tools:
    """Return the schemas that are known without starting a server."""
    return [signature.schema for provider in agent._providers for signature in provider.signatures]


def check_tool_template(agent: ToolAgent, tokenizer: ChatTokenizer) -> None:
    """Raise ConfigError unless the chat template shows the agent's tools, and writes calls that can be parsed."""
    tokenizer.check_tools(tool_schemas(agent) or [_PROBE_TOOL.schema])
    tokenizer.template.check_tool_syntax()
