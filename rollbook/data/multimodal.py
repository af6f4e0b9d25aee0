"""Put the images and videos that a row names into its prompt, with paths that hold in any working folder."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

KINDS = ("image", "video")


def with_media(prompt: Any, row: Mapping[str, Any], folder: Path) -> Any:
    """A prompt with no media stays as it is. Raises ValueError for a missing file, or markers that do not add up.

    The entries of the columns `images` and `videos` (or `image` and `video`) take the places of the prompt's `<image>`
    and `<video>` markers and empty parts. If it has none, they go before the first user's message.
    """
    listed = {kind: _listed(kind, row.get(f"{kind}s") or row.get(kind)) for kind in KINDS}
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    if not any(listed.values()) and not any(isinstance(message["content"], list) for message in messages):
        return prompt
    marker = "|".join(f"<{kind}>" for kind in KINDS if listed[kind])
    contents = [_parts(message["content"], marker) for message in messages]
    for kind in reversed(KINDS):
        gaps = [part for parts in contents for part in parts if part["type"] == kind and not _source_key(part)]
        if not gaps:
            first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
            contents[first][:0] = gaps = [{"type": kind} for _ in listed[kind]]
        if len(gaps) != len(listed[kind]):
            raise ValueError(f"the prompt has {len(gaps)} place(s) for a {kind}, but the row names {len(listed[kind])}")
        for gap, entry in zip(gaps, listed[kind], strict=True):
            gap.update(entry)
    for part in (part for parts in contents for part in parts):
        if key := _source_key(part):
            part[key] = _anchored(part[key], folder)
    return [{**message, "content": parts} for message, parts in zip(messages, contents, strict=True)]


def _listed(kind: str, value: Any) -> list[dict[str, Any]]:
    entries = value if isinstance(value, list) else [value] if value else []
    return [entry if isinstance(entry, dict) else {kind: entry} for entry in entries]


def _parts(content: Any, marker: str) -> list[dict[str, Any]]:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") in ("text", "image_url", *KINDS) for part in content):
            raise ValueError("each part of a message's content needs the `type` text, image, image_url or video")
        return [dict(part) for part in content]
    pieces = re.split(f"({marker})", content or "") if marker else [content or ""]
    return [
        {"type": text[1:-1]} if at % 2 else {"type": "text", "text": text} for at, text in enumerate(pieces) if text
    ]


def _source_key(part: Mapping[str, Any]) -> str | None:
    keys = () if part["type"] == "text" else (*KINDS, "path", "url", "image_url")
    return next((key for key in keys if part.get(key)), None)


def _anchored(source: Any, folder: Path) -> Any:
    if isinstance(source, list):
        return [_anchored(frame, folder) for frame in source]
    if isinstance(source, dict):
        source = source.get("url")
    if not isinstance(source, str) or "://" in source.removeprefix("file://")[:12]:
        raise ValueError(f"an image or video must be a file's path or a data: URL, not {source!r:.80}")
    if source.startswith("data:"):
        return source
    if not os.path.isfile(path := folder / os.path.expanduser(source.removeprefix("file://"))):
        raise ValueError(f"there is no file {path}")
    return str(path)
