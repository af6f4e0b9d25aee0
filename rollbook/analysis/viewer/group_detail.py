"""What the group page shows beyond `rollbook show`: each token with its logprob and mask, and the pictures."""

import base64
import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollbook.analysis.show import GroupHistory, describe
from rollbook.experience import Experience
from rollbook.utils.token_arrays import shared_prefix

EPISODES = 32  # on one page, at most
TOKENS = 40_000  # a page ends with the episode that passes this
PIXELS = 384  # a picture's longer side
FRAMES = 8  # of a video, evenly spaced

CONTEXT, MASKED, TRAINS = range(3)


class TokenDecoder:
    """Turns ids into text with a model's `tokenizer.json`, if this machine has it. It downloads nothing."""

    def __init__(self, *models: str) -> None:
        """`models` are folders or Hugging Face names, to be tried in order."""
        self._models = models
        self._tokenizer: Any = None

    def load(self) -> Any:
        for model in self._models:
            if self._tokenizer is not None:
                break
            with contextlib.suppress(Exception):  # tokenizers raises nothing narrower
                own = Path(model, "tokenizer.json")
                path = str(own) if own.is_file() else try_to_load_from_cache(model, own.name)
                self._tokenizer = Tokenizer.from_file(str(path))
        return self._tokenizer

    def spell(self, record: Experience, since: int, start: int) -> tuple[str, list[str]] | None:
        """The text of the tokens from `since` to `start`, and each later token's own. None if they are no text."""
        tokenizer, ids = self.load(), record.tokens.tolist()
        if not tokenizer or not start or tokenizer.id_to_token(max(ids)) is None:
            return None
        stream, pieces = DecodeStream(skip_special_tokens=False), []
        for id_ in ids[start - 1 :]:  # one early, because a text's first token loses its space
            try:
                pieces.append(stream.step(tokenizer, id_) or "")  # a character goes to the token that completes it
            except Exception:  # bytes that are no UTF-8
                stream = DecodeStream(skip_special_tokens=False)
                pieces.append("\ufffd")
        return tokenizer.decode(ids[since:start], skip_special_tokens=False), pieces[1:]


def side_by_side(told: GroupHistory, first: int, speller: TokenDecoder) -> dict[str, Any]:
    """The group's episodes from the `first` on, as many as fit a page. Each picture is sent once."""
    group, generated = describe(told), told.stored.generated
    pictures: list[tuple[np.ndarray, list[str]]] = []
    shown: list[dict[str, Any]] = []
    tokens = 0
    for episode in group["episodes"][first : first + EPISODES]:
        if tokens > TOKENS:
            break
        earlier = None
        for turn in episode["turns"]:
            record = generated[turn["position"]]
            turn |= _tokens(record, earlier, turn["spans"], speller)
            new = [name for name in record.inputs if not (earlier and name in earlier.inputs)]
            names = [name for name in new if _is_picture(name, record)]
            turn["pictures"] = {name: _place(record.inputs[name], pictures) for name in names}
            tokens, earlier = tokens + len(turn["pieces"]), record
        shown.append(episode)
    return group | {"episodes": shown, "total": len(group["episodes"]), "pictures": [urls for _, urls in pictures]}


def _tokens(
    record: Experience, earlier: Experience | None, spans: Sequence[Any], speller: TokenDecoder
) -> dict[str, Any]:
    start = int(record.action_mask.argmax()) if record.action_mask.any() else len(record.tokens)
    since = min(start, shared_prefix(earlier.tokens, record.tokens)) if earlier else 0
    spelled = speller.spell(record, since, start)
    context, pieces = spelled or ("", [str(id_) for id_ in record.tokens[start:].tolist()])
    roles = np.where(record.action_mask, MASKED, CONTEXT)
    for low, high in spans:
        roles[low:high] = TRAINS
    logprobs = None if record.logprobs is None else record.logprobs[start:].astype(float).round(3).tolist()
    return {
        "spelled": bool(spelled),
        "context": context,
        "pieces": pieces,
        "roles": roles[start:].tolist(),
        "logprobs": logprobs,
    }


def _is_picture(name: str, record: Experience) -> bool:
    array = record.inputs[name]
    axes = {"image": 3, "video": 4}.get(name.partition("/")[0])
    return array.ndim == axes and array.dtype == np.uint8 and array.shape[-1] == 3 and array.size > 0


def _place(array: np.ndarray, pictures: list[tuple[np.ndarray, list[str]]]) -> int:
    for place, (known, _) in enumerate(pictures):
        if known is array or np.array_equal(known, array):
            return place
    frames = array if array.ndim == 4 else array[None]
    chosen = np.linspace(0, len(frames) - 1, min(FRAMES, len(frames))).round().astype(int)
    pictures.append((array, [_data_url(frames[at]) for at in chosen]))
    return len(pictures) - 1


def _data_url(pixels: np.ndarray) -> str:
    image, sink = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((PIXELS, PIXELS))
    image.save(sink, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(sink.getvalue()).decode()}"
