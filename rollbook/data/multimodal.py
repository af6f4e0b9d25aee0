"""Inserts the images and videos that a row names into its prompt, with paths resolved from the dataset's folder."""

import os
import re
from pathlib import Path
from typing import Any

from rollbook.data import Row
from rollbook.data.chat_formats import Message

KINDS = ("image", "video")
_MARKER = re.compile(r"(?<!`)<\|?(?P<kind>image|video|audio)[ _]?(?P<number>\d*)\|?>(?!`)")

Part = dict[str, Any]  # one element of a message's content: text, an image or a video


def with_media(prompt: str | list[Message], row: Row, folder: Path) -> str | list[Message]:
    """Return the prompt with the row's `images` and `videos` (or `image` and `video`) as content parts.

    They fill the prompt's placeholders, which are `<image>` and `<video>` markers and parts without a source. If there
    are none, they go before the first user message. A missing file or a wrong number of placeholders raises ValueError.
    """
    media = {kind: _media_entries(kind, row.get(f"{kind}s") or row.get(kind)) for kind in KINDS}
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    if not any(media.values()) and not any(isinstance(message["content"], list) for message in messages):
        _check_markers(messages, [])
        return prompt
    marker_pattern = "|".join(f"<{kind}>" for kind in KINDS if media[kind])
    contents = [_split_content(message["content"], marker_pattern) for message in messages]
    for kind in reversed(KINDS):
        slots = [part for parts in contents for part in parts if part["type"] == kind and not _source_key(part)]
        if not slots:
            first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
            slots = [{"type": kind} for _ in media[kind]]
            contents[first_user] = slots + contents[first_user]
        if len(slots) != len(media[kind]):
            raise ValueError(f"the prompt has {len(slots)} place(s) for a {kind}, but the row names {len(media[kind])}")
        for slot, entry in zip(slots, media[kind], strict=True):
            slot.update(entry)
    for part in (part for parts in contents for part in parts):
        if key := _source_key(part):
            part[key] = _resolve_source(part[key], folder)
    messages = [{**message, "content": parts} for message, parts in zip(messages, contents, strict=True)]
    _check_markers(messages, [part["type"].removesuffix("_url") for parts in contents for part in parts])
    return messages


def _check_markers(messages: list[Message], part_kinds: list[str]) -> None:
    """Refuse a question that refers to media that the model would not get. An HTML element is not a marker."""
    for message in messages:
        if message["role"] != "user":
            continue
        content = message["content"]
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        for marker in _MARKER.finditer(text) if "<" in text else ():
            kind = marker["kind"]
            if part_kinds.count(kind) < max(1, int(marker["number"] or 1)) and f"</{kind}>" not in text:
                fix = "Audio is not supported" if kind == "audio" else f"List its files in a column named `{kind}s`"
                raise ValueError(
                    f"the prompt has the marker {marker[0]}, but the row has no such {kind}. {fix}. "
                    "If the marker is only text, put it in backticks"
                )


def _media_entries(kind: str, cell: object) -> list[Part]:
    entries = cell if isinstance(cell, list) else [cell] if cell else []
    return [entry if isinstance(entry, dict) else {kind: entry} for entry in entries]


def _split_content(content: str | list[Part] | None, marker_pattern: str) -> list[Part]:
    """Return a message's content as new parts. Each marker in a text becomes a part without a source."""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") in ("text", "image_url", *KINDS) for part in content):
            raise ValueError("each part of a message's content needs the `type` text, image, image_url or video")
        if any(part["type"] != "text" for part in content):
            return [dict(part) for part in content]
        return [piece for part in content for piece in _split_content(part["text"], marker_pattern)]
    pieces = re.split(f"({marker_pattern})", content or "") if marker_pattern else [content or ""]
    parts = []
    for index, piece in enumerate(pieces):  # Text and markers alternate.
        if piece:
            parts.append({"type": piece.strip("<>")} if index % 2 else {"type": "text", "text": piece})
    return parts


def _source_key(part: Part) -> str | None:
    """Return the key under which a part holds its path or URL, if it has one."""
    keys = () if part["type"] == "text" else (*KINDS, "path", "url", "image_url")
    return next((key for key in keys if part.get(key)), None)


def _resolve_source(source: object, folder: Path) -> object:
    if isinstance(source, list):
        return [_resolve_source(frame, folder) for frame in source]
    if isinstance(source, dict):
        source = source.get("url")
    if not isinstance(source, str) or "://" in source.removeprefix("file://")[:12]:
        raise ValueError(f"an image or video must be a file's path or a data: URL, not {source!r:.80}")
    if source.startswith("data:"):
        return source
    if not os.path.isfile(path := folder / os.path.expanduser(source.removeprefix("file://"))):
        raise ValueError(f"there is no file {path}")
    return str(path)
