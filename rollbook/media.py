"""Images and videos as records hold them: `image/N` and `video/N` in `inputs`, numbered through the conversation."""

import hashlib
import re
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_NAME = re.compile(r"(image|video)/(\d+)")
_digests: dict[int, bytes] = {}  # by the id of a read-only array, for as long as that lives


@dataclass(frozen=True, eq=False)
class MediaItem:
    """Two are equal when their contents are."""

    pixels: np.ndarray  # read-only uint8 RGB: [height, width, 3], or [frames, height, width, 3]
    fps: float | None = None  # of a video's frames

    @property
    def kind(self) -> str:
        return "image" if self.fps is None else "video"

    def __hash__(self) -> int:
        return int.from_bytes(digest(self.pixels)[:7]) ^ hash(self.fps or 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MediaItem) and (digest(self.pixels), self.fps) == (digest(other.pixels), other.fps)


def is_media_input(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def to_inputs(media: Sequence[MediaItem]) -> dict[str, np.ndarray]:
    pixels = {f"{medium.kind}/{number}": medium.pixels for number, medium in enumerate(media)}
    return pixels | {f"fps/{number}": np.array(each.fps) for number, each in enumerate(media) if each.fps is not None}


def from_inputs(inputs: Mapping[str, np.ndarray]) -> list[MediaItem]:
    """Raises ValueError unless `inputs` is what `to_inputs` makes."""
    names = sorted(filter(is_media_input, inputs), key=lambda name: int(name.partition("/")[2]))
    rates = (inputs.get(name.replace("video", "fps")) if name.startswith("video") else None for name in names)
    media = [
        MediaItem(inputs[name], None if fps is None else fps.item()) for name, fps in zip(names, rates, strict=True)
    ]
    if to_inputs(media).keys() != inputs.keys() or not all(map(_well_formed, media)):
        raise ValueError("inputs must be 8-bit RGB arrays named image/N or video/N, with fps/N for each video")
    return media


def digest(array: np.ndarray) -> bytes:
    """The SHA-256 of a read-only array. An episode shows the same one at every turn, so it is remembered."""
    if (found := _digests.get(id(array))) is None:
        hashed = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
        hashed.update(array.tobytes())
        found = _digests[id(array)] = hashed.digest()
        weakref.finalize(array, _digests.pop, id(array), None)
    return found


def _well_formed(medium: MediaItem) -> bool:
    pixels, axes = medium.pixels, 3 if medium.fps is None else 4
    return pixels.dtype == np.uint8 and pixels.ndim == axes and pixels.shape[-1] == 3 and pixels.size > 0
