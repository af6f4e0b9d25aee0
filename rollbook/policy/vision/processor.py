"""Wrap a vision-language model's processor, which turns an image or a video into tokens and into model inputs.

A marker is the text that the chat template writes for an image or a video, such as `<image>`. The processor expands it
into many tokens. The placeholders among those are the ones whose embeddings the vision tower's output replaces.
"""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rollbook.errors import ConfigError, suggest
from rollbook.media import MediaItem

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, ProcessorMixin

MAX_CACHED_MEDIA = 4096
_FILLER_TEXT = " 0 1 2 3 4 5 "
_lock = threading.Lock()  # A transformers processor changes its tokenizer's settings while it runs.


class MediaProcessor:
    def __init__(self, hf_processor: "ProcessorMixin", config: "PreTrainedConfig") -> None:
        self.hf_processor = hf_processor
        markers = {kind: getattr(hf_processor, f"{kind}_token", None) for kind in ("image", "video")}
        self.markers: dict[str, str] = {kind: marker for kind, marker in markers.items() if marker}
        self._media_tokens = list(self.markers.values())
        token_ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
        self.placeholders = sorted({token_id for token_id in token_ids if token_id is not None})
        self._ids_by_hash: dict[int, np.ndarray] = {}

    def __deepcopy__(self, _: object) -> "MediaProcessor":
        return self

    def check_settings(self, settings: Mapping[str, object]) -> None:
        """Raise ConfigError for a setting that no part of the processor knows. transformers would ignore it."""
        known = {*vars(self.hf_processor), "backend"}
        parts = [getattr(self.hf_processor, name, None) for name in ("image_processor", "video_processor")]
        for part in (self.hf_processor, *parts):
            known.update(dir(type(part)), getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))
        for name in settings.keys() - known:
            raise ConfigError(f"Unknown key 'model.policy.processor.{name}'. {suggest(name, known)[:200]}")

    def escape_media_tokens(self, text: str) -> str:
        """Put a space into every image or video token that the text spells out, so that it is read as plain text."""
        for token in self._media_tokens:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def count_markers(self, text: str) -> int:
        """Return the number of image and video markers in a rendered text."""
        return len(self._split_at_markers(text)) // 2

    def expand_media_tokens(self, text: str, media: Sequence[MediaItem]) -> str:
        """Return the text with each marker replaced by the tokens that the processor writes for its image or video."""
        pieces = self._split_at_markers(text)
        if len(pieces) == 1 and not media:
            return text
        if pieces[1::2] != [self._marker(item) for item in media]:
            raise ValueError(
                f"the new messages hold {len(media)} image(s) or video(s), but their text has the markers "
                f"{pieces[1::2]}. Either the text spells a marker itself, or the chat template leaves media out"
            )
        expansions, tokenizer = [self.token_ids(item) for item in media], self.hf_processor.tokenizer
        with _lock:
            pieces[1::2] = [tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in expansions]
        return "".join(pieces)

    def token_ids(self, item: MediaItem) -> np.ndarray:
        """Return the token ids into which the processor expands the marker of an image or a video."""
        ids = self._ids_by_hash.get(hash(item))
        if ids is None:
            if len(self._ids_by_hash) >= MAX_CACHED_MEDIA:
                self._ids_by_hash = {}
            ids = self._ids_by_hash[hash(item)] = self._process(self._marker(item), [item])["input_ids"][0].numpy()
        return ids

    def span(self, item: MediaItem) -> slice:
        """Return the slice of the item's token ids that runs from its first placeholder to its last."""
        indices = np.flatnonzero(np.isin(self.token_ids(item), self.placeholders))
        return slice(int(indices[0]), int(indices[-1]) + 1)

    def locate(self, tokens: np.ndarray, media: Sequence[MediaItem]) -> list[tuple[int, MediaItem]]:
        """Return where each item's span starts. Raise ValueError unless `tokens` hold exactly these items, in full."""
        unmatched = np.flatnonzero(np.isin(tokens, self.placeholders))  # the indices of placeholders in no span yet
        spans = []
        for item in media:
            expected = self.token_ids(item)[self.span(item)]
            if not len(unmatched) or not np.array_equal(tokens[unmatched[0] :][: len(expected)], expected):
                raise ValueError(f"the tokens lack the placeholders of their {item.kind}")
            spans.append((int(unmatched[0]), item))
            unmatched = unmatched[unmatched >= unmatched[0] + len(expected)]
        if len(unmatched):
            raise ValueError("the tokens hold placeholders for an image or video that was not given")
        return spans

    def media_kwargs(self, tokens: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Any]:
        """Return the model's keyword arguments other than `input_ids`, such as `pixel_values`, for these tokens.

        Tokenizing the text again might give other ids than were sampled. So the processor gets the media amid filler
        text, and its per-token outputs, such as token types, are carried over to `tokens` by token id.
        """
        kwargs = self._process(_FILLER_TEXT.join(["", *map(self._marker, media), ""]), media)
        [processed_ids] = kwargs.pop("input_ids").tolist()
        kwargs.pop("attention_mask", None)
        for name, value in kwargs.items():
            if getattr(value, "shape", None) == (1, len(processed_ids)):
                value_by_id = dict(zip(processed_ids, value[0].tolist(), strict=True))
                text_value = value_by_id[processed_ids[-1]]
                kwargs[name] = value.new_tensor([[value_by_id.get(token, text_value) for token in tokens.tolist()]])
        return kwargs

    def _split_at_markers(self, text: str) -> list[str]:
        """Split the text into pieces, of which those at odd indices are the markers."""
        return re.split(f"({'|'.join(map(re.escape, self.markers.values()))})", text)

    def _marker(self, item: MediaItem) -> str:
        if item.kind not in self.markers:
            raise ValueError(f"this model takes no {item.kind}")
        return str(self.markers[item.kind])

    def _process(self, text: str, media: Sequence[MediaItem]) -> dict[str, Any]:
        from PIL import Image

        kwargs: dict[str, object] = {}
        if images := [Image.fromarray(item.pixels) for item in media if item.kind == "image"]:
            kwargs["images"] = [images]
        if videos := [item for item in media if item.kind == "video"]:
            kwargs["videos"] = [[list(map(Image.fromarray, video.pixels)) for video in videos]]
            kwargs |= {"video_metadata": list(map(_video_metadata, videos)), "do_sample_frames": False}
        with _lock:
            return dict(self.hf_processor(text=[text], add_special_tokens=False, return_tensors="pt", **kwargs))


def _video_metadata(video: MediaItem) -> dict[str, object]:
    frames, fps = len(video.pixels), video.fps or 1.0
    return {"total_num_frames": frames, "fps": fps, "duration": frames / fps, "frames_indices": list(range(frames))}
