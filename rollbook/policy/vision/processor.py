"""A vision-language model's own processor: what a picture becomes in the text, and in the model's arguments."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollbook.errors import ConfigError, suggest
from rollbook.media import MediaItem

_PLAIN_TEXT = " 0 1 2 3 4 5 "
_MEMORY = 4096  # media whose tokens are remembered
_lock = threading.Lock()  # a processor changes its tokenizer's settings as it works


class Processor:
    def __init__(self, inner: Any, config: Any) -> None:
        self.inner = inner
        self.markers = {kind: mark for kind in ("image", "video") if (mark := getattr(inner, f"{kind}_token", None))}
        self._tokens = list(self.markers.values())
        ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
        self.placeholders = sorted({each for each in ids if each is not None})  # ids whose embeddings media replace
        self._ids: dict[int, np.ndarray] = {}

    def __deepcopy__(self, _: object) -> "Processor":
        return self

    def check_settings(self, given: Mapping[str, Any]) -> None:
        """transformers passes over a setting that no part of the processor knows."""
        parts = [self.inner, *(getattr(self.inner, name, None) for name in ("image_processor", "video_processor"))]
        known = {name for part in parts for name in (*dir(type(part)), *_accepted(part))} | {
            *vars(self.inner),
            "backend",
        }
        for name in given.keys() - known:
            raise ConfigError(f"Unknown key 'model.policy.processor.{name}'. {suggest(name, known)[:200]}")

    def escape_media_tokens(self, text: str) -> str:
        for token in self._tokens:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def count(self, text: str) -> int:
        """How many media a rendered text has markers for."""
        return len(self._split(text)) // 2

    def expand(self, text: str, media: Sequence[MediaItem]) -> str:
        """`text` with each medium's marker replaced by what the processor writes for it."""
        pieces = self._split(text)
        if len(pieces) == 1 and not media:
            return text
        if pieces[1::2] != [self._marker(medium) for medium in media]:
            raise ValueError(
                f"the new messages hold {len(media)} image(s) or video(s), but their text has the markers "
                f"{pieces[1::2]}. Either the text spells a marker itself, or the chat template leaves media out"
            )
        expansions = [self.ids(medium) for medium in media]
        with _lock:
            pieces[1::2] = [self.inner.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in expansions]
        return "".join(pieces)

    def ids(self, medium: MediaItem) -> np.ndarray:
        """The tokens that stand for a medium."""
        if (ids := self._ids.get(key := hash(medium))) is None:
            if len(self._ids) >= _MEMORY:
                self._ids = {}
            ids = self._ids[key] = self._run(self._marker(medium), [medium])["input_ids"][0].numpy()
        return ids

    def span(self, medium: MediaItem) -> slice:
        """The part of `ids` from its first placeholder to its last."""
        places = np.flatnonzero(np.isin(self.ids(medium), self.placeholders))
        return slice(int(places[0]), int(places[-1]) + 1)

    def locate(self, tokens: np.ndarray, media: Sequence[MediaItem]) -> list[tuple[int, MediaItem]]:
        """Where each medium's span starts. Raises ValueError unless the tokens hold just these media, whole."""
        places, found, end = np.flatnonzero(np.isin(tokens, self.placeholders)), [], 0
        for medium in media:
            expected, following = self.ids(medium)[self.span(medium)], places[places >= end]
            if not len(following) or not np.array_equal(tokens[following[0] :][: len(expected)], expected):
                raise ValueError(f"the tokens lack those of their {medium.kind}")
            found.append((int(following[0]), medium))
            end = following[0] + len(expected)
        if np.any(places >= end):
            raise ValueError("the tokens hold an image or video that was not given")
        return found

    def arguments(self, tokens: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Any]:
        """The model's arguments beside `input_ids`, for a sequence of exactly these tokens.

        The text cannot be encoded again, since that may give other ids than were sampled. So the processor sees the
        media amid other text, and what it makes for each token, such as a token type, is carried over by id.
        """
        made = self._run(_PLAIN_TEXT.join(["", *map(self._marker, media), ""]), media)
        [seen] = made.pop("input_ids").tolist()
        made.pop("attention_mask", None)
        for name, value in made.items():
            if getattr(value, "shape", None) == (1, len(seen)):
                by_id = dict(zip(seen, value[0].tolist(), strict=True))
                made[name] = value.new_tensor([[by_id.get(token, by_id[seen[-1]]) for token in tokens.tolist()]])
        return made

    def _split(self, text: str) -> list[str]:
        return re.split(f"({'|'.join(map(re.escape, self.markers.values()))})", text)

    def _marker(self, medium: MediaItem) -> str:
        if medium.kind not in self.markers:
            raise ValueError(f"this model takes no {medium.kind}")
        return str(self.markers[medium.kind])

    def _run(self, text: str, media: Sequence[MediaItem]) -> dict[str, Any]:
        from PIL import Image

        given: dict[str, Any] = {}
        if images := [Image.fromarray(medium.pixels) for medium in media if medium.fps is None]:
            given["images"] = [images]
        if videos := [medium for medium in media if medium.fps is not None]:
            given["videos"] = [[list(map(Image.fromarray, medium.pixels)) for medium in videos]]
            given |= {"video_metadata": list(map(_metadata, videos)), "do_sample_frames": False}
        with _lock:
            return dict(self.inner(text=[text], add_special_tokens=False, return_tensors="pt", **given))


def _accepted(part: Any) -> list[str]:
    return list(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))


def _metadata(video: MediaItem) -> dict[str, Any]:
    count, fps = len(video.pixels), video.fps or 1.0
    return {"total_num_frames": count, "fps": fps, "duration": count / fps, "frames_indices": list(range(count))}
