"""Chat messages and tool schemas in OpenAI's form, and the text of a message."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]  # Its `content` is text or a list of parts.
Part = Mapping[str, Any]  # Its `type` says whether it is text, an image or a video.
Tools = Sequence[Mapping[str, Any]]


def parts_of(message: Message) -> list[Part]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def text_of(message: Message, markers: Mapping[str, str]) -> str:
    """Return a message's content as text, with a marker for each image and video."""
    parts = parts_of(message)
    return "".join(part["text"] if part["type"] == "text" else markers.get(part["type"], "") for part in parts)


def is_only_text(message: Message) -> bool:
    return all(part["type"] == "text" for part in parts_of(message))
