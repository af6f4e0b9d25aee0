"""What the HTTP layer asks of whoever runs the model, in terms that belong to no one API."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rollbook.policy.messages import Message, Tools

CONTEXT_FULL = "context_length_exceeded"  # Agents compact their history when they see this error code.


class Refusal(ValueError):
    """A request that is answered with an error, in the form of the client's API. `param` names the field at fault."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


@dataclass(frozen=True)
class Call:
    """A request for one response. The messages and tools are in the form of OpenAI's Chat Completions."""

    messages: Sequence[Message]
    tools: Tools = ()
    max_tokens: int | None = None  # It can only lower the configured limit.
    stop: Sequence[str] = ()
    instructions: str = ""  # They begin the system prompt, and a call that names this one does not inherit them.
    previous_id: str | None = None  # the completion whose conversation comes before `messages`
    is_retry: bool = False  # The client's SDK says that it has sent this request before.


@dataclass(frozen=True)
class FunctionCall:
    id: str
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A response, taken apart as clients expect it. Every API reports `id` unchanged."""

    id: str
    content: str
    reasoning: str
    tool_calls: Sequence[FunctionCall]
    is_truncated: bool
    stop_string: str | None  # The stop string that ended the response. `content` does not include it.
    prompt_tokens: int
    response_tokens: int

    @property
    def message(self) -> dict[str, Any]:
        """The response as an assistant's message in OpenAI's form."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


class ServedEpisode(Protocol):
    """The episode that a request belongs to. Its methods raise `Refusal` for a request that they cannot serve."""

    async def complete(self, call: Call) -> Completion:
        """Generate and record a response. This is cancelled if the client disconnects."""

    async def discard(self, completion_id: str) -> None:
        """Keep a call out of training, because its client had gone by the time that `complete` returned."""

    async def count_tokens(self, call: Call) -> int:
        """Return the length of the call's prompt, and record nothing."""


class Backend(Protocol):
    model_name: str

    async def episode(self, key: str, headers: Mapping[str, str]) -> ServedEpisode:
        """Return the episode that an API key names, or raise a `Refusal` with status 401. The key may be empty.

        This runs before the body is read, and for routes that generate nothing, so it should store nothing.
        """
