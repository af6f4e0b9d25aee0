"""The object through which a workflow talks to the model. It records every call, and lets no cut-off pass."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook.experience import Experience
from rollbook.explorer.engines import Engine, Generation, Request
from rollbook.policy.vocabulary import Message


class CutOff(BaseException):
    """Ends an episode whose prompt or reply was cut. It is no Exception, so `except Exception` cannot swallow it."""


@dataclass(frozen=True)
class ChatSettings:
    seed: int
    max_prompt_tokens: int | None
    max_response_tokens: int
    temperature: float
    top_p: float
    top_k: int
    stop: Sequence[str]


class Chat:
    """One episode's conversation. `info` is stored with its records."""

    def __init__(self, engine: Engine, settings: ChatSettings, task_id: str, episode_id: str) -> None:
        self.messages: list[Message] = []
        self.info: dict[str, Any] = {}
        self._records: list[Experience] = []
        self._engine, self._settings, self._task_id, self.episode_id = engine, settings, task_id, episode_id
        self._rendered = ""  # the text of the last call's context and reply
        self._turn = asyncio.Lock()

    async def send(self, prompt: str | Sequence[Message]) -> str:
        """Add a user's message, or a list of messages, and return the model's reply.

        If the prompt does not fit or the reply is cut off, this does not return: the episode ends, marked.
        """
        new = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        async with self._turn:
            if self._records and self._records[-1].finish_reason != "stop":
                raise CutOff
            text = self._engine.vocabulary.render([*self.messages, *new])
            request = self._request(self._continuation(text) or self._engine.vocabulary.encode_prompt(text))
            if limit := self._exceeded_limit(len(request.tokens)):
                self._record(request, Generation([], [], [], "length", limit), new)
                raise CutOff
            generating = asyncio.ensure_future(self._engine.generate(request))
            try:
                reply = self._record(request, await asyncio.shield(generating), new)
            except asyncio.CancelledError:
                self._engine.abort(request)
                self._record(request, await generating, new)
                raise
            if self._records[-1].finish_reason != "stop":
                raise CutOff
            self.messages += [*new, {"role": "assistant", "content": reply}]
            self._rendered = text + reply
            return reply

    def _continuation(self, text: str) -> list[int] | None:
        """The last call's ids, as sampled, and then what is new. None if the template has rewritten the past."""
        if not self._records or self._records[-1].stop_reason != "eos" or not text.startswith(self._rendered):
            return None
        vocabulary, ids, rest = self._engine.vocabulary, self._records[-1].tokens.tolist(), text[len(self._rendered) :]
        # Encoded after the EOS, the rest gets the ids that it has inside a text, not those of a text's start.
        eos = vocabulary.decode(ids[-1:])
        closed = rest.startswith(eos)
        first, *following = vocabulary.encode(rest if closed else eos + rest)
        return [*(ids if closed else ids[:-1]), *following] if first == ids[-1] else None

    def _request(self, tokens: list[int]) -> Request:
        settings = self._settings
        key = f"{settings.seed}:{self.episode_id}:{len(self._records)}"
        return Request(
            tokens=tokens,
            max_tokens=settings.max_response_tokens,
            seed=int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]),
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            stop=settings.stop,
        )

    def _exceeded_limit(self, length: int) -> str | None:
        if length > (self._settings.max_prompt_tokens or length):
            return "max_prompt_tokens"
        return "max_model_len" if length >= self._engine.max_model_len else None

    def _record(self, request: Request, generation: Generation, new: Sequence[Message]) -> str:
        sampled, stop_reason = generation.tokens, generation.stop_reason
        reply = self._engine.vocabulary.decode(sampled[:-1] if stop_reason == "eos" else sampled)
        if generation.finish_reason == "stop" and stop_reason in request.stop:
            reply = reply.partition(stop_reason)[0]
        before = [0] * len(request.tokens)
        self._records.append(
            Experience(
                tokens=np.array([*request.tokens, *sampled]),
                action_mask=np.array(before + [1] * len(sampled)),
                logprobs=np.array(before + generation.logprobs),
                token_versions=np.array(before + generation.versions),
                finish_reason=generation.finish_reason,
                truncate_status="prompt_truncated" if generation.finish_reason == "length" and not sampled else None,
                stop_reason=stop_reason,
                policy_version=min(generation.versions, default=self._engine.version),
                temperature=request.temperature,
                top_p=request.top_p,
                top_k=request.top_k,
                prompt="\n\n".join(str(message["content"]) for message in new),
                response=reply,
                task_id=self._task_id,
                episode_id=self.episode_id,
                turn=len(self._records),
                inputs=request.inputs,
            )
        )
        return reply
