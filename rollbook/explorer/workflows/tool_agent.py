"""The loop between a model and its tools."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from pydantic import Field, PrivateAttr

from rollbook.errors import ConfigError, suggest
from rollbook.experience import Task
from rollbook.explorer.chat import Chat
from rollbook.explorer.workflows import tool_parser
from rollbook.explorer.workflows.one_turn import initial_messages
from rollbook.explorer.workflows.tool_parser import Call
from rollbook.explorer.workflows.tools import Signature, ToolProvider, ToolResult
from rollbook.plugins import Options
from rollbook.policy.tokenizer import Message, parts_of, text_of
from rollbook.policy.vision import media_io
from rollbook.utils import concurrency

Tools = dict[
    str, tuple[Signature, Callable[..., Any], concurrency.SerialExecutor | None]
]  # a function has no lane of its own


class ToolAgent(Options):
    """Ask the task's prompt, and answer the model's tool calls until it makes none. Its last reply is judged."""

    tools: list[Any] = Field(min_length=1)
    system_prompt: str | None = None
    max_turns: int = Field(8, ge=1)  # replies of the model
    max_parallel_calls: int = Field(4, ge=1)  # in one reply
    tool_timeout: float = Field(30.0, gt=0)
    max_output_chars: int = Field(4000, ge=1)
    _sources: list[ToolProvider] = PrivateAttr()

    def model_post_init(self, _: Any) -> None:
        self._sources = [ToolProvider(spec) for spec in self.tools]
        names = Counter(signature.name for source in self._sources for signature in source.signatures)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ConfigError(f"two tools are named {twice[0]}.")

    async def __call__(self, task: Task, chat: Chat) -> None:
        async with contextlib.AsyncExitStack() as stack:
            tools = await self._open(task, chat, stack)
            chat.tools = [signature.schema for signature, *_ in tools.values()]
            messages = initial_messages(self.system_prompt, task.prompt)
            for turn in range(1, self.max_turns + 1):
                chat.info["num_turns"] = 2 * turn
                response = await chat.send(messages)
                if not (calls := tool_parser.parse(response, chat._last_stop_string())):
                    return
                if turn < self.max_turns:
                    messages = await self._answer(chat, tools, calls)
            chat.stop_reason = "max_env_steps"

    async def _open(self, task: Task, chat: Chat, stack: contextlib.AsyncExitStack) -> Tools:
        tools: Tools = {}
        for source in self._sources:
            lane = stack.enter_context(concurrency.SerialExecutor(chat._settings.shared_loop))
            functions, state = await source.open(task, lane)
            if hasattr(state, "close"):
                stack.push_async_callback(self._close, state, lane)
            tools |= {s.name: (s, functions[s.name], None if state is None else lane) for s in source.signatures}
        return tools

    async def _close(self, state: Any, lane: concurrency.SerialExecutor) -> None:
        with contextlib.suppress(TimeoutError):  # behind a call that is stuck
            await lane.call(state.close, timeout=self.tool_timeout)

    async def _answer(self, chat: Chat, tools: Tools, calls: list[Call]) -> list[Message]:
        """Run a reply's calls side by side, and give a message for each, in their order."""
        limit = self.max_parallel_calls
        if len(calls) > limit:
            surplus = f"{len(calls) - limit} more call(s) were not run: a reply may make {limit}"
            calls = [*calls[:limit], Call(problem=surplus)]
        results = await asyncio.gather(*(self._run(chat, tools, call) for call in calls))
        noted = []
        for call, (message, reward) in zip(calls, results, strict=True):
            noted.append({"name": call.name, "arguments": call.arguments, "result": text_of(message, media_io.MARKERS)})
            if reward is not None:
                chat.reward_step(reward)
        chat.note(tool_calls=noted)
        return [message for message, _ in results]

    async def _run(self, chat: Chat, tools: Tools, call: Call) -> tuple[Message, float | None]:
        named = {"role": "tool"} | ({"name": call.name} if call.name else {})
        try:
            if call.problem:
                raise ValueError(call.problem)
            if call.name not in tools:
                raise ValueError(f"there is no tool named {call.name}. {suggest(call.name or '', tools)}")
            signature, function, lane = tools[call.name]
            bound = functools.partial(function, **signature.check(call.arguments))
        except ValueError as error:
            return self._shorten(named | {"content": f"Error: {error}"}), None
        try:
            with (
                contextlib.nullcontext(lane) if lane else concurrency.SerialExecutor(chat._settings.shared_loop) as own
            ):
                result = await own.call(bound, timeout=self.tool_timeout)
            result = result if isinstance(result, ToolResult) else ToolResult(result)
            message: Message = named | {"content": media_io.as_content(result.content)}
            loaded = (
                message if media_io.is_text([message]) else await concurrency.in_thread(lambda: media_io.load(message))
            )
        except Exception as error:
            return self._shorten(named | {"content": f"Error: {type(error).__name__}: {error}"}), None
        return self._shorten(loaded), result.reward

    def _shorten(self, message: Message) -> Message:
        parts, room = [], self.max_output_chars
        for part in parts_of(message):
            if part["type"] == "text":
                text = str(part["text"])
                left_out = f"\n[{len(text) - room} more characters were left out]" if len(text) > room else ""
                part, room = {"type": "text", "text": text[:room] + left_out}, max(0, room - len(text))
            parts.append(part)
        return {**message, "content": parts if isinstance(message["content"], list) else parts[0]["text"]}
