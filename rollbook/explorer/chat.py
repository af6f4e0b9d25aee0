"""`Chat`, through which a workflow talks to a language model. It records every call, including truncated ones."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollbook import media
from rollbook.buffer import conversation
from rollbook.engines.base import Generation, LanguageEngine, Request
from rollbook.experience import Experience, require_finite
from rollbook.explorer import token_history
from rollbook.explorer.episode import Episode, to_components
from rollbook.explorer.session import EpisodeSession, SamplingConfig, Truncated
from rollbook.policy import thinking
from rollbook.policy.chat_template import is_prefill
from rollbook.policy.messages import Message, text_of
from rollbook.policy.tokenizer import ChatTokenizer, abridge
from rollbook.policy.tool_calls import ToolCall
from rollbook.policy.vision import media_io
from rollbook.utils.concurrency import in_thread


class _Call(NamedTuple):
    """One call to the model, with what its record says about the conversation."""

    request: Request
    messages: list[Message]  # They do not include the prefill.
    new_text: str  # the text of the messages that this call added
    prefill: str
    thinking_marker: str  # It is empty unless the prompt ends by opening the thinking.

    def whole_turn(self, response: str) -> str:
        """Return the response after the part of its turn that is in the prompt."""
        return (self.prefill or self.thinking_marker) + response


class Chat(EpisodeSession):
    """One episode's conversation. The model sees `messages`, which a workflow may edit, and the schemas in `tools`."""

    def __init__(
        self, engine: LanguageEngine, sampling: SamplingConfig, task_id: str, group_id: str, member: int
    ) -> None:
        super().__init__(sampling, task_id, group_id, member)
        self.messages: list[Message] = []
        self.tools: list[Mapping[str, Any]] = []
        self.stop_reason: str | None = None  # If set, it replaces the last response's own, unless that was truncated.
        self._engine = engine
        self._records: list[Experience] = []
        self._previous_turn: token_history.PreviousTurn | None = None
        self._conversation: conversation.Conversation | None = None  # the last call's, as its record stores it
        self._initial_message_count = 0  # The first prompt's messages are never dropped.
        self._dropped_turns = 0
        self._last_turn = ""  # the last response, after the part of its turn that was in the prompt

    async def send(self, prompt: str | Sequence[Any]) -> str:
        """Add a user message, as text or a list of parts, or else a list of messages. Return the model's response.

        If the last of the messages is the assistant's, the model continues it, and the response is that continuation.
        If the prompt does not fit or the response is truncated, this does not return, and the episode ends there.
        """
        return await self._call_on_engine_loop(self._send, _as_messages(prompt))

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
        return [Episode(self.episode_id, self._records.copy(), self.messages)]

    def _apply_result(self, episodes: list[Episode], result: object) -> None:
        [episode] = episodes
        if not episode.records:
            raise RuntimeError("the workflow never called `await chat.send(...)`")
        last = episode.records[-1]
        episode.info = last.replace(info=self.info).info  # This fails the workflow if its `info` is not JSON.
        if episode.finished:
            episode.records[-1] = last.replace(stop_reason=self.stop_reason or last.stop_reason)
            episode.scores = {} if result is None else {"workflow": (1.0, to_components(result))}

    def _ended(self) -> bool:
        return super()._ended() or (bool(self._records) and self._records[-1].finish_reason != "stop")

    def _last_record(self) -> Experience:
        if self._ended():
            raise Truncated
        if not self._records:
            raise RuntimeError("there is no response yet: call `await chat.send(...)` first")
        return self._records[-1]

    async def _send(self, new_messages: list[Message]) -> str:
        messages, prompt = await self._prepare(new_messages)
        loaded_messages = messages[len(messages) - len(new_messages) :]
        new_text = "\n\n".join(text_of(message, media_io.MARKERS) for message in loaded_messages)
        prefill = self._engine.tokenizer.template.inline_text(messages.pop()) if prompt.is_prefilled else ""
        call = _Call(self._request(prompt), messages, new_text, prefill, thinking.opened_by(prompt.text))
        if limit := self._exceeded_limit(prompt.length):
            if prompt.overflows:
                call = call._replace(messages=[], new_text=abridge(new_text), prefill="")
            self._record(call, Generation([], [], [], "length", limit))
            raise Truncated
        generation = await self._generate(call)
        record = self._record(call, generation)
        if generation.finish_reason != "stop":
            raise Truncated
        self._last_turn = call.whole_turn(record.response)
        # Without its opening marker, thinking that never ends would pass for an answer.
        needs_marker = "unclosed_thinking" in record.info or "thinking_marker" in record.info
        content = self._last_turn if needs_marker else prefill + record.response
        message = {"role": "assistant", "content": content}
        self.messages[:] = [*messages, message]
        sampled = generation.tokens
        if generation.stop_reason != record.stop_reason:  # The template writes its end-of-turn token itself.
            sampled = sampled[:-1]
        self._previous_turn = token_history.PreviousTurn(prompt, sampled, record.response, message) if sampled else None
        return record.response

    async def _prepare(self, new_messages: list[Message]) -> tuple[list[Message], token_history.Prompt]:
        """Return the conversation with the new messages, and its prompt. Images and videos are read in a thread."""
        if self.tools and not self._records:
            self._engine.tokenizer.check_tools(self.tools)
        messages = [*self.messages, *new_messages]
        if not self.messages or not self._records:
            self._initial_message_count, self._dropped_turns = len(messages) - is_prefill(messages), 0
        if self._previous_turn and self._previous_turn.message not in messages:
            self._previous_turn = None  # The workflow has rewritten the last response.
        if media_io.is_text(messages):
            return self._build_prompt(messages)
        return await in_thread(lambda: self._build_prompt(messages))

    def _build_prompt(self, messages: list[Message]) -> tuple[list[Message], token_history.Prompt]:
        """Tokenize the messages. `drop_old_turns` drops the oldest turns, never the newest, until a response fits."""
        messages = [media_io.load_media(message) for message in messages]
        engine, sampling = self._engine, self._sampling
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

    def _request(self, prompt: token_history.Prompt) -> Request:
        return Request(
            tokens=prompt.tokens,
            inputs=media.to_inputs(prompt.media),
            max_tokens=self._sampling.max_response_tokens,
            seed=self._seed(len(self._records)),
            temperature=self._sampling.temperature,
            top_p=self._sampling.top_p,
            top_k=self._sampling.top_k,
            stop=self._sampling.stop,
        )

    def _exceeded_limit(self, prompt_length: int) -> str | None:
        if prompt_length > (self._sampling.max_prompt_tokens or prompt_length):
            return "max_prompt_tokens"
        return "max_model_len" if prompt_length >= self._engine.max_model_len else None

    async def _generate(self, call: _Call) -> Generation:
        """Run a request. If this call is cancelled, abort the request and record what was sampled until then."""
        generating = asyncio.ensure_future(self._engine.generate(call.request))
        try:
            return await asyncio.shield(generating)
        except asyncio.CancelledError:
            while not generating.done():  # The engine may not have the request yet, and another cancellation may come.
                self._engine.abort(call.request)
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([generating], timeout=0.01)
            try:
                self._record(call, generating.result())
            except Exception as error:
                self._engine_failed(error)
            raise
        except Exception as error:
            raise self._engine_failed(error) from error.__cause__

    def _record(self, call: _Call, generation: Generation) -> Experience:
        """Append and return the record of one model call."""
        request, sampled, stop_reason = call.request, generation.tokens, generation.stop_reason
        tokenizer = self._engine.tokenizer
        response = tokenizer.decode(sampled[:-1] if stop_reason == "eos" else sampled)
        if generation.finish_reason == "stop" and stop_reason in request.stop:
            response, stop, _ = response.partition(stop_reason)  # The last token may run on past the stop string.
            if _is_end_of_turn(tokenizer, stop_reason):
                stop_reason = "eos"
            else:
                response += stop
        needs_marker = not call.prefill and thinking.needs_marker(call.thinking_marker, response)
        info = {
            "dropped_turns": self._dropped_turns,
            "prefill": call.prefill,
            "thinking_marker": needs_marker and call.thinking_marker,
            "unclosed_thinking": bool(sampled) and thinking.is_unclosed(call.whole_turn(response)),
        }
        prompt_padding = (len(request.tokens), 0)
        record = Experience(
            tokens=np.array([*request.tokens, *sampled]),
            action_mask=np.pad(np.ones(len(sampled), np.bool_), prompt_padding),
            logprobs=np.pad(np.array(generation.logprobs, np.float32), prompt_padding),
            token_versions=np.pad(np.array(generation.versions, np.int32), prompt_padding),
            finish_reason=generation.finish_reason,
            truncate_status="prompt_truncated" if generation.finish_reason == "length" and not sampled else None,
            stop_reason=stop_reason,
            policy_version=min(generation.versions, default=self._engine.version),
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            prompt=call.new_text,
            response=response,
            task_id=self._task_id,
            episode_id=self.episode_id,
            turn=len(self._records),
            inputs=request.inputs,
            info={key: value for key, value in info.items() if value},
        )
        layout = conversation.layout_of(call.messages, self.tools, call.new_text, self._conversation)
        record = record.replace(message_layout=layout)
        self._conversation = conversation.conversation_of(record, self._conversation)
        self._records.append(record)
        return record


def last_stop_string(chat: Chat) -> str:
    """Return the stop string that ended the chat's last response, or "" if the response ended otherwise."""
    stop_reason = chat._records[-1].stop_reason
    return stop_reason if stop_reason and stop_reason in chat._sampling.stop else ""


def last_tool_calls(chat: Chat) -> list[ToolCall]:
    """Return the calls in the chat's last response. A stop string such as `Observation:` is not part of a call."""
    syntax = chat._engine.tokenizer.template.check_tool_syntax()
    return syntax.extract(chat._last_turn.removesuffix(last_stop_string(chat)), chat.tools)[1]


def last_content(chat: Chat) -> str:
    """Return the chat's last response without its reasoning. The whitespace at its end may be a stop string."""
    return thinking.split(chat._last_turn)[1]


@functools.lru_cache(64)
def _is_end_of_turn(chat_tokenizer: ChatTokenizer, stop: str) -> bool:
    """Return whether a stop string is the added token with which the chat template closes a turn, like `<|im_end|>`.

    A base model does not list that token as an EOS, but it is no more a part of the response than an EOS is.
    """
    if stop not in chat_tokenizer.hf_tokenizer.get_added_vocab():
        return False
    messages = [{"role": "user", "content": "Prompt."}, {"role": "assistant", "content": "Response."}]
    return chat_tokenizer.render(messages, finished=True).rpartition("Response.")[2].lstrip().startswith(stop)


def _as_messages(prompt: object) -> list[Message]:
    if isinstance(prompt, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in prompt):
        return [{"content": "", **message} for message in prompt]
    if not isinstance(prompt, str | list | tuple):
        hint = " Set tasks.prompt_key if this is a task's prompt." if prompt is None else ""
        raise TypeError(f"chat.send takes text, a list of parts or a list of messages, not {prompt!r:.60}.{hint}")
    return [{"role": "user", "content": prompt if isinstance(prompt, str) else list(prompt)}]
