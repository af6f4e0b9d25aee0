"""The `tool_agent` workflow: a model calls tools until it gives a final response."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import Field, PrivateAttr

from rollbook.errors import ConfigError, suggest
from rollbook.experience import Task
from rollbook.explorer.chat import Chat, last_tool_calls
from rollbook.explorer.session import new_executor
from rollbook.explorer.workflows.one_turn import initial_messages
from rollbook.explorer.workflows.tools import ToolProvider, ToolResult, ToolSignature
from rollbook.plugins import Options
from rollbook.policy.messages import Message, Tools, parts_of, text_of
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.policy.tool_calls import ToolCall
from rollbook.policy.vision import media_io
from rollbook.utils.concurrency import SerialExecutor, in_thread


class _Tool(NamedTuple):
    signature: ToolSignature
    function: Callable[..., object]
    executor: SerialExecutor | None  # An object's methods share one. Each call of a plain function gets its own.


class _Outcome(NamedTuple):
    message: Message
    reward: float | None = None
    error: str | None = None
    seconds: float = 0.0


class ToolAgent(Options):
    """Sends the task's prompt, and answers the model's tool calls until it makes none. The last response is scored."""

    tools: list[Any] = Field(min_length=1)
    system_prompt: str | None = None
    max_turns: int = Field(8, ge=1)  # responses of the model
    max_parallel_calls: int = Field(4, ge=1)  # tool calls in one response
    tool_timeout: float = Field(30.0, gt=0)
    max_output_chars: int = Field(4000, ge=1)
    _providers: list[ToolProvider] = PrivateAttr()

    def model_post_init(self, _: object) -> None:
        self._providers = [ToolProvider(spec) for spec in self.tools]
        names = Counter(signature.name for provider in self._providers for signature in provider.signatures)
        if duplicates := [name for name, count in names.items() if count > 1]:
            raise ConfigError(f"two tools are named {duplicates[0]}.")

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

    async def _open_tools(self, task: Task, chat: Chat, stack: contextlib.AsyncExitStack) -> dict[str, _Tool]:
        tools = {}
        for provider in self._providers:
            executor = stack.enter_context(new_executor(chat))
            functions, instance = await provider.open(task, executor)
            if hasattr(instance, "close"):
                stack.push_async_callback(self._close, instance.close, executor)
            shared_executor = None if instance is None else executor
            for signature in provider.signatures:
                tools[signature.name] = _Tool(signature, functions[signature.name], shared_executor)
        return tools

    async def _close(self, close: Callable[[], object], executor: SerialExecutor) -> None:
        with contextlib.suppress(TimeoutError):  # `close` may be queued behind a call that is stuck.
            await executor.call(close, timeout=self.tool_timeout)

    async def _run_calls(self, chat: Chat, tools: dict[str, _Tool], calls: list[ToolCall]) -> list[Message]:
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

    async def _run_call(self, chat: Chat, tools: dict[str, _Tool], call: ToolCall) -> _Outcome:
        """Run one call. Any error becomes the tool's message, for the model to read."""
        header = {"role": "tool", "name": call.name} if call.name else {"role": "tool"}
        try:
            if call.error:
                raise ValueError(call.error)
            if call.name not in tools:
                raise ValueError(f"there is no tool named {call.name}. {suggest(call.name or '', tools)}")
            tool = tools[call.name]
            function = functools.partial(tool.function, **tool.signature.validate(call.arguments))
        except ValueError as error:
            return self._failure(header, str(error), seconds=0.0)
        start = time.monotonic()
        try:
            with contextlib.nullcontext(tool.executor) if tool.executor else new_executor(chat) as executor:
                output = await executor.call(function, timeout=self.tool_timeout)
            result = output if isinstance(output, ToolResult) else ToolResult(output)
            message: Message = header | {"content": media_io.as_content(result.content)}
            if not media_io.is_text([message]):
                message = await in_thread(functools.partial(media_io.load_media, message))
        except Exception as error:
            return self._failure(header, f"{type(error).__name__}: {error}", time.monotonic() - start)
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


def tool_schemas(agent: ToolAgent) -> Tools:
    return [signature.schema for provider in agent._providers for signature in provider.signatures]


def check_tool_template(agent: ToolAgent, tokenizer: ChatTokenizer) -> None:
    """Raise ConfigError unless the chat template shows the agent's tools, and writes calls that can be parsed."""
    tokenizer.check_tools(tool_schemas(agent))
    tokenizer.template.check_tool_syntax()
