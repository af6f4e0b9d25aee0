"""One call to a language model: its request to the engine, and the record that is made of the result."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from rollbook import media
from rollbook.buffer import conversation
from rollbook.engines.base import Generation, LanguageEngine, Request
from rollbook.experience import Experience
from rollbook.explorer.session import SamplingConfig
from rollbook.explorer.token_history import Prompt
from rollbook.policy import thinking
from rollbook.policy.messages import Message, Tools, text_of
from rollbook.policy.tokenizer import ChatTokenizer, abridge
from rollbook.policy.vision import media_io


@dataclass(frozen=True)
class ModelCall:
    """A request, with what its record says about the conversation."""

    engine: LanguageEngine
    episode_id: str
    request: Request
    messages: list[Message]  # They do not include the prefill.
    tools: Tools
    new_text: str  # the text of the messages that this call added
    prefill: str
    thinking_marker: str  # It is empty unless the prompt ends by opening the thinking.
    exceeded_limit: str | None  # the setting that the prompt is too long for

    @classmethod
    def of(
        cls,
        engine: LanguageEngine,
        sampling: SamplingConfig,
        episode_id: str,
        seed_key: object,
        prompt: Prompt,
        messages: list[Message],
        tools: Tools,
        new_count: int,
    ) -> Self:
        """Return the call for a prompt. The last `new_count` of its messages were in no earlier call."""
        request = Request(
            tokens=prompt.tokens,
            inputs=media.to_inputs(prompt.media),
            max_tokens=sampling.max_response_tokens,
            seed=sampling.seed_for(episode_id, seed_key),
            episode=sampling.seed_for(episode_id, "episode"),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            stop=sampling.stop,
        )
        new_messages = messages[len(messages) - new_count :]
        new_text = "\n\n".join(text_of(message, media_io.MARKERS) for message in new_messages)
        prefill = ""
        if prompt.overflows:
            messages, new_text = [], abridge(new_text)
        elif prompt.is_prefilled:
            messages, prefill = messages[:-1], engine.tokenizer.template.inline_text(messages[-1])
        limit = "max_model_len" if prompt.length >= engine.max_model_len else None
        if prompt.length > (sampling.max_prompt_tokens or prompt.length):
            limit = "max_prompt_tokens"
        marker = thinking.opened_by(prompt.text)
        return cls(engine, episode_id, request, messages, tools, new_text, prefill, marker, limit)

    @property
    def beginning(self) -> str:
        """The part of the response's turn that is in the prompt."""
        return self.prefill or self.thinking_marker

    async def generate(self, on_cancel: Callable[[asyncio.Future[Generation]], object]) -> Generation:
        """Run the request, unless its prompt is too long. If cancelled, abort it and pass `on_cancel` the outcome."""
        if self.exceeded_limit:
            return Generation([], [], [], "length", self.exceeded_limit)
        generating = asyncio.ensure_future(self.engine.generate(self.request))
        try:
            return await asyncio.shield(generating)
        except asyncio.CancelledError:
            while not generating.done():  # The engine may not have the request yet, and another cancellation may come.
                self.engine.abort(self.request)
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([generating], timeout=0.01)
            on_cancel(generating)
            raise

    def record(
        self,
        generation: Generation,
        parent: conversation.Conversation | None,
        task_id: str | None,
        turn: int,
        dropped_turns: int = 0,
    ) -> Experience:
        """Return the call's record. `parent` is the conversation of the call that this one continues."""
        request, sampled, stop_reason = self.request, generation.tokens, generation.stop_reason
        tokenizer = self.engine.tokenizer
        response = tokenizer.decode(sampled[:-1] if stop_reason == "eos" else sampled)
        if generation.finish_reason == "stop" and stop_reason in request.stop:
            response, stop, _ = response.partition(stop_reason)  # The last token may run on past the stop string.
            if _is_end_of_turn(tokenizer, stop_reason):
                stop_reason = "eos"
            else:
                response += stop
        needs_marker = not self.prefill and thinking.needs_marker(self.thinking_marker, response)
        info = {
            "dropped_turns": dropped_turns,
            "prefill": self.prefill,
            "thinking_marker": needs_marker and self.thinking_marker,
            "unclosed_thinking": bool(sampled) and thinking.is_unclosed(self.beginning + response),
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
            policy_version=min(generation.versions, default=self.engine.version),
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            prompt=self.new_text,
            response=response,
            task_id=task_id,
            episode_id=self.episode_id,
            turn=turn,
            inputs=request.inputs,
            info={key: value for key, value in info.items() if value},
        )
        return record.replace(message_layout=conversation.layout_of(self.messages, self.tools, self.new_text, parent))


def response_message(record: Experience, beginning: str) -> Message:
    """Return a record's response as a message of the conversation. `beginning` is its call's."""
    # Without its opening marker, thinking that never ends would pass for an answer.
    needs_beginning = record.info.keys() & {"prefill", "unclosed_thinking", "thinking_marker"}
    return {"role": "assistant", "content": beginning + record.response if needs_beginning else record.response}


def reusable_tokens(record: Experience, generation: Generation) -> list[int]:
    """Return the sampled tokens that a later prompt may repeat. The template writes an end-of-turn token itself."""
    return generation.tokens if generation.stop_reason == record.stop_reason else generation.tokens[:-1]


def stop_string(record: Experience) -> str:
    """Return the stop string that ended a record's response, or "" if the response ended otherwise."""
    return record.stop_reason or "" if record.finish_reason == "stop" and record.stop_reason != "eos" else ""


@functools.lru_cache(64)
def _is_end_of_turn(chat_tokenizer: ChatTokenizer, stop: str) -> bool:
    """Return whether a stop string is the added token with which the chat template closes a turn, like `<|im_end|>`.

    A base model does not list that token as an EOS, but it is no more a part of the response than an EOS is.
    """
    if stop not in chat_tokenizer.hf_tokenizer.get_added_vocab():
        return False
    messages = [{"role": "user", "content": "Prompt."}, {"role": "assistant", "content": "Response."}]
    return chat_tokenizer.render(messages, finished=True).rpartition("Response.")[2].lstrip().startswith(stop)
