"""Record the calls of an agent that keeps its own history and sends all of it with every call.

Where a call's tools and messages extend an earlier call's, that call is its parent: the response is restored as the
model wrote it, and its token ids are reused. Any other call is encoded afresh, and starts a new branch. A record holds
the ids that the engine was given and sampled in either case, so a missed match costs only space and compute.
"""

import asyncio
import dataclasses
import secrets
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rollbook import media
from rollbook.buffer.conversation import conversation_of
from rollbook.engines.base import Generation, LanguageEngine
from rollbook.experience import Experience
from rollbook.explorer import client_messages, token_history
from rollbook.explorer.agent_tool_calls import with_tool_calls
from rollbook.explorer.model_call import ModelCall, response_message, reusable_tokens
from rollbook.explorer.recorded_call import RecordedCall
from rollbook.explorer.session import SamplingConfig, engine_failure
from rollbook.policy import thinking
from rollbook.policy.chat_template import is_prefill
from rollbook.policy.messages import Message, Tools
from rollbook.policy.vision import media_io
from rollbook.serving.backend import CONTEXT_FULL, Call, Completion, Refusal
from rollbook.utils.concurrency import in_thread


class _Match(NamedTuple):
    """A client's messages, with the responses up to its parent's put back as the model wrote them."""

    messages: list[Message]
    parent: RecordedCall | None
    new_count: int  # the number of messages after the parent's response
    prompt: token_history.Prompt
    digests: list[str]


class CallTree:
    """One episode's calls. They may run at once, on the engine's event loop, and get their turns as they finish."""

    def __init__(self, engine: LanguageEngine, sampling: SamplingConfig, task_id: str | None, episode_id: str) -> None:
        self.calls: dict[str, RecordedCall] = {}
        self.records: list[Experience] = []  # They are in turn order. A truncated one is always the last.
        self.next_turn = 0
        self.messages: list[Message] = []  # the conversation of the call that finished last
        self.overflow: Experience | None = None  # the record of the latest call, if its prompt did not fit
        self._engine, self._sampling, self._task_id, self._episode_id = engine, sampling, task_id, episode_id
        self._by_digest: defaultdict[str, list[RecordedCall]] = defaultdict(list)
        self._attempts: Counter[str] = Counter()  # Equal requests need different seeds.
        self._running: dict[asyncio.Future[None], str] = {}  # the request digest of each call that is generating
        self._checked_tools: Tools = ()

    @property
    def is_truncated(self) -> bool:
        return bool(self.records) and self.records[-1].finish_reason != "stop"

    async def complete(self, call: Call, sampling: SamplingConfig | None = None) -> Completion:
        """Generate a response and add its call to `calls`. If this is cancelled or raises, nothing is added.

        A retry gets the response to its first attempt, if there is one. Raise Refusal for a call that cannot be served,
        and EngineLost or ConfigError if the engine has failed.
        """
        sampling = sampling or self._sampling
        max_tokens = min(call.max_tokens or sampling.max_response_tokens, sampling.max_response_tokens)
        sampling = dataclasses.replace(sampling, max_response_tokens=max_tokens, stop=[*sampling.stop, *call.stop])
        match = await self._match(call)
        request_digest = client_messages.extend_digest(match.digests[-1], [max_tokens, sampling.stop])
        recorded = await self._first_attempt(request_digest) if call.is_retry else None
        recorded = recorded or await self._generate(call, sampling, match, request_digest)
        completion = self._completion(recorded.id, recorded.record, recorded.beginning, call.tools)
        prefill = thinking.split(recorded.record.info.get("prefill", ""))[1]
        return dataclasses.replace(completion, content=completion.content.removeprefix(prefill))

    async def count_tokens(self, call: Call) -> int:
        prompt = (await self._match(call)).prompt
        if prompt.overflows:
            raise self._context_full(prompt)
        return prompt.length

    def add(self, call: RecordedCall) -> None:
        """Add a call after its parent. This also restores an episode from storage, in turn order."""
        self.calls[call.id] = call
        self._by_digest[call.digest].append(call)
        self._attempts[call.request_digest] += 1
        self.append(call.record)

    def append(self, record: Experience) -> None:
        """Add a record that no later call can continue."""
        self.records.append(record)
        self.next_turn, self.overflow = max(self.next_turn, record.turn + 1), None

    def end_if_overflowed(self) -> None:
        """If the latest call's prompt did not fit, make its record the episode's last."""
        if self.overflow and not self.is_truncated:
            self.append(self.overflow)

    def discard(self, call_id: str) -> bool:
        """Remove a call whose response was not delivered, unless another continues it. Return whether it is gone."""
        if call := self.calls.get(call_id):
            if any(other.parent is call for other in self.calls.values()):
                return False
            self._by_digest[call.digest].remove(self.calls.pop(call_id))
            self.records[:] = [record for record in self.records if record.turn != call.record.turn]
        return True

    async def _first_attempt(self, request_digest: str) -> RecordedCall | None:
        """Return the latest call with this request, after waiting for those that are still generating."""
        if running := [finished for finished, digest in self._running.items() if digest == request_digest]:
            await asyncio.wait(running)
        return next((call for call in reversed(self.calls.values()) if call.request_digest == request_digest), None)

    async def _generate(self, call: Call, sampling: SamplingConfig, match: _Match, request_digest: str) -> RecordedCall:
        self._refuse_if_truncated()
        self._attempts[request_digest] += 1
        seed_key = f"{request_digest}:{self._attempts[request_digest]}"
        prompt, parent = match.prompt, match.parent
        model_call = ModelCall.of(
            self._engine, sampling, self._episode_id, seed_key, prompt, match.messages, call.tools, match.new_count
        )
        generation = await self._run(model_call, request_digest)
        self._refuse_if_truncated()
        if parent and parent.id not in self.calls:  # It was discarded meanwhile, so this record cannot refer to it.
            parent = None
        earlier = parent.conversation if parent else None
        record = model_call.record(generation, earlier, self._task_id, self.next_turn)
        if model_call.exceeded_limit:
            self.overflow = record
            raise self._context_full(prompt)
        call_id, beginning = secrets.token_hex(12), model_call.beginning
        _, tool_calls = client_messages.extract_calls(record, beginning, self._engine.tokenizer.template, call.tools)
        record = with_tool_calls(record, tool_calls, call.tools)
        response = client_messages.essence(self._completion(call_id, record, beginning, call.tools).message)
        digest = client_messages.extend_digest(match.digests[len(model_call.messages)], response)
        conversation, reusable_count = conversation_of(record, earlier), len(reusable_tokens(record, generation))
        details = beginning, reusable_count, len(call.instructions)
        self.add(RecordedCall(call_id, parent, digest, request_digest, record, conversation, *details))
        self.messages = [*model_call.messages, response_message(record, beginning)]
        return self.calls[call_id]

    async def _run(self, model_call: ModelCall, request_digest: str) -> Generation:
        finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._running[finished] = request_digest
        try:
            generation = await model_call.generate(on_cancel=asyncio.Future.exception)
        except Exception as error:
            failure = engine_failure(error) or Refusal(str(error))
            raise failure from failure.__cause__
        finally:
            del self._running[finished]
            finished.set_result(None)
        if generation.finish_reason not in ("stop", "length"):
            raise Refusal("The engine aborted the request. Send it again.", 503)
        return generation

    def _completion(self, call_id: str, record: Experience, beginning: str, tools: Tools) -> Completion:
        return client_messages.to_completion(call_id, record, beginning, self._engine.tokenizer.template, tools)

    def _refuse_if_truncated(self) -> None:
        if self.is_truncated:
            raise Refusal("The episode has ended, because one of its responses was truncated.", code="episode_ended")

    def _context_full(self, prompt: token_history.Prompt) -> Refusal:
        """Word the error as both providers do, since agents recognize it by these phrases."""
        length = f"{prompt.length} tokens" if not prompt.overflows else f"more than {2 * self._prompt_limit} tokens"
        message = f"prompt is too long: {length} > {self._prompt_limit} maximum context length."
        return Refusal(message, code=CONTEXT_FULL, param="messages")

    @property
    def _prompt_limit(self) -> int:
        return min(self._sampling.max_prompt_tokens or self._engine.max_model_len, self._engine.max_model_len - 1)

    async def _match(self, call: Call) -> _Match:
        """Find a call's parent and build its prompt. Images are read in a thread."""
        instructions = [{"role": "system", "content": call.instructions}] if call.instructions else []
        history = self._history(call.previous_id) if call.previous_id else []
        call = dataclasses.replace(call, messages=[*instructions, *history, *call.messages])
        if not call.messages:
            raise Refusal("The request has no messages.", param="messages")
        try:
            if call.tools and call.tools != self._checked_tools:
                self._engine.tokenizer.check_tools(call.tools)
                self._engine.tokenizer.template.check_tool_syntax()
                self._checked_tools = call.tools
            if media_io.is_text(call.messages):
                return self._build_prompt(call)
            return await in_thread(lambda: self._build_prompt(call))
        except Exception as error:  # Chat templates and image decoders raise errors of every kind.
            raise Refusal(f"The messages cannot be made into a prompt: {error}", param="messages") from error

    def _history(self, call_id: str) -> list[Message]:
        """Return a call's conversation as a client would send it again, without the call's instructions."""
        if not (call := self.calls.get(call_id)):
            problem = f"previous_response_id: this episode has no response with the id {call_id:.80}."
            raise Refusal(problem, code="previous_response_not_found", param="previous_response_id")
        messages = call.messages_with_media()
        ancestor: RecordedCall | None = call
        while ancestor:
            completion = self._completion(ancestor.id, ancestor.record, ancestor.beginning, ancestor.conversation.tools)
            messages[len(ancestor.conversation.messages) - 1] = completion.message
            ancestor = ancestor.parent
        if call.instructions_length:
            system_prompt = messages[0]["content"][call.instructions_length :].removeprefix("\n\n")
            messages[:1] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        return messages

    def _build_prompt(self, call: Call) -> _Match:
        messages = list(map(media_io.load_media, client_messages.link_results(call.messages)))
        messages = client_messages.with_template_roles(messages, self._engine.tokenizer.template)
        digests = client_messages.history_digests(messages, call.tools)
        parent, position = None, -1
        for index, message in enumerate(messages[: len(messages) - is_prefill(messages)]):
            if candidates := self._by_digest.get(digests[index + 1]):
                parent, position = _likeliest(candidates, message, parent), index
        previous = None
        if parent:
            for index, message in enumerate(parent.conversation.messages):
                if message["role"] == "assistant" and media_io.is_text([message]):  # A conversation keeps no media.
                    messages[index] = message
            messages[position] = response_message(parent.record, parent.beginning)
            previous = self._previous_turn(parent, messages[: position + 1], call.tools)
        prompt = token_history.build(self._engine.tokenizer, messages, call.tools, previous, self._prompt_limit)
        return _Match(messages, parent, len(messages) - position - 1, prompt, digests)

    def _previous_turn(
        self, parent: RecordedCall, messages: list[Message], tools: Tools
    ) -> token_history.PreviousTurn | None:
        """Describe the parent, whose response is the last of `messages`. Its text is not stored, so render it again."""
        record, tokenizer = parent.record, self._engine.tokenizer
        if prefill := record.info.get("prefill"):
            text = tokenizer.render_prompt([*messages[:-1], {"role": "assistant", "content": prefill}], tools)
        else:
            text = tokenizer.render(messages[:-1], tools)
        tokens = record.tokens[~record.action_mask].tolist()
        prompt = token_history.Prompt(text, media.from_inputs(record.inputs), tokens, bool(prefill))
        sampled = record.tokens[record.action_mask][: parent.reusable_count].tolist()
        return token_history.PreviousTurn(prompt, sampled, record.response, messages[-1]) if sampled else None


def _likeliest(candidates: Sequence[RecordedCall], message: Message, previous: RecordedCall | None) -> RecordedCall:
    """Choose among calls whose responses differ only in what a client may strip, by whatever this client has kept."""
    call_ids = "".join(str(call.get("id")) for call in message.get("tool_calls") or ())
    reasoning = (message.get("reasoning_content") or "").strip()

    def evidence(call: RecordedCall) -> tuple[bool, bool, bool, int]:
        has_reasoning = bool(reasoning) and reasoning in call.record.response
        return call.id in call_ids, has_reasoning, call.parent is previous, call.record.turn

    return max(candidates, key=evidence)
