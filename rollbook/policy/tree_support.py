"""Decide whether the prefix tree computes exactly what a model would compute by itself."""

from typing import Any

import numpy as np
import torch

from rollbook.media import MediaItem
from rollbook.policy import prefix_tree, reference
from rollbook.policy.vision.encoder import VisionEncoder


def enable_tree(model: Any, sight: VisionEncoder | None) -> str | None:
    """Switch a model to tree attention, or leave it as it was and return the reason."""
    decoder = prefix_tree.decoder_of(model)
    if obstacle := _obstacle_in_config(decoder):
        return obstacle
    with reference.in_float32(model):
        branches, expected, places = _pictured(model, sight) if sight else _worded(model)
        decoder.set_attn_implementation(prefix_tree.IMPLEMENTATION)
        try:
            inputs = sight.decoder_inputs(branches, places) if sight else None
            logits = model.get_output_embeddings()(prefix_tree.hidden_states(model, branches, inputs=inputs))
            gap = (logits[np.concatenate([branch.path for branch in branches])] - expected).abs().max()
            obstacle = None if gap <= 1e-4 * expected.abs().max() else "its logits on a prefix tree differ"
        except Exception as error:  # any architecture may come here, and none is bound to accept the tree's arguments
            obstacle = (
                str(error) if isinstance(error, prefix_tree.Unsupported) else f"it fails on a prefix tree ({error!r})"
            )
    if obstacle:
        decoder.set_attn_implementation("sdpa")
    return obstacle


def _worded(model: Any) -> tuple[list[prefix_tree.Branch], torch.Tensor, list[Any]]:
    """Two sequences that begin alike, and the model's own logits for them."""
    tokens = np.random.default_rng(0).integers(len(model.get_input_embeddings().weight), size=(2, 8))
    tokens[1, :3] = tokens[0, :3]
    logits = model(input_ids=torch.from_numpy(tokens).to(model.device), use_cache=False).logits
    return prefix_tree.merge(list(tokens)), logits.flatten(0, 1), []


def _pictured(model: Any, sight: VisionEncoder) -> tuple[list[prefix_tree.Branch], torch.Tensor, list[Any]]:
    """A picture between words, then other words that it must not see, and the model's own logits for both."""
    rng, processor = np.random.default_rng(0), sight.processor
    picture = MediaItem(rng.integers(256, size=(64, 256, 3), dtype=np.uint8))
    words = np.array([word for word in range(5, 16) if word not in processor.placeholders])
    tokens = np.concatenate((words[:5], processor.ids(picture), words[5:]))
    places = processor.locate(tokens, [picture])
    logits = [
        model(**sight.tensors(tokens, [picture]), use_cache=False).logits[0],
        model(input_ids=torch.from_numpy(words[None]).to(model.device), use_cache=False).logits[0],
    ]
    return prefix_tree.merge([sight.keys(tokens, places), words]), torch.cat(logits), [places, []]


def _obstacle_in_config(decoder: Any) -> str | None:
    """What would go wrong only on sequences that are longer, or logits that are larger, than the probe's."""
    config = decoder.config
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(kinds))}"
    if config._attn_implementation != "sdpa" or not decoder._supports_attention_backend:
        return "its attention cannot be replaced"
    if getattr(config, "final_logit_softcapping", None):
        return "it caps its logits"
    if any(kind in str(getattr(config, "rope_parameters", None)) for kind in ("dynamic", "longrope")):
        return "its position encoding depends on the longest sequence in a batch"
    return None
