"""Compute the embeddings and position ids of images and videos, so that they can be nodes of a prefix tree.

The model's own forward pass runs on each image or video alone, and is stopped where it calls its text decoder. The
arguments of that call hold the embeddings and position ids, whatever the architecture. The responses of a group and the
turns of an episode therefore share one run of the vision tower, just as they share their text.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rollbook.media import MediaItem
from rollbook.policy.devices import to_device
from rollbook.policy.tree_attention import Branch
from rollbook.policy.vision.processor import MAX_CACHED_MEDIA, MediaProcessor

# A sequence's images and videos, each with the index of its first placeholder token, where its span starts.
MediaSpans = Sequence[tuple[int, MediaItem]]


class _DecoderReached(Exception):
    """Stops the model's forward pass, and carries the text decoder's keyword arguments out of it."""


class VisionEncoder:
    def __init__(self, model: PreTrainedModel, processor: MediaProcessor) -> None:
        self.processor, self._model = processor, model
        text_parameters = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        self._tower_trains = any(parameter.requires_grad for parameter in set(model.parameters()) - text_parameters)
        # For each item's hash, position id minus token index over its span and the next token: [rows, span + 1].
        # The weights do not affect these offsets, so they stay valid across a weight sync.
        self._offsets: dict[int, np.ndarray] = {}
        self.position_rows = (
            1  # M-RoPE has several rows of position ids. Encoding the start-up probe's image sets this.
        )

    def prefix_keys(self, tokens: np.ndarray, spans: MediaSpans) -> np.ndarray:
        """Return the tokens with each span set to a negative hash of its item, so different images share no prefix."""
        keys = tokens.astype(np.int64)
        for start, item in spans:
            keys[start : start + self._span_length(item)] = -1 - hash(item)
        return keys

    def decoder_inputs(self, branches: Sequence[Branch], spans: Sequence[MediaSpans]) -> dict[str, torch.Tensor]:
        """Return the text decoder's `inputs_embeds` and `position_ids` for the new nodes of the branches."""
        keys, device = np.concatenate([branch.tokens for branch in branches]), self._model.device
        embeddings = self._model.get_input_embeddings()(to_device(keys.clip(min=0), device))  # [nodes, hidden]
        encoded: dict[MediaItem, torch.Tensor] = {}
        media_embeddings, positions_by_branch = [], []
        for branch, branch_spans in zip(branches, spans, strict=True):
            positions = branch.positions[None]  # [rows, new nodes]
            for start, item in branch_spans:
                from_start = branch.positions - start
                in_span = from_start[(from_start >= 0) & (from_start < self._span_length(item))]
                if item not in encoded and (len(in_span) or hash(item) not in self._offsets):
                    encoded[item] = self._encode(item)
                if len(in_span):
                    media_embeddings.append(encoded[item][in_span[0] : in_span[-1] + 1])
                offsets = self._offsets[hash(item)]  # The last column applies to all the tokens after the span.
                positions = positions + offsets[:, np.clip(from_start, 0, offsets.shape[1] - 1)] * (from_start >= 0)
            positions_by_branch.append(positions)
        if len(self._offsets) > MAX_CACHED_MEDIA:
            self._offsets.clear()
        if media_embeddings:
            media_nodes = to_device(np.flatnonzero(keys < 0), device)
            embeddings = embeddings.index_put((media_nodes,), torch.cat(media_embeddings))
        rows = max(map(len, positions_by_branch))
        all_positions = np.hstack([np.broadcast_to(ids, (rows, ids.shape[1])) for ids in positions_by_branch])
        position_ids = to_device(all_positions if rows == 1 else all_positions[:, None], device)
        return {"inputs_embeds": embeddings[None], "position_ids": position_ids}

    def position_shift(self, spans: MediaSpans) -> np.ndarray:
        """Return position id minus token index for the text after these media, for each row of position ids."""
        shift = np.zeros(self.position_rows, np.int64)
        for _, item in spans:
            if hash(item) not in self._offsets:
                self._encode(item)
            shift += self._offsets[hash(item)][:, -1]
        return shift

    def forward_kwargs(self, tokens: np.ndarray, media: Sequence[MediaItem]) -> dict[str, Any]:
        """Return the keyword arguments with which the model's own forward pass runs on one sequence and its media."""
        kwargs = self.processor.media_kwargs(tokens, media) | {"input_ids": torch.tensor(tokens[None]).long()}
        device = self._model.device
        return {name: value.to(device) if torch.is_tensor(value) else value for name, value in kwargs.items()}

    def _span_length(self, item: MediaItem) -> int:
        span = self.processor.span(item)
        return span.stop - span.start

    def _encode(self, item: MediaItem) -> torch.Tensor:
        """Return the item's embeddings, [span, hidden], and cache its position offsets."""
        span = self.processor.span(item)
        text_token = min({0, 1, 2} - set(self.processor.placeholders))
        kwargs = self.forward_kwargs(
            np.concatenate(([text_token], self.processor.token_ids(item), [text_token])), [item]
        )

        def run_tower() -> torch.Tensor:
            decoder_kwargs = self._run_until_decoder(kwargs)
            indices = np.arange(span.start + 1, span.stop + 2)  # the span and the token after it
            position_ids = decoder_kwargs.get("position_ids")
            positions = indices[None] if position_ids is None else position_ids.flatten(0, -2).cpu().numpy()[:, indices]
            self._offsets[hash(item)], self.position_rows = positions - indices, len(positions)
            return decoder_kwargs["inputs_embeds"][0, span.start + 1 : span.stop + 1]

        if torch.is_grad_enabled() and self._tower_trains:  # Recomputing it in the backward pass bounds its memory.
            return checkpoint(run_tower, use_reentrant=False)
        return run_tower()

    def _run_until_decoder(self, kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
        def stop(_decoder: object, _args: object, decoder_kwargs: dict[str, torch.Tensor]) -> None:
            raise _DecoderReached(decoder_kwargs)

        with self._model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self._model(**kwargs, use_cache=False)
            except _DecoderReached as reached:
                return dict(reached.args[0])
        raise RuntimeError("the model did not call its text decoder")
