"""Images and videos on the prefix tree.

The model's own forward pass runs on each medium alone, and is stopped where its text decoder would begin. That gives
the medium's embeddings and position ids, whatever the architecture. So a group's members and an episode's turns share
one run of the vision tower, as they share their text.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from rollbook.media import MediaItem
from rollbook.policy.devices import to_device
from rollbook.policy.prefix_tree import Branch
from rollbook.policy.vision.processor import Processor

Places = Sequence[tuple[int, MediaItem]]  # where the span of each of a sequence's media starts

_MEMORY = 4096  # media whose position offsets are remembered


class _Reached(Exception):
    """Carries the decoder's arguments out of the forward pass."""


class VisionEncoder:
    def __init__(self, model: Any, processor: Processor) -> None:
        self.processor, self._model = processor, model
        text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        self._tower_trains = any(each.requires_grad and each not in text for each in model.parameters())
        # [rows, span + 1]: how far each row of position ids is from counting up by one. No weight affects them.
        self._offsets: dict[int, np.ndarray] = {}
        self.position_rows = 1  # M-RoPE has several. The probe's image shows how many.

    def keys(self, tokens: np.ndarray, places: Places) -> np.ndarray:
        """The tokens with a negative number for each medium's span, so that two pictures never share a prefix."""
        keys = tokens.astype(np.int64)
        for start, medium in places:
            keys[start : start + self._length(medium)] = -1 - hash(medium)
        return keys

    def decoder_inputs(self, branches: Sequence[Branch], places: Sequence[Places]) -> dict[str, torch.Tensor]:
        """Embeddings and position ids for the nodes to be computed."""
        keys, device = np.concatenate([branch.tokens for branch in branches]), self._model.device
        embeddings = self._model.get_input_embeddings()(to_device(keys.clip(min=0), device))
        encoded: dict[MediaItem, torch.Tensor] = {}
        features, positions = [], []
        for branch, own in zip(branches, places, strict=True):
            indices = np.arange(len(branch.path) - len(branch.tokens), len(branch.path))
            shifted = indices[None]
            for start, medium in own:
                inside = indices[(indices >= start) & (indices < start + self._length(medium))] - start
                if medium not in encoded and (len(inside) or hash(medium) not in self._offsets):
                    encoded[medium] = self._encode(medium)
                if len(inside):
                    features.append(encoded[medium][inside[0] : inside[-1] + 1])
                offsets = self._offsets[hash(medium)]
                shifted = shifted + offsets[:, np.clip(indices - start, 0, offsets.shape[1] - 1)] * (indices >= start)
            positions.append(shifted)
        if len(self._offsets) > _MEMORY:
            self._offsets.clear()
        if features:
            embeddings = embeddings.index_put((to_device(np.flatnonzero(keys < 0), device),), torch.cat(features))
        rows = max(map(len, positions))
        ids = np.concatenate([np.broadcast_to(each, (rows, each.shape[1])) for each in positions], axis=1)
        position_ids = to_device(ids if rows == 1 else ids[:, None], device)
        return {"inputs_embeds": embeddings[None], "position_ids": position_ids}

    def position_shift(self, places: Places) -> np.ndarray:
        """Return how far each row of position ids is from a token's index, for the text after all these media."""
        shift = np.zeros(self.position_rows, np.int64)
        for _, medium in places:
            if hash(medium) not in self._offsets:
                self._encode(medium)
            shift += self._offsets[hash(medium)][:, -1]
        return shift

    def tensors(self, tokens: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Any]:
        """The arguments of the model's own forward pass."""
        given = self.processor.arguments(tokens, media) | {"input_ids": torch.tensor(tokens[None]).long()}
        return {name: each.to(self._model.device) if torch.is_tensor(each) else each for name, each in given.items()}

    def _length(self, medium: MediaItem) -> int:
        span = self.processor.span(medium)
        return span.stop - span.start

    def _encode(self, medium: MediaItem) -> torch.Tensor:
        """[span, hidden]. A tower that trains is run again for the backward pass, which bounds its memory."""
        span, word = self.processor.span(medium), min({0, 1, 2} - set(self.processor.placeholders))
        arguments = self.tensors(np.concatenate(([word], self.processor.ids(medium), [word])), [medium])

        def run() -> torch.Tensor:
            reached = self._until_decoder(arguments)
            counted = np.arange(span.start + 1, span.stop + 2)
            ids = reached.get("position_ids")
            rows = counted[None] if ids is None else ids.flatten(0, -2).cpu().numpy()[:, counted]
            self._offsets[hash(medium)], self.position_rows = rows - counted, len(rows)
            features: torch.Tensor = reached["inputs_embeds"][0, span.start + 1 : span.stop + 1]
            return features

        trains = torch.is_grad_enabled() and self._tower_trains
        features: torch.Tensor = checkpoint(run, use_reentrant=False) if trains else run()
        return features

    def _until_decoder(self, arguments: dict[str, Any]) -> dict[str, Any]:
        def stop(_: Any, __: Any, given: dict[str, Any]) -> None:
            raise _Reached(given)

        with self._model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self._model(**arguments, use_cache=False)
            except _Reached as reached:
                return dict(reached.args[0])
        raise RuntimeError("the model did not call its text decoder")
