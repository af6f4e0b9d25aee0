"""Images and videos, and their form in a record's `inputs`.

They are stored there as `image/N` and `video/N`, where N counts through the conversation. A video also has `fps/N`.
"""

import base64
import hashlib
import io
import re
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_INPUT_NAME = re.compile(r"(image|video)/(\d+)")
_digests: dict[int, bytes] = {}  # The key is the `id` of an array. An entry is removed when its array is freed.


@dataclass(frozen=True, eq=False)
class MediaItem:
    """One image or video. Two items are equal if their pixels and frame rates are."""

    pixels: np.ndarray  # Read-only uint8 RGB, of shape [height, width, 3] or [frames, height, width, 3].
    fps: float | None = None  # The frame rate of a video, or None for an image.

    @property
    def kind(self) -> str:
        return "image" if self.fps is None else "video"

    def __hash__(self) -> int:
        return int.from_bytes(digest(self.pixels)[:7]) ^ hash(self.fps or 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MediaItem) and (digest(self.pixels), self.fps) == (digest(other.pixels), other.fps)


def is_media_input(name: str) -> bool:
    return bool(_INPUT_NAME.fullmatch(name))


def to_inputs(media: Sequence[MediaItem]) -> dict[str, np.ndarray]:
    """Return the `inputs` of a record whose conversation holds these images and videos, in this order."""
    pixels = {f"{item.kind}/{number}": item.pixels for number, item in enumerate(media)}
    return pixels | {f"fps/{number}": np.array(item.fps) for number, item in enumerate(media) if item.fps is not None}


def from_inputs(inputs: Mapping[str, np.ndarray]) -> list[MediaItem]:
    """Return the images and videos in a record's `inputs`. Raise ValueError unless `to_inputs` could have made them."""
    media = []
    for name in sorted(filter(is_media_input, inputs), key=lambda name: int(name.partition("/")[2])):
        fps = inputs.get(name.replace("video", "fps")) if name.startswith("video") else None
        media.append(MediaItem(inputs[name], None if fps is None else fps.item()))
    if to_inputs(media).keys() != inputs.keys() or not all(map(_is_rgb, media)):
        raise ValueError("inputs must be 8-bit RGB arrays named image/N or video/N, with fps/N for each video")
    return media


def digest(array: np.ndarray) -> bytes:
    """Return the SHA-256 of a read-only array. It is cached, because every turn of an episode holds the same images."""
    if id(array) not in _digests:
        sha256 = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
        sha256.update(array.tobytes())
        _digests[id(array)] = sha256.digest()
        weakref.finalize(array, _digests.pop, id(array), None)
    return _digests[id(array)]


def data_url(data: bytes, mime_type: str = "") -> str:
    return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"


def png_data_url(pixels: np.ndarray, compress_level: int) -> str:
    from PIL import Image

    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG", compress_level=compress_level)
    return data_url(png.getvalue(), "image/png")


def _is_rgb(item: MediaItem) -> bool:
    pixels = item.pixels
    ndim = 3 if item.fps is None else 4
    return pixels.dtype == np.uint8 and pixels.ndim == ndim and pixels.shape[-1] == 3 and pixels.size > 0
