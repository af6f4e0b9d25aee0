"""A call of an agent that keeps its own history, and the form in which it waits in the `calls` table."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rollbook import media
from rollbook.buffer import serialization
from rollbook.buffer.conversation import Conversation, conversation_of
from rollbook.experience import TOKEN_ARRAYS, Experience
from rollbook.policy.messages import Message, Part, is_only_text
from rollbook.utils.token_arrays import shared_prefix


@dataclass(frozen=True, eq=False)
class RecordedCall:
    id: str  # the id of its completion
    parent: "RecordedCall | None"  # the call whose conversation it continues
    digest: str  # of its tools, messages and response. A later call finds its parent by it.
    request_digest: str  # of its tools, messages and limits. A retry finds its first attempt by it.
    record: Experience
    conversation: Conversation
    beginning: str  # the part of the response's turn that was in the prompt
    reusable_count: int  # how many of the sampled tokens a later prompt may repeat
    instructions_length: int  # how many characters of its system prompt came from `Call.instructions`

    def messages_with_media(self) -> list[Message]:
        """Return the conversation's messages, with the images and videos that only the record's inputs hold."""
        items = iter(media.from_inputs(self.record.inputs))

        def restore(part: Part) -> Part:
            return part if part["type"] == "text" else {**part, part["type"]: next(items)}

        return [
            message if is_only_text(message) else {**message, "content": list(map(restore, message["content"]))}
            for message in self.conversation.messages
        ]

    def pack(self) -> bytes:
        """Return the value of `calls.data`, which has only the tokens and media beyond the parent's."""
        record, shared, inherited = self.record, 0, []
        if self.parent:
            earlier = self.parent.record
            shared = shared_prefix(earlier.tokens, record.tokens[~record.action_mask])
            inherited = [name for name in earlier.inputs if np.array_equal(earlier.inputs[name], record.inputs[name])]
        arrays = {name: array[shared:] for name in TOKEN_ARRAYS if (array := getattr(record, name)) is not None}
        inputs = {name: array for name, array in record.inputs.items() if name not in inherited}
        suffix = record.replace(**arrays, inputs=inputs, episode_id=None)
        details = [self.beginning, self.reusable_count, self.instructions_length]
        header = [record.episode_id, shared, inherited, self.request_digest, *details]
        return serialization.encode_frame(header, [serialization.pack([suffix])])

    @classmethod
    def unpack(
        cls, call_id: str, parent: "RecordedCall | None", digest: str, prompt: str, response: str, data: bytes
    ) -> Self:
        """Rebuild a call from its row. Raise CorruptPayload if `data` is not what `pack` returned."""
        header, offset = serialization.decode_frame(data)
        episode_id, shared, inherited, request_digest, *details = header
        [suffix] = serialization.unpack(data[offset:], [(prompt, response)])
        stored = {name: array for name in TOKEN_ARRAYS if (array := getattr(suffix, name)) is not None}
        arrays = {name: np.pad(array, (shared, 0)) for name, array in stored.items()}
        inputs = dict(suffix.inputs)
        if parent:
            arrays["tokens"][:shared] = parent.record.tokens[:shared]
            inputs = {name: parent.record.inputs[name] for name in inherited} | inputs
        record = suffix.replace(**arrays, inputs=inputs, episode_id=episode_id)
        conversation = conversation_of(record, parent.conversation if parent else None)
        return cls(call_id, parent, digest, request_digest, record, conversation, *details)
