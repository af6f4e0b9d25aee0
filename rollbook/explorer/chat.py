"""The object through which a workflow talks to the model. It records every call, and lets no cut-off pass."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollbook import media
from rollbook.engines.base import Generation, LanguageEngine, Request
from rollbook.experience import Experience, require_finite
from rollbook.explorer import token_history
from rollbook.explorer.episode import Episode, to_components
from rollbook.explorer.session import EpisodeSession, SamplingConfig, Truncated
from rollbook.policy.tokenizer import ChatTokenizer, Message, abridge, text_of
from rollbook.policy.vision import media_io
from rollbook.utils.concurrency import in_thread


class Chat(EpisodeSession):
    """One episode's conversation. The model sees `messages`, which a workflow may edit, and the schemas in `tools`."""

    def __init__(self, engine: LanguageEngine, settings: SamplingConfig, task_id: str, episode_id: str) -> None:
        super().__init__(settings, task_id, episode_id)
        self.messages: list[Message] = []
        self.tools: list[Mapping[str, Any]] = []
        self.stop_reason: str | None = None  # in place of the last reply's own, if that finished
        self._engine = engine
        self._records: list[Experience] = []
        self._last: token_history.PreviousTurn | None = None
        self._opening = 0  # messages of the first prompt, which are never dropped
        self._dropped = 0  # turns

    async def send(self, prompt: str | Sequence[Any]) -> str:
        """Add a user's message, as text or as a list of parts, or else a list of messages. Return the model's reply.

        If the prompt does not fit or the reply is cut off, this does not return: the episode ends, marked.
        """
        reply: str = await self._take_turn(self._send, _as_messages(prompt))
        return reply

    def reward_step(self, reward: float) -> None:
        """Give the last reply a reward of its own, which adds to the episode's."""
        record = self._latest()
        rewards = np.zeros(len(record.tokens)) if record.step_rewards is None else record.step_rewards.copy()
        rewards[-1] += require_finite("a step's reward", reward)
        total = record.info.get("step_reward", 0.0) + float(reward)
        self._records[-1] = record.replace(step_rewards=rewards, info=record.info | {"step_reward": total})

    def note(self, **facts: Any) -> None:
        """Add to the `info` of the last reply's record alone."""
        self._records[-1] = self._latest().replace(info=self._latest().info | facts)

    def _episodes(self) -> list[Episode]:
        return [Episode(self.episode_id, self._records.copy(), self.messages)]

    def _conclude(self, episodes: list[Episode], result: Any) -> None:
        [episode] = episodes
        if not episode.records:
            raise RuntimeError("the workflow never called `await chat.send(...)`")
        last = episode.records[-1]
        episode.info = last.replace(info=self.info).info  # an `info` that is not JSON is the workflow's failure
        if episode.finished:
            episode.records[-1] = last.replace(stop_reason=self.stop_reason or last.stop_reason)
            episode.scores = {} if result is None else {"workflow": (1.0, to_components(result))}

    def _ended(self) -> bool:
        return super()._ended() or (bool(self._records) and self._records[-1].finish_reason != "stop")

    def _last_stop_string(self) -> str:
        """The stop string at the end of the last response, or "" if it ended otherwise."""
        stop_reason = self._records[-1].stop_reason
        return stop_reason if stop_reason and stop_reason in self._settings.stop else ""

    def _latest(self) -> Experience:
        if self._ended():
            raise Truncated
        if not self._records:
            raise RuntimeError("there is no reply yet: call `await chat.send(...)` first")
        return self._records[-1]

    async def _send(self, new: list[Message]) -> str:
        if self.tools and not self._records:
            self._engine.vocabulary.check_tools(self.tools)
        if not self.messages or not self._records:
            self._opening, self._dropped = len(self.messages) + len(new), 0
        given = [*self.messages, *new]
        if self._last and {"role": "assistant", "content": self._last.reply} not in given:
            self._last = None  # the workflow has rewritten the last reply
        messages, prompt = self._fit(given) if media_io.is_text(given) else await in_thread(lambda: self._fit(given))
        request = self._request(prompt)
        asked = "\n\n".join(text_of(message, media_io.MARKERS) for message in messages[len(messages) - len(new) :])
        if limit := self._exceeded_limit(prompt.length):
            asked = abridge(asked) if prompt.overflows else asked
            self._record(request, Generation([], [], [], "length", limit), asked)
            raise Truncated
        generating = asyncio.ensure_future(self._engine.generate(request))
        try:
            generation = await asyncio.shield(generating)
        except asyncio.CancelledError:
            while not generating.done():  # the engine may not have the request yet, and a second cancellation may come
                self._engine.abort(request)
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([generating], timeout=0.01)
            try:
                self._record(request, generating.result(), asked)
            except Exception as error:
                self._engine_failed(error)
            raise
        except Exception as error:
            raise self._engine_failed(error) from error.__cause__
        reply = self._record(request, generation, asked)
        if generation.finish_reason != "stop":
            raise Truncated
        if prompt.text.rstrip().endswith("<think>") and "</think>" not in reply:
            self._records[-1] = self._records[-1].replace(info=self._records[-1].info | {"unclosed_thinking": True})
        self.messages[:] = [*messages, {"role": "assistant", "content": reply}]
        sampled = generation.tokens
        if generation.stop_reason != self._records[-1].stop_reason:  # The template writes its end of turn itself.
            sampled = sampled[:-1]
        self._last = token_history.PreviousTurn(prompt, sampled, reply) if sampled else None
        return reply

    def _fit(self, given: list[Message]) -> tuple[list[Message], token_history.Prompt]:
        """With `drop_old_turns`, turns go, oldest first, until a whole reply has room. The newest always stays."""
        messages, settings = list(map(media_io.load, given)), self._settings
        room = min(settings.max_prompt_tokens or 2**31, self._engine.max_model_len - settings.max_response_tokens)
        max_tokens = min(settings.max_prompt_tokens or 2**31, self._engine.max_model_len)
        while True:
            prompt = token_history.build(self._engine.vocabulary, messages, self.tools, self._last, max_tokens)
            turns = [at for at, each in enumerate(messages) if at >= self._opening and each["role"] == "assistant"]
            if not settings.drop_old_turns or prompt.length <= room or len(turns) < 2:
                return messages, prompt
            del messages[turns[0] : turns[1]]
            self._dropped += 1

    def _request(self, prompt: token_history.Prompt) -> Request:
        settings = self._settings
        return Request(
            tokens=prompt.tokens,
            inputs=media.to_inputs(prompt.media),
            max_tokens=settings.max_response_tokens,
            seed=self._seed(len(self._records)),
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            stop=settings.stop,
        )

    def _exceeded_limit(self, length: int) -> str | None:
        if length > (self._settings.max_prompt_tokens or length):
            return "max_prompt_tokens"
        return "max_model_len" if length >= self._engine.max_model_len else None

    def _record(self, request: Request, generation: Generation, asked: str) -> str:
        sampled, stop_reason = generation.tokens, generation.stop_reason
        vocabulary = self._engine.vocabulary
        reply = vocabulary.decode(sampled[:-1] if stop_reason == "eos" else sampled)
        if generation.finish_reason == "stop" and stop_reason in request.stop:
            reply, stop, _ = reply.partition(stop_reason)  # The last token may run on past the stop string.
            if _is_end_of_turn(vocabulary, stop_reason):
                stop_reason = "eos"
            else:
                reply += stop
        before = (len(request.tokens), 0)
        self._records.append(
            Experience(
                tokens=np.array([*request.tokens, *sampled]),
                action_mask=np.pad(np.ones(len(sampled), np.bool_), before),
                logprobs=np.pad(np.array(generation.logprobs, np.float32), before),
                token_versions=np.pad(np.array(generation.versions, np.int32), before),
                finish_reason=generation.finish_reason,
                truncate_status="prompt_truncated" if generation.finish_reason == "length" and not sampled else None,
                stop_reason=stop_reason,
                policy_version=min(generation.versions, default=self._engine.version),
                temperature=request.temperature,
                top_p=request.top_p,
                top_k=request.top_k,
                prompt=asked,
                response=reply,
                task_id=self._task_id,
                episode_id=self.episode_id,
                turn=len(self._records),
                inputs=request.inputs,
                info={"dropped_turns": self._dropped} if self._dropped else {},
            )
        )
        return reply


@functools.lru_cache(64)
def _is_end_of_turn(vocabulary: ChatTokenizer, stop: str) -> bool:
    """Whether a stop string is the added token with which the chat template closes a turn, such as `<|im_end|>`.

    A base model does not list that token as an EOS, but it is no more a part of the response than an EOS is.
    """
    if stop not in vocabulary.tokenizer.get_added_vocab():
        return False
    turns = [{"role": "user", "content": "Prompt."}, {"role": "assistant", "content": "Response."}]
    return vocabulary.render(turns, finished=True).rpartition("Response.")[2].lstrip().startswith(stop)


def _as_messages(prompt: Any) -> list[Message]:
    if isinstance(prompt, list | tuple) and all(isinstance(each, Mapping) and "role" in each for each in prompt):
        return [{"content": "", **message} for message in prompt]
    if not isinstance(prompt, str | list | tuple):
        hint = " Set tasks.prompt_key if this is a task's prompt." if prompt is None else ""
        raise TypeError(f"chat.send takes text, a list of parts or a list of messages, not {prompt!r:.60}.{hint}")
    return [{"role": "user", "content": prompt if isinstance(prompt, str) else list(prompt)}]
