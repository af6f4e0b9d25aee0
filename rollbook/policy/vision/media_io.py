"""Messages as users, tasks and tools write them, to messages whose images and videos are pixels in memory."""

import base64
import functools
import io
import json
import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rollbook.errors import import_extra
from rollbook.media import MediaItem, digest
from rollbook.policy.tokenizer import Message, parts_of

MAX_PIXELS = 2**26  # of one image, or of all the frames that are taken from one video
MARKERS = {"image": "<image>", "video": "<video>"}  # how they appear in stored text


def as_content(value: Any) -> str | list[Any]:
    """What a tool or an environment returned, as a message's content: text, pictures, parts, or else JSON."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not any(map(_is_part, items)):
        return value if isinstance(value, str) else _json(value)
    return [_as_part(item if isinstance(item, str) or _is_part(item) else _json(item)) for item in items]


def is_text(messages: Iterable[Message]) -> bool:
    return not any(isinstance(message["content"], list) for message in messages)


def load(message: Message) -> Message:
    """The message with each image and video read and brought within its limits. This may block."""
    if not isinstance(message["content"], list):
        return message
    return {**message, "content": [_load_part(_as_part(part)) for part in message["content"]]}


def media_of(messages: Iterable[Message]) -> list[MediaItem]:
    return [part[part["type"]] for message in messages for part in parts_of(message) if part["type"] != "text"]


def _is_part(item: Any) -> bool:
    """Whether an item of a tool's output is meant as a part. A search result may have a `type` too."""
    if isinstance(item, Mapping):
        if item.get("type") == "text":
            return item.keys() == {"type", "text"}
        return item.get("type") in ("image", "image_url", "video") and len(item) > 1 and item.keys() <= _PART_KEYS
    return hasattr(item, "getexif") or (isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim == 3)


def _as_part(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping) and "type" in item:
        return item
    return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item}


def _json(value: Any) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd)
    )


def _load_part(part: Mapping[str, Any]) -> Mapping[str, Any]:
    if (kind := str(part["type"]).removesuffix("_url")) == "text":
        return {"type": "text", "text": str(part["text"])}
    if kind not in ("image", "video"):
        raise ValueError(f"a message's parts must be of type text, image or video, not {part['type']!r}")
    source = next((part[key] for key in (kind, "path", "url", "image_url") if part.get(key) is not None), None)
    if source is None:
        raise ValueError("an image or video part names no file and holds no pixels")
    if isinstance(source, MediaItem):
        return part
    source = source.get("url") if isinstance(source, Mapping) else source
    names = ("min_pixels", "max_pixels", "fps", "max_frames")
    limits = [default if part.get(name) is None else part[name] for name, default in zip(names, _LIMITS, strict=True)]
    if not all(isinstance(each, int | float) and each > 0 for each in limits) or limits[0] > min(limits[1], MAX_PIXELS):
        raise ValueError(f"{', '.join(names)} must be positive numbers, and min_pixels the lower of the first two")
    if isinstance(source, str | os.PathLike) and not str(source).startswith("data:"):
        if "://" in str(source).removeprefix("file://"):
            raise ValueError(f"Rollbook downloads nothing: save {source} as a file, and name that")
        path = os.fspath(source).removeprefix("file://")
        with _reading:
            return {"type": kind, kind: _read_file(kind, path, os.stat(path).st_mtime_ns, *limits)}
    return {"type": kind, kind: _read(kind, source, *limits)}


@functools.lru_cache(16)  # a group's members ask for the same file
def _read_file(kind: str, path: str, changed: int, *limits: float) -> MediaItem:
    with open(path, "rb") as file:
        return _read(kind, file, *limits)


def _read(kind: str, source: Any, *limits: float) -> MediaItem:
    least, most, fps, max_frames = limits
    if kind == "image":
        frames, rate = [_fit(_picture(source), least, most)], None
    else:
        listed = isinstance(source, list | tuple | np.ndarray)
        pictures, rate = _thin(source, fps, max_frames) if listed else _decode(_stream(source), fps, max_frames)
        frames = []
        for picture in pictures:
            frames.append(_fit(picture, least, most))
            _check_size(len(frames) * frames[0].size // 3)
    if len({frame.shape for frame in frames}) != 1:
        raise ValueError("a video needs at least one frame, and its frames must be of one size")
    pixels = np.array(frames[0] if rate is None else frames)
    pixels.setflags(write=False)
    return MediaItem(_alive.setdefault(digest(pixels), pixels), rate)


def _stream(source: Any) -> Any:
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    return io.BytesIO(source) if isinstance(source, bytes) else source


def _picture(source: Any) -> Any:
    """As a viewer shows it: upright, and white where it is transparent."""
    from PIL import Image, ImageOps

    if not isinstance(source, np.ndarray | Image.Image | str | bytes | os.PathLike) and not hasattr(source, "read"):
        raise ValueError(f"a picture must be a path, bytes, a PIL image or an array, not {source!r:.60}")
    if isinstance(source, np.ndarray):
        if source.dtype not in (np.uint8, np.uint16):
            raise ValueError(f"a picture's array must be uint8, not {source.dtype}")
        source = Image.fromarray(source)
    picture = source if isinstance(source, Image.Image) else Image.open(_stream(source))
    _check_size(picture.width * picture.height)
    if (picture := ImageOps.exif_transpose(picture)).mode.startswith("I;16"):  # which `convert` would clip
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def _fit(picture: Any, least: float, most: float) -> np.ndarray:
    area = picture.width * picture.height
    scale, rounded = (math.sqrt(most / area), math.floor) if area > most else (math.sqrt(least / area), math.ceil)
    if not least <= area <= most:
        picture = picture.resize([max(1, rounded(side * scale)) for side in picture.size])
    return np.asarray(picture)


def _thin(frames: Any, fps: float, max_frames: float) -> tuple[Iterable[Any], float]:
    stride = max(1, math.ceil(len(frames) / max_frames))
    return map(_picture, frames[::stride]), fps / stride


def _decode(file: Any, fps: float, max_frames: float) -> tuple[Iterable[Any], float]:
    """Frames at even times over the whole video: `fps` a second, or fewer if it is long or has fewer."""
    av = import_extra("av", "video")
    container = av.open(file, "r")
    if not container.streams.video or not container.duration:
        raise ValueError("the file holds no video of a known length")
    stream = container.streams.video[0]
    rate = min(fps, max_frames * av.time_base / container.duration, float(stream.average_rate or fps))

    def frames() -> Iterable[Any]:
        taken, start = 0, None
        with container:
            for frame in container.decode(stream):
                start = frame.time if start is None else start
                while taken < max_frames and frame.time - start >= taken / rate - 1e-6:
                    taken += 1
                    yield frame.to_image().rotate(frame.rotation, expand=True)

    return frames(), rate


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise ValueError(f"an image, or a video's frames together, may have {MAX_PIXELS:,} pixels at most")


_LIMITS = (1, math.inf, 2.0, 32)
_PART_KEYS = {"type", "image", "video", "path", "url", "image_url", "min_pixels", "max_pixels", "fps", "max_frames"}
_reading = threading.Lock()  # so that a group's members wait for one decoding of their file
_alive: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()  # and hold one copy of a picture
