"""OpenAI's Responses API, for clients that send their whole history with each request."""

import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from openai.types import responses
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from rollbook.policy.messages import Part
from rollbook.serving import dialect
from rollbook.serving.backend import Call, Completion
from rollbook.serving.dialect import Body, ContentPart, DataUrl, Event, TextPart, TokenLimit

Json = dict[str, Any]

_STREAM_EVENT: TypeAdapter[BaseModel] = TypeAdapter(responses.ResponseStreamEvent)


class _Text(TextPart):
    type: Literal["input_text", "output_text", "reasoning_text"]


class _Image(ContentPart):
    type: Literal["input_image"]
    image_url: DataUrl

    def to_part(self) -> Part:
        return {"type": "image", "image": self.image_url}


_Content = str | list[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: list[_Text] | None = None


class _FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


_Item = Annotated[
    _Message | _Reasoning | _FunctionCall | _FunctionOutput,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class _Tool(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Format(BaseModel):
    type: Literal["text"]


class _TextOptions(BaseModel):
    format: _Format | None = None


class ResponsesBody(Body):
    api_fields = ResponseCreateParamsStreaming.__annotations__
    only_values: ClassVar[dialect.AllowedValues] = {
        **dict.fromkeys(("conversation", "image", "moderation", "previous_response_id", "prompt"), ()),
        "background": [False],
        "context_management": [[]],
        "tool_choice": ["auto", "none"],
        "top_logprobs": [0],
    }

    input: str | list[_Item]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | None = None
    max_output_tokens: TokenLimit | None = None
    text: _TextOptions | None = None

    def to_call(self) -> Call:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            for item in self.input:
                _add_item(messages, item)
        tools = [dialect.tool_schema(tool.name, tool.description, tool.parameters) for tool in self.tools or ()]
        offered = [] if self.tool_choice == "none" else tools
        return Call(dialect.with_one_system_prompt(messages), offered, self.max_output_tokens)

    def response(self, completion: Completion, model: str) -> BaseModel:
        return responses.Response.model_validate(self._response(completion, model))

    def events(self, completion: Completion, model: str) -> Iterator[Event]:
        response = self._response(completion, model)
        started: Json = {**response, "status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[tuple[str, Json]] = [("created", {"response": started}), ("in_progress", {"response": started})]
        for index, item in enumerate(response["output"]):
            events += [(name, fields | {"output_index": index}) for name, fields in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (name, fields) in enumerate(events):
            yield _STREAM_EVENT.validate_python({"type": f"response.{name}", "sequence_number": number} | fields)

    def _response(self, completion: Completion, model: str) -> Json:
        status = "incomplete" if completion.is_truncated else "completed"
        return {
            "id": completion.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if completion.is_truncated else None,
            "output": [item | {"status": status} for item in _output_items(completion)],
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "usage": {
                "input_tokens": completion.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": completion.response_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": completion.prompt_tokens + completion.response_tokens,
            },
        }


def _add_item(messages: list[Json], item: _Message | _Reasoning | _FunctionCall | _FunctionOutput) -> None:
    """Append an input item. The items of one response, which are its reasoning, text and calls, become one message."""
    if isinstance(item, _FunctionOutput):
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": dialect.content_of(item.output)})
        return
    if isinstance(item, _Message) and item.role != "assistant":
        messages.append({"role": item.role, "content": dialect.content_of(item.content)})
        return
    is_open = bool(messages) and messages[-1]["role"] == "assistant"
    if not is_open or (messages[-1]["content"] and not isinstance(item, _FunctionCall)):
        messages.append({"role": "assistant", "content": ""})
    if isinstance(item, _FunctionCall):
        messages[-1].setdefault("tool_calls", []).append(dialect.tool_call(item.call_id, item.name, item.arguments))
    elif content := dialect.content_of(item.content):
        messages[-1]["reasoning_content" if isinstance(item, _Reasoning) else "content"] = content


def _output_items(completion: Completion) -> Iterator[Json]:
    if completion.reasoning:
        content: list[Json] = [{"type": "reasoning_text", "text": completion.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{completion.id}", "summary": [], "content": content}
    if completion.content or not completion.tool_calls:
        content = [{"type": "output_text", "text": completion.content, "annotations": []}]
        yield {"type": "message", "id": f"msg_{completion.id}", "role": "assistant", "content": content}
    for call in completion.tool_calls:
        ids = {"id": f"fc_{call.id}", "call_id": call.id}
        yield {"type": "function_call", **ids, "name": call.name, "arguments": call.arguments_json}


def _item_events(item: Mapping[str, Any]) -> Iterator[tuple[str, Json]]:
    """Yield the name and the fields of each event that streams one output item."""
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": {**item, "status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
