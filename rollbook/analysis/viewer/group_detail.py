"""What the viewer's group page adds to `rollbook show`: each token with its logprob and mask, and the images."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollbook.analysis.show import GroupHistory, describe_group
from rollbook.experience import Experience
from rollbook.media import png_data_url
from rollbook.policy import thinking
from rollbook.utils.token_arrays import shared_prefix

PAGE_EPISODES = 32
PAGE_TOKENS = 40_000  # A page ends with the episode that exceeds this.
THUMBNAIL_PIXELS = 384
VIDEO_FRAMES = 8

CONTEXT, MASKED, TRAINED = range(3)  # a token's role, in the order of ROLES in static/group.js


class TokenDecoder:
    """Decodes token ids with a model's `tokenizer.json`, if this machine has it. It downloads nothing."""

    def __init__(self, *models: str) -> None:
        """`models` are folders or Hugging Face names, which are tried in order."""
        self._models = models
        self._tokenizer: Tokenizer | None = None

    def load(self) -> Tokenizer | None:
        for model in self._models:
            if self._tokenizer is not None:
                break
            with contextlib.suppress(Exception):  # The tokenizers library raises nothing narrower.
                local_file = Path(model, "tokenizer.json")
                path = local_file if local_file.is_file() else try_to_load_from_cache(model, local_file.name)
                self._tokenizer = Tokenizer.from_file(str(path))
        return self._tokenizer

    def decode(self, record: Experience, context_start: int, response_start: int) -> tuple[str, list[str]] | None:
        """Return the context as one text and the response as one text per token, or None if the ids are not text."""
        tokenizer, ids = self.load(), record.tokens.tolist()
        if not tokenizer or not response_start or tokenizer.id_to_token(max(ids)) is None:
            return None
        stream, pieces = DecodeStream(skip_special_tokens=False), []
        for token_id in ids[response_start - 1 :]:  # Start one early, because the first token loses its leading space.
            try:
                pieces.append(stream.step(tokenizer, token_id) or "")  # A character goes to the token that ends it.
            except Exception:  # The bytes are not valid UTF-8.
                stream = DecodeStream(skip_special_tokens=False)
                pieces.append("\ufffd")
        return tokenizer.decode(ids[context_start:response_start], skip_special_tokens=False), pieces[1:]


def group_page(history: GroupHistory, first_episode: int, decoder: TokenDecoder) -> dict[str, Any]:
    """Describe as many of a group's episodes as fit a page. Turns refer to images by index, so each is sent once."""
    group = describe_group(history)
    images: list[np.ndarray] = []
    episodes = []
    token_count = 0
    for episode in group["episodes"][first_episode : first_episode + PAGE_EPISODES]:
        if token_count > PAGE_TOKENS:
            break
        previous = None
        for turn in episode["turns"]:
            record = history.stored.generated[turn["position"]]
            turn |= _describe_tokens(record, previous, turn["spans"], decoder)
            turn["images"] = {
                name: _find_or_append(array, images)
                for name, array in record.inputs.items()
                if _is_image_or_video(name, array) and not (previous and name in previous.inputs)
            }
            token_count += len(turn["pieces"])
            previous = record
        episodes.append(episode)
    return group | {"episodes": episodes, "total": len(group["episodes"]), "images": list(map(_thumbnails, images))}


def split_thinking(response: str, info: Mapping[str, object]) -> tuple[str, str]:
    """Split a response into its thinking, with the markers, and its answer. The two add up to the response."""
    if info.get("unclosed_thinking"):
        return response, ""
    reasoning, answer = thinking.split_reasoning(response)
    start = max(0, response.rfind(answer)) if reasoning else 0
    return response[:start], response[start:]


def _describe_tokens(
    record: Experience, previous: Experience | None, trained_spans: Sequence[tuple[int, int]], decoder: TokenDecoder
) -> dict[str, object]:
    """Describe a turn's response by token, and the part of its context that the previous turn did not have."""
    response_start = int(record.action_mask.argmax()) if record.action_mask.any() else len(record.tokens)
    context_start = min(response_start, shared_prefix(previous.tokens, record.tokens)) if previous else 0
    decoded = decoder.decode(record, context_start, response_start)
    context, pieces = decoded or ("", list(map(str, record.tokens[response_start:].tolist())))
    roles = np.where(record.action_mask, MASKED, CONTEXT)
    for start, end in trained_spans:
        roles[start:end] = TRAINED
    logprobs = None if record.logprobs is None else record.logprobs[response_start:].astype(float).round(6).tolist()
    thinking_text = split_thinking("".join(pieces) if decoded else record.response, record.info)[0]
    token_starts = itertools.accumulate(map(len, pieces[:-1]), initial=0)
    return {
        "thinking": thinking_text,
        "thinking_tokens": sum(start < len(thinking_text) for start in token_starts) if decoded else 0,
        "decoded": bool(decoded),
        "context": context,
        "pieces": pieces,
        "roles": roles[response_start:].tolist(),
        "logprobs": logprobs,
    }


def _is_image_or_video(name: str, array: np.ndarray) -> bool:
    axes = {"image": 3, "video": 4}.get(name.partition("/")[0])
    return array.ndim == axes and array.dtype == np.uint8 and array.shape[-1] == 3 and array.size > 0


def _find_or_append(array: np.ndarray, arrays: list[np.ndarray]) -> int:
    for index, other in enumerate(arrays):
        if other is array or np.array_equal(other, array):
            return index
    arrays.append(array)
    return len(arrays) - 1


def _thumbnails(array: np.ndarray) -> list[str]:
    """Return a PNG data URL for an image, or one for each of a few evenly spaced frames of a video."""
    frames = array if array.ndim == 4 else array[None]
    urls = []
    for index in np.linspace(0, len(frames) - 1, min(VIDEO_FRAMES, len(frames))).round().astype(int):
        image = Image.fromarray(frames[index])
        image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        urls.append(png_data_url(np.asarray(image), compress_level=1))
    return urls
