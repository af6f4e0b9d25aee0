"""What the three APIs share: the base of their request bodies, and the parts that their messages are made of."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from rollbook.policy.messages import Part
from rollbook.serving.backend import Call, Completion, Refusal

AllowedValues = Mapping[str, Sequence[object]]
Event = BaseModel | str  # one server-sent event
Model = TypeVar("Model", bound=BaseModel)
StopString = Annotated[str, Field(min_length=1, max_length=256)]
StopStrings = Annotated[list[StopString], Field(max_length=64)]
TokenLimit = Annotated[int, Field(ge=1)]

# Clients that were written for vLLM send these. As with `temperature`, the config decides how to sample.
_SAMPLING_EXTENSIONS = {"top_k", "min_p", "repetition_penalty"}
# These are the formats that both providers take. For some others, Pillow would run an outside program.
_IMAGE_SIGNATURES = ("iVBORw0K", "/9j/", "R0lGOD", "UklGR")


class Body(BaseModel, ABC):
    """A request for a response. Its fields are those that have an effect."""

    api_fields: ClassVar[Collection[str]]  # every field that the SDK knows. Any other is refused.
    only_values: ClassVar[AllowedValues]  # Besides null, these fields may have only these values.

    model: str | None = None
    stream: bool | None = None

    @abstractmethod
    def to_call(self) -> Call: ...

    @abstractmethod
    def response(self, completion: Completion, model: str) -> BaseModel: ...

    @abstractmethod
    def events(self, completion: Completion, model: str) -> Iterable[Event]:
        """Return the stream of a response that is already whole."""


def parse(body_type: type[Body], fields: Mapping[str, Any]) -> Body:
    """Validate a request. Raise Refusal if it asks for anything that would be silently left undone."""
    for name, value in fields.items():
        if value is None or name in _SAMPLING_EXTENSIONS:
            continue
        if name not in body_type.api_fields and name not in body_type.model_fields:
            raise Refusal(f"Unknown field: {name:.80}.", code="unknown_parameter", param=name[:80])
        if name in body_type.only_values and value not in body_type.only_values[name]:
            raise Refusal(f"Rollbook does not support {name}={value!r:.80}.", code="unsupported_parameter", param=name)
    return validate(body_type, fields)


def validate(model_type: type[Model], fields: Mapping[str, Any]) -> Model:
    """Return the fields as a model, or raise a Refusal that names the one at fault."""
    try:
        return model_type.model_validate(fields)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))  # In a union, this branch got furthest.
        param = ".".join(str(key) for key in problem["loc"] if "[" not in str(key) and key != "str")
        raise Refusal(f"{param}: {problem['msg']:.300}.", code="invalid_value", param=param) from None


def _require_image(data: str) -> str:
    if not data.startswith(_IMAGE_SIGNATURES):
        raise ValueError("an image must be a PNG, JPEG, GIF or WebP file in base64")
    return data


def _require_data_url(url: str) -> str:
    if not url.startswith("data:"):  # A path would let a client read the server's files.
        raise ValueError("Rollbook downloads nothing, so an image must be a data URL")
    _require_image(url.partition(",")[2])
    return url


Base64Image = Annotated[str, AfterValidator(_require_image)]
DataUrl = Annotated[str, AfterValidator(_require_data_url)]


class ContentPart(BaseModel, ABC):
    @abstractmethod
    def to_part(self) -> Part: ...


class TextPart(ContentPart):
    text: str

    def to_part(self) -> Part:
        return {"type": "text", "text": self.text}


def content_of(content: str | Sequence[ContentPart] | None) -> str | list[Part]:
    """Return a message's content. It is a list only if it has an image, and otherwise has one text part to a line."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = [part.to_part() for part in content]
    return "\n".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def tool_schema(name: str, description: str | None, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def tool_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
