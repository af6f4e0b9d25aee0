"""Read the images and videos in messages from files, data URLs, bytes, arrays or PIL images into pixel arrays."""

import base64
import functools
import io
import json
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from rollbook.errors import import_extra
from rollbook.media import MediaItem, digest
from rollbook.policy.messages import Message, Part, parts_of

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**26  # the limit for one image, or for all the frames that are taken from one video
MARKERS = {"image": "<image>", "video": "<video>"}  # These stand for images and videos in stored text.


class _Limits(NamedTuple):
    """The options that an image or video part may set, with their defaults."""

    min_pixels: float = 1
    max_pixels: float = math.inf
    fps: float = 2.0
    max_frames: float = 32


_PART_KEYS = {"type", "image", "video", "path", "url", "image_url", *_Limits._fields}
# A group's episodes load the same media. The lock makes them wait for one decoding, and they then share one array.
_file_lock = threading.Lock()
_pixels_by_digest: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()


def as_content(value: object) -> str | list[Any]:
    """Convert a tool's or an environment's output to message content. All but text, images and parts becomes JSON."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not any(map(_is_part, items)):
        return value if isinstance(value, str) else _to_json(value)
    return [_as_part(item if isinstance(item, str) or _is_part(item) else _to_json(item)) for item in items]


def is_text(messages: Iterable[Message]) -> bool:
    return not any(isinstance(message["content"], list) for message in messages)


def load_media(message: Message) -> Message:
    """Return the message with each image and video read and resized to its limits. This may block."""
    if not isinstance(message["content"], list):
        return message
    return {**message, "content": [_load_part(_as_part(part)) for part in message["content"]]}


def media_of(messages: Iterable[Message]) -> list[MediaItem]:
    return [part[part["type"]] for message in messages for part in parts_of(message) if part["type"] != "text"]


def _is_part(item: object) -> bool:
    """Return whether an item of a tool's output is an image or a message part. Other data may have a `type` too."""
    if isinstance(item, Mapping):
        if item.get("type") == "text":
            return item.keys() == {"type", "text"}
        return item.get("type") in ("image", "image_url", "video") and len(item) > 1 and item.keys() <= _PART_KEYS
    return hasattr(item, "getexif") or (isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim == 3)


def _as_part(item: object) -> Part:
    if isinstance(item, Mapping) and "type" in item:
        return item
    return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item}


def _to_json(value: object) -> str:
    def convert(item: object) -> object:
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.dumps(value, ensure_ascii=False, default=convert)


def _load_part(part: Part) -> Part:
    kind = str(part["type"]).removesuffix("_url")
    if kind == "text":
        return {"type": "text", "text": str(part["text"])}
    if kind not in ("image", "video"):
        raise ValueError(f"a message's parts must be of type text, image or video, not {part['type']!r}")
    source = next((part[key] for key in (kind, "path", "url", "image_url") if part.get(key) is not None), None)
    if source is None:
        raise ValueError("an image or video part names no file and holds no pixels")
    if isinstance(source, MediaItem):
        return part
    source = source.get("url") if isinstance(source, Mapping) else source
    limits = _Limits(**{name: part[name] for name in _Limits._fields if part.get(name) is not None})
    are_positive = all(isinstance(limit, int | float) and limit > 0 for limit in limits)
    if not are_positive or limits.min_pixels > min(limits.max_pixels, MAX_PIXELS):
        raise ValueError(f"{', '.join(_Limits._fields)} must be positive numbers, and min_pixels at most max_pixels")
    if isinstance(source, str | os.PathLike) and not str(source).startswith("data:"):
        if "://" in str(source).removeprefix("file://"):
            raise ValueError(f"Rollbook downloads nothing: save {source} as a file, and give its path")
        path = os.fspath(source).removeprefix("file://")
        with _file_lock:
            return {"type": kind, kind: _read_file(kind, path, os.stat(path).st_mtime_ns, limits)}
    return {"type": kind, kind: _read(kind, source, limits)}


@functools.lru_cache(16)  # `mtime_ns` is part of the cache key, so a file that has changed is read again.
def _read_file(kind: str, path: str, mtime_ns: int, limits: _Limits) -> MediaItem:
    with open(path, "rb") as file:
        return _read(kind, file, limits)


def _read(kind: str, source: Any, limits: _Limits) -> MediaItem:
    images: Iterable[Image]
    if kind == "image":
        images, fps = [_open_image(source)], None
    elif isinstance(source, list | tuple | np.ndarray):  # The video is given as its frames.
        stride = max(1, math.ceil(len(source) / limits.max_frames))
        images, fps = map(_open_image, source[::stride]), limits.fps / stride
    else:
        images, fps = _decode_video(_as_file(source), limits)
    frames = []
    for image in images:
        frames.append(_resize(image, limits))
        if kind == "video":
            _check_size(len(frames) * frames[0].size // 3)
    if len({frame.shape for frame in frames}) != 1:
        raise ValueError("a video needs at least one frame, and its frames must all have the same size")
    pixels = np.array(frames[0] if kind == "image" else frames)
    pixels.setflags(write=False)
    return MediaItem(_pixels_by_digest.setdefault(digest(pixels), pixels), fps)


def _as_file(source: Any) -> Any:
    """Wrap bytes or a data URL in a file object. Return any other source unchanged."""
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    return io.BytesIO(source) if isinstance(source, bytes) else source


def _open_image(source: object) -> "Image":
    """Return the image in RGB as a viewer would show it: upright, and white where it is transparent."""
    from PIL import Image, ImageOps

    if not isinstance(source, np.ndarray | Image.Image | str | bytes | os.PathLike) and not hasattr(source, "read"):
        raise ValueError(f"an image must be a path, bytes, a PIL image or an array, not {source!r:.60}")
    if isinstance(source, np.ndarray):
        if source.dtype not in (np.uint8, np.uint16):
            raise ValueError(f"an image's array must be uint8, not {source.dtype}")
        source = Image.fromarray(source)
    image = source if isinstance(source, Image.Image) else Image.open(_as_file(source))
    _check_size(image.width * image.height)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _resize(image: "Image", limits: _Limits) -> np.ndarray:
    area = image.width * image.height
    if area > limits.max_pixels:
        image = image.resize([max(1, math.floor(side * math.sqrt(limits.max_pixels / area))) for side in image.size])
    elif area < limits.min_pixels:
        image = image.resize([math.ceil(side * math.sqrt(limits.min_pixels / area)) for side in image.size])
    return np.asarray(image)


def _decode_video(file: BinaryIO, limits: _Limits) -> tuple[Iterator["Image"], float]:
    """Return evenly spaced frames and their rate. It is below `limits.fps` if the video is long or has fewer frames."""
    av = import_extra("av", "video")
    container = av.open(file, "r")
    if not container.streams.video or not container.duration:
        raise ValueError("the file holds no video of a known length")
    stream = container.streams.video[0]
    video_fps = float(stream.average_rate or limits.fps)
    fps = min(limits.fps, limits.max_frames * av.time_base / container.duration, video_fps)

    def frames() -> Iterator["Image"]:
        count, start_time = 0, None
        with container:
            for frame in container.decode(stream):
                start_time = frame.time if start_time is None else start_time
                while count < limits.max_frames and frame.time - start_time >= count / fps - 1e-6:
                    count += 1
                    yield frame.to_image().rotate(frame.rotation, expand=True)

    return frames(), fps


def _check_size(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise ValueError(f"an image, or a video's frames together, may have {MAX_PIXELS:,} pixels at most")
