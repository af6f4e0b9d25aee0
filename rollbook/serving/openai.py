"""OpenAI's Chat Completions API, and the model list and errors that it shares with the Responses API."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from openai import types
from openai.types import chat
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pydantic import BaseModel, Field

from rollbook.policy.messages import Message, Part
from rollbook.serving import dialect
from rollbook.serving.backend import Call, Completion, Refusal
from rollbook.serving.dialect import Body, ContentPart, DataUrl, Event, StopString, StopStrings, TextPart, TokenLimit


class _Text(TextPart):
    type: Literal["text"]


class _ImageUrl(BaseModel):
    url: DataUrl


class _Image(ContentPart):
    type: Literal["image_url"]
    image_url: _ImageUrl

    def to_part(self) -> Part:
        return {"type": "image", "image": self.image_url.url}


class _CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    id: str = ""
    function: _CalledFunction


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Text | _Image, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_content: str | None = None

    def to_message(self) -> Message:
        calls = [dialect.tool_call(call.id, **call.function.model_dump()) for call in self.tool_calls or ()]
        optional = self.model_dump(include={"name", "tool_call_id", "reasoning_content"}) | {"tool_calls": calls}
        message = {"role": self.role, "content": dialect.content_of(self.content)}
        return message | {key: value for key, value in optional.items() if value}


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatCompletionsBody(Body):
    api_fields = CompletionCreateParamsStreaming.__annotations__
    only_values: ClassVar[dialect.AllowedValues] = {
        **dict.fromkeys(("audio", "function_call", "functions", "moderation", "web_search_options"), ()),
        "logit_bias": [{}],
        "logprobs": [False],
        "modalities": [["text"]],
        "n": [1],
        "response_format": [{"type": "text"}],
        "tool_choice": ["auto", "none"],
        "top_logprobs": [0],
    }

    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: str | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: StopString | StopStrings | None = None
    stream_options: _StreamOptions | None = None

    def to_call(self) -> Call:
        tools = [dialect.tool_schema(**tool.function.model_dump()) for tool in self.tools or ()]
        return Call(
            messages=[message.to_message() for message in self.messages],
            tools=[] if self.tool_choice == "none" else tools,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
        )

    def response(self, completion: Completion, model: str) -> BaseModel:
        message = completion.message | ({"content": None} if completion.tool_calls and not completion.content else {})
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(completion), "logprobs": None}
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(completion)}
        return chat.ChatCompletion.model_validate(_header(completion, model) | body)

    def events(self, completion: Completion, model: str) -> Iterator[Event]:
        header = _header(completion, model) | {"object": "chat.completion.chunk"}
        delta = completion.message
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        bodies: list[dict[str, object]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(completion)}]},
        ]
        if self.stream_options and self.stream_options.include_usage:
            bodies.append({"choices": [], "usage": _usage(completion)})
        for body in bodies:
            yield chat.ChatCompletionChunk.model_validate(header | body)
        yield "[DONE]"


def model_list(name: str) -> object:
    return {"object": "list", "data": [types.Model(id=name, created=0, object="model", owned_by="rollbook")]}


def error_body(refusal: Refusal) -> object:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": types.ErrorObject(message=str(refusal), type=kind, code=refusal.code, param=refusal.param)}


def _header(completion: Completion, model: str) -> dict[str, object]:
    return {"id": completion.id, "created": int(time.time()), "model": model}


def _finish_reason(completion: Completion) -> str:
    if completion.is_truncated:
        return "length"
    return "tool_calls" if completion.tool_calls else "stop"


def _usage(completion: Completion) -> types.CompletionUsage:
    return types.CompletionUsage(
        prompt_tokens=completion.prompt_tokens,
        completion_tokens=completion.response_tokens,
        total_tokens=completion.prompt_tokens + completion.response_tokens,
    )
