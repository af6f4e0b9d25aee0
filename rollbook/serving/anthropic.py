"""Anthropic's Messages API."""

import datetime
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from anthropic import types
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from pydantic import BaseModel, Field, TypeAdapter

from rollbook.policy.messages import Message, Part
from rollbook.serving import dialect
from rollbook.serving.backend import Call, Completion, Refusal
from rollbook.serving.dialect import Body, ContentPart, Event, StopStrings, TextPart, TokenLimit

Json = dict[str, Any]

_STREAM_EVENT: TypeAdapter[BaseModel] = TypeAdapter(types.RawMessageStreamEvent)
# Claude Code sends this as a system block. It is no instruction, and it varies, so that no prefix would be shared.
_BILLING_HEADER = "x-anthropic-billing-header:"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class _Text(TextPart):
    type: Literal["text"]


class _ImageSource(BaseModel):
    type: Literal["base64"]
    data: dialect.Base64Image


class _Image(ContentPart):
    type: Literal["image"]
    source: _ImageSource

    def to_part(self) -> Part:
        return {"type": "image", "image": f"data:;base64,{self.source.data}"}


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolReference(ContentPart):
    """What a client's tool search returns. The tool's schema is then among the request's tools."""

    type: Literal["tool_reference"]
    tool_name: str

    def to_part(self) -> Part:
        return {"type": "text", "text": self.tool_name}


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[_Text | _Image | _ToolReference, Field(discriminator="type")]] | None = None
    is_error: bool | None = None

    def to_message(self) -> Message:
        message = {"role": "tool", "tool_call_id": self.tool_use_id, "content": dialect.content_of(self.content)}
        return {**message, "is_error": True} if self.is_error else message


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]

    def to_messages(self) -> Iterator[Message]:
        """Yield a tool message for each result, and then the rest of this message if there is any."""
        blocks = [_Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, _ToolResult)]
        for result in results:
            yield result.to_message()
        parts = [block for block in blocks if isinstance(block, ContentPart)]
        message: Json = {"role": self.role, "content": dialect.content_of(parts)}
        if reasoning := "\n\n".join(block.thinking for block in blocks if isinstance(block, _Thinking)).strip():
            message["reasoning_content"] = reasoning
        if uses := [block for block in blocks if isinstance(block, _ToolUse)]:
            message["tool_calls"] = [dialect.tool_call(use.id, use.name, use.input) for use in uses]
        if parts or not results:
            yield message


class _Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json


class _ToolChoice(BaseModel):
    type: Literal["auto", "none"]


class _OutputConfig(BaseModel):
    format: None = None


class MessagesBody(Body):
    # Older clients still send the sampling fields. `context_management` only lets a server drop old content.
    api_fields = (*MessageCreateParamsStreaming.__annotations__, "temperature", "top_p", "context_management")
    only_values: ClassVar[dialect.AllowedValues] = {"container": ()}

    messages: list[_Message]
    system: str | list[_Text] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings | None = None
    output_config: _OutputConfig | None = None

    def to_call(self) -> Call:
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not block.text.startswith(_BILLING_HEADER)]
        system_prompt = dialect.content_of(system)
        messages: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        for message in self.messages:
            messages += message.to_messages()
        tools = [dialect.tool_schema(tool.name, tool.description, tool.input_schema) for tool in self.tools or ()]
        offered = [] if self.tool_choice and self.tool_choice.type == "none" else tools
        return Call(messages, offered, self.max_tokens, self.stop_sequences or [])

    def response(self, completion: Completion, model: str) -> BaseModel:
        return types.Message.model_validate(_message(completion, model))

    def events(self, completion: Completion, model: str) -> Iterator[Event]:
        message = _message(completion, model)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        unfinished: Json = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
        started = message | dict.fromkeys(ending) | unfinished
        events: list[Json] = [{"type": "message_start", "message": started}]
        for index, (block, empty_fields, deltas) in enumerate(_blocks(completion)):
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty_fields})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events += [{"type": "message_delta", "delta": ending, "usage": message["usage"]}, {"type": "message_stop"}]
        return map(_STREAM_EVENT.validate_python, events)


def token_count(count: int) -> object:
    return types.MessageTokensCount(input_tokens=count)


def model_list(name: str) -> object:
    created_at = datetime.datetime.fromtimestamp(0, datetime.UTC).isoformat()
    model = {"type": "model", "id": name, "display_name": name, "created_at": created_at, "lifecycle": "active"}
    return {"data": [model], "has_more": False, "first_id": name, "last_id": name}


def error_body(refusal: Refusal) -> object:
    kind = _ERROR_TYPES.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def _message(completion: Completion, model: str) -> Json:
    stop_reason = _stop_reason(completion)
    return {
        "id": completion.id,
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [block for block, _, _ in _blocks(completion)],
        "stop_reason": stop_reason,
        "stop_sequence": completion.stop_string if stop_reason == "stop_sequence" else None,
        "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": completion.response_tokens},
    }


def _stop_reason(completion: Completion) -> str:
    if completion.is_truncated:
        return "max_tokens"
    if completion.tool_calls:
        return "tool_use"
    return "stop_sequence" if completion.stop_string else "end_turn"


def _blocks(completion: Completion) -> Iterator[tuple[Json, Json, list[Json]]]:
    """Yield each content block, the fields that are empty when its stream starts, and the deltas that fill them."""
    if reasoning := completion.reasoning:
        signature = {"signature": completion.id}  # Clients drop a thinking block that has none.
        deltas = [{"type": "thinking_delta", "thinking": reasoning}, {"type": "signature_delta", **signature}]
        yield {"type": "thinking", "thinking": reasoning, **signature}, {"thinking": "", "signature": ""}, deltas
    if (text := completion.content) or not completion.tool_calls:
        yield {"type": "text", "text": text}, {"text": ""}, [{"type": "text_delta", "text": text}]
    for call in completion.tool_calls:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        yield block, {"input": {}}, [{"type": "input_json_delta", "partial_json": call.arguments_json}]
