"""`Chat`, through which a workflow talks to a language model. It records every call, including truncated ones."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollbook.buffer import conversation
from rollbook.engines.base import Generation, LanguageEngine
from rollbook.errors import ConfigError, EngineLost
from rollbook.experience import Experience, require_finite
from rollbook.explorer import token_history
from rollbook.explorer.agent_tool_calls import with_tool_results
from rollbook.explorer.call_tree import CallTree
from rollbook.explorer.endpoint import Endpoint, open_endpoint
from rollbook.explorer.episode import Episode, to_components
from rollbook.explorer.model_call import ModelCall, response_message, reusable_tokens, stop_string
from rollbook.explorer.session import EpisodeSession, SamplingConfig, Truncated
from rollbook.policy import thinking
from rollbook.policy.chat_template import is_prefill
from rollbook.policy.messages import Message, Tools
from rollbook.policy.tool_calls import ToolCall
from rollbook.policy.vision import media_io
from rollbook.serving.backend import CONTEXT_FULL, Call, Completion, Refusal
from rollbook.utils.concurrency import in_thread, on_loop


class Chat(EpisodeSession):
    """One episode's conversation. The model sees `messages`, which a workflow may edit, and the schemas in `tools`."""

    def __init__(
        self, engine: LanguageEngine, sampling: SamplingConfig, task_id: str, group_id: str, member: int
    ) -> None:
        super().__init__(sampling, task_id, group_id, member)
        self.messages: list[Message] = []  # The conversation so far.
        self.tools: list[Mapping[str, Any]] = []  # The OpenAI schemas of the tools that the model may call.
        self.stop_reason: str | None = None  # If set, it replaces the last response's own, unless that was truncated.
        self._engine = engine
        self._calls = CallTree(engine, sampling, task_id, self.episode_id)
        self._records = self._calls.records  # `send` adds its records to those of `complete`.
        self._previous_turn: token_history.PreviousTurn | None = None
        self._conversation: conversation.Conversation | None = None  # the last `send`'s, as its record stores it
        self._initial_message_count = 0  # The first prompt's messages are never dropped.
        self._dropped_turns = 0
        self._last_turn = ""  # the last response, after the part of its turn that was in the prompt

    async def send(
        self,
        prompt: str | Sequence[Any],
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Add a user message, as text or a list of parts, or else a list of messages. Return the model's response.

        If the last of the messages is the assistant's, the model continues it, and the response is that continuation.
        If the prompt does not fit or the response is truncated, this does not return, and the episode ends there.
        For this call only, `temperature` and `max_tokens` replace the config's, and `stop` adds to `explorer.stop`.
        """
        sampling = self._sampling.for_one_call(temperature, max_tokens, stop)
        return await self._call_on_engine_loop(self._send, _as_messages(prompt), sampling)

    async def complete(
        self,
        messages: Sequence[Message],
        tools: Tools | None = None,
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> dict[str, Any]:
        """Return the assistant's next message, in OpenAI's form, for a history that the caller keeps.

        Calls may run at once, and their histories may be unrelated. Truncation and the options work as in `send`.
        """
        if not messages or not _are_messages(messages):
            raise TypeError(f"chat.complete takes a list of messages, not {messages!r:.60}.")
        call = Call(_as_messages(messages), list(tools or ()))
        sampling = self._sampling.for_one_call(temperature, max_tokens, stop)
        return await self._call_on_engine_loop(self._complete_or_end, call, sampling, in_order=False)

    @contextlib.asynccontextmanager
    async def endpoint(self) -> AsyncIterator[Endpoint]:
        """Serve this episode over OpenAI's and Anthropic's APIs for an `async with` block. Every call is recorded.

        The block gets an object with the base `url`, the API `key`, and `env`, the variables that either SDK reads.
        """
        served = _ServedChat(self)
        try:
            async with open_endpoint(served, self._sampling, self._engine_loop) as endpoint:
                yield endpoint
        finally:
            await on_loop(self._engine_loop, served.close())

    def reward_step(self, reward: float) -> None:
        """Give the last response a step reward, which is added to the episode's reward."""
        record = self._last_record()
        rewards = np.zeros(len(record.tokens)) if record.step_rewards is None else record.step_rewards.copy()
        rewards[-1] += require_finite("a step's reward", reward)
        total = record.info.get("step_reward", 0.0) + float(reward)
        self._records[-1] = record.replace(step_rewards=rewards, info=record.info | {"step_reward": total})

    def note(self, **facts: Any) -> None:
        """Add entries to the `info` of the last response's record only."""
        record = self._last_record()
        self._records[-1] = record.replace(info=record.info | facts)

    def _episodes(self) -> list[Episode]:
        return [Episode(self.episode_id, with_tool_results(self._records, self._calls.calls.values()), self.messages)]

    def _apply_result(self, episodes: list[Episode], result: object) -> None:
        [episode] = episodes
        if not episode.records:
            raise RuntimeError("the workflow never called `await chat.send(...)`, nor the model in another way")
        last = episode.records[-1]
        episode.info = last.replace(info=self.info).info  # This fails the workflow if its `info` is not JSON.
        if episode.finished:
            episode.records[-1] = last.replace(stop_reason=self.stop_reason or last.stop_reason)
            episode.scores = {} if result is None else {"workflow": (1.0, to_components(result))}

    def _ended(self) -> bool:
        return super()._ended() or self._calls.is_truncated

    def _last_record(self) -> Experience:
        if self._ended():
            raise Truncated
        if not self._records:
            raise RuntimeError("there is no response yet: call `await chat.send(...)` first")
        return self._records[-1]

    async def _complete(self, call: Call, sampling: SamplingConfig) -> Completion:
        try:
            completion = await self._calls.complete(call, sampling)
        except (ConfigError, EngineLost) as error:
            self._engine_error = error
            raise
        self.messages[:] = self._calls.messages
        return completion

    async def _complete_or_end(self, call: Call, sampling: SamplingConfig) -> dict[str, Any]:
        try:
            completion = await self._complete(call, sampling)
        except (Refusal, ConfigError, EngineLost) as error:
            if isinstance(error.__cause__, ConfigError):  # The model cannot take tools or images, in any episode.
                raise error.__cause__ from None
            if isinstance(error, Refusal) and error.code == CONTEXT_FULL:
                self._calls.end_if_overflowed()
            if not self._ended():
                raise
        if self._ended():
            raise Truncated
        return completion.message

    async def _send(self, new_messages: list[Message], sampling: SamplingConfig) -> str:
        messages, prompt = await self._prepare(new_messages, sampling)
        turn, new_count = self._calls.next_turn, len(new_messages)
        call = ModelCall.of(self._engine, sampling, self.episode_id, turn, prompt, messages, self.tools, new_count)
        generation = await self._generate(call)
        record = self._record(call, generation)
        if generation.finish_reason != "stop":
            raise Truncated
        self._last_turn = call.beginning + record.response
        message = response_message(record, call.beginning)
        self.messages[:] = [*call.messages, message]
        sampled = reusable_tokens(record, generation)
        self._previous_turn = token_history.PreviousTurn(prompt, sampled, record.response, message) if sampled else None
        return record.response

    async def _prepare(
        self, new_messages: list[Message], sampling: SamplingConfig
    ) -> tuple[list[Message], token_history.Prompt]:
        """Return the conversation with the new messages, and its prompt. Images and videos are read in a thread."""
        if self.tools and not self._records:
            self._engine.tokenizer.check_tools(self.tools)
        messages = [*self.messages, *new_messages]
        if not self.messages or not self._conversation:
            self._initial_message_count, self._dropped_turns = len(messages) - is_prefill(messages), 0
        if self._previous_turn and self._previous_turn.message not in messages:
            self._previous_turn = None  # The workflow has rewritten the last response.
        if media_io.is_text(messages):
            return self._build_prompt(messages, sampling)
        return await in_thread(lambda: self._build_prompt(messages, sampling))

    def _build_prompt(
        self, messages: list[Message], sampling: SamplingConfig
    ) -> tuple[list[Message], token_history.Prompt]:
        """Tokenize the messages. `drop_old_turns` drops the oldest turns, never the newest, until a response fits."""
        messages = [media_io.load_media(message) for message in messages]
        engine = self._engine
        max_length = min(sampling.max_prompt_tokens or engine.max_model_len, engine.max_model_len)
        target_length = min(max_length, engine.max_model_len - sampling.max_response_tokens)
        while True:
            prompt = token_history.build(engine.tokenizer, messages, self.tools, self._previous_turn, max_length)
            droppable = range(self._initial_message_count, len(messages) - prompt.is_prefilled)
            turn_starts = [index for index in droppable if messages[index]["role"] == "assistant"]
            if not sampling.drop_old_turns or prompt.length <= target_length or len(turn_starts) < 2:
                return messages, prompt
            del messages[turn_starts[0] : turn_starts[1]]
            self._dropped_turns += 1

    async def _generate(self, call: ModelCall) -> Generation:
        """Run a call. If it is cancelled, record what was sampled until then."""

        def record_aborted(generating: asyncio.Future[Generation]) -> None:
            try:
                self._record(call, generating.result())
            except Exception as error:
                self._engine_failed(error)

        try:
            return await call.generate(on_cancel=record_aborted)
        except Exception as error:
            raise self._engine_failed(error) from error.__cause__

    def _record(self, call: ModelCall, generation: Generation) -> Experience:
        record = call.record(generation, self._conversation, self._task_id, self._calls.next_turn, self._dropped_turns)
        self._conversation = conversation.conversation_of(record, self._conversation)
        self._calls.append(record)
        return record


class _ServedChat:
    """A chat as the HTTP layer sees it, for as long as one endpoint is open. It runs on the engine's loop."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._is_open = chat, True
        self._running: set[asyncio.Task[Completion]] = set()

    async def complete(self, call: Call) -> Completion:
        chat = self._chat
        if self._is_open and not chat._closed:
            completing = asyncio.create_task(chat._complete(call, chat._sampling))
            for running in (self._running, chat._running_calls):
                running.add(completing)
                completing.add_done_callback(running.discard)
            try:
                return await completing
            except asyncio.CancelledError:
                if completing.done() and not completing.cancelled():  # It is recorded, so the caller must discard it.
                    return completing.result()
                if (request := asyncio.current_task()) and request.cancelling():  # The client has disconnected.
                    raise
        raise Refusal("The episode has ended.", code="episode_ended")

    async def discard(self, completion_id: str) -> None:
        self._chat._calls.discard(completion_id)

    async def count_tokens(self, call: Call) -> int:
        return await self._chat._calls.count_tokens(call)

    async def close(self) -> None:
        """Abort the calls that are still running. An agent that gave up at a full context counts as truncated."""
        self._is_open = False
        for completing in self._running:
            completing.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._chat._calls.end_if_overflowed()


def responses_of(chat: Chat) -> list[str]:
    """Return the content of each of the chat's responses, without its reasoning and its stop string."""
    responses = (record.response.removesuffix(stop_string(record)) for record in chat._records)
    return [thinking.split_reasoning(response)[1] for response in responses]


def prompts_of(chat: Chat) -> list[str]:
    """Return the text of the messages that each of the chat's calls added."""
    return [record.prompt for record in chat._records]


def last_stop_string(chat: Chat) -> str:
    """Return the stop string that ended the chat's last response, or "" if the response ended otherwise."""
    return stop_string(chat._records[-1])


def last_tool_calls(chat: Chat) -> list[ToolCall]:
    """Return the calls in the chat's last response. A stop string such as `Observation:` is not part of a call."""
    syntax = chat._engine.tokenizer.template.check_tool_syntax()
    return syntax.extract(chat._last_turn.removesuffix(last_stop_string(chat)), chat.tools)[1]


def last_content(chat: Chat) -> str:
    """Return the chat's last response without its reasoning. The whitespace at its end may be a stop string."""
    return thinking.split(chat._last_turn)[1]


def _are_messages(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in prompt)


def _as_messages(prompt: Any) -> list[Message]:
    if _are_messages(prompt):
        return [{"content": "", **message} for message in prompt]
    if not isinstance(prompt, str | list | tuple):
        hint = " Set tasks.prompt_key if this is a task's prompt." if prompt is None else ""
        raise TypeError(f"chat.send takes text, a list of parts or a list of messages, not {prompt!r:.60}.{hint}")
    return [{"role": "user", "content": prompt if isinstance(prompt, str) else list(prompt)}]
