"""Decide whether the prefix tree computes exactly what a model would compute by itself."""

from typing import Any

import numpy as np
import torch

from rollbook.policy import tree


def enable_tree(model: Any) -> str | None:
    """Switch a model to tree attention, or leave it as it was and return the reason."""
    if obstacle := _obstacle_in_config(model):
        return obstacle
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = np.random.default_rng(0).integers(vocabulary, size=(2, 8))
    tokens[1, :3] = tokens[0, :3]
    with torch.no_grad():
        expected = model(input_ids=torch.from_numpy(tokens).to(model.device), use_cache=False).logits.flatten(0, 1)
        model.set_attn_implementation(tree.IMPLEMENTATION)
        try:
            branches = tree.merge(list(tokens))
            logits = model.get_output_embeddings()(tree.hidden_states(model, branches))
            gap = (logits[np.concatenate([branch.path for branch in branches])] - expected).abs().max()
            obstacle = None if gap <= 1e-4 * expected.abs().max() else "its logits on a prefix tree differ"
        except Exception as error:  # any architecture may come here, and none is bound to accept the tree's arguments
            obstacle = str(error) if isinstance(error, tree.Unsupported) else f"it fails on a prefix tree ({error!r})"
    if obstacle:
        model.set_attn_implementation("sdpa")
    return obstacle


def _obstacle_in_config(model: Any) -> str | None:
    """What would go wrong only on sequences that are longer, or logits that are larger, than the probe's."""
    config = model.config
    if config.get_text_config() is not config:
        return "it is a multimodal model"
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(kinds))}"
    if config._attn_implementation != "sdpa" or not model._supports_attention_backend:
        return "its attention cannot be replaced"
    if getattr(config, "final_logit_softcapping", None):
        return "it caps its logits"
    if any(kind in str(getattr(config, "rope_parameters", None)) for kind in ("dynamic", "longrope")):
        return "its position encoding depends on the longest sequence in a batch"
    return None
