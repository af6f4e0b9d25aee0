"""OpenAI's Responses API."""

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
    namespace: str | None = None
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


class _Namespace(BaseModel):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[_Tool]


class _Format(BaseModel):
    type: Literal["text"]


class _TextOptions(BaseModel):
    format: _Format | None = None


class ResponsesBody(Body):
    api_fields = (*ResponseCreateParamsStreaming.__annotations__, "client_metadata")  # Codex sends that.
    only_values: ClassVar[dialect.AllowedValues] = {
        **dict.fromkeys(("conversation", "image", "moderation", "prompt"), ()),
        "background": [False],
        "context_management": [[]],
        "tool_choice": ["auto", "none"],
        "top_logprobs": [0],
    }

    input: str | list[_Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Annotated[_Tool | _Namespace, Field(discriminator="type")]] | None = None
    tool_choice: str | None = None
    max_output_tokens: TokenLimit | None = None
    text: _TextOptions | None = None

    def to_call(self) -> Call:
        messages: list[Json] = []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            for item in self.input:
                _add_item(messages, item)
        tools = [
            dialect.tool_schema(_full_name(namespace, tool.name), tool.description, tool.parameters)
            for namespace, tool in self._functions()
        ]
        return Call(
            messages=messages,
            tools=[] if self.tool_choice == "none" else tools,
            max_tokens=self.max_output_tokens,
            instructions=self.instructions or "",
            previous_id=self.previous_response_id,
        )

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

    def _functions(self) -> Iterator[tuple[str | None, _Tool]]:
        """Yield each function after the name of its namespace, which may be None."""
        for tool in self.tools or ():
            if isinstance(tool, _Namespace):
                yield from ((tool.name, function) for function in tool.tools)
            else:
                yield None, tool

    def _response(self, completion: Completion, model: str) -> Json:
        namespaced = {
            _full_name(namespace, tool.name): {"namespace": namespace, "name": tool.name}
            for namespace, tool in self._functions()
            if namespace
        }
        status = "incomplete" if completion.is_truncated else "completed"
        return {
            "id": completion.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if completion.is_truncated else None,
            "output": [item | {"status": status} for item in _output_items(completion, namespaced)],
            "parallel_tool_calls": True,
            "previous_response_id": self.previous_response_id,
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


def _full_name(namespace: str | None, name: str) -> str:
    """Return a function's name as the model sees it. Chat templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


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
        call = dialect.tool_call(item.call_id, _full_name(item.namespace, item.name), item.arguments)
        messages[-1].setdefault("tool_calls", []).append(call)
    elif content := dialect.content_of(item.content):
        messages[-1]["reasoning_content" if isinstance(item, _Reasoning) else "content"] = content


def _output_items(completion: Completion, namespaced: Mapping[str, Json]) -> Iterator[Json]:
    if completion.reasoning:
        content: list[Json] = [{"type": "reasoning_text", "text": completion.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{completion.id}", "summary": [], "content": content}
    if completion.content or not completion.tool_calls:
        content = [{"type": "output_text", "text": completion.content, "annotations": []}]
        yield {"type": "message", "id": f"msg_{completion.id}", "role": "assistant", "content": content}
    for call in completion.tool_calls:
        ids = {"id": f"fc_{call.id}", "call_id": call.id}
        name = namespaced.get(call.name, {"name": call.name})
        yield {"type": "function_call", **ids, **name, "arguments": call.arguments_json}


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
