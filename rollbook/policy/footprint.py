"""Estimates of a language model's memory from its config, for the engine and the trainer to plan with."""

from typing import Any

CONCURRENT_ENGINE_SHARE = 0.2  # Of a GPU, for the engine's cache and activations while the trainer works beside it.


def kv_bytes_per_token(config: Any, element_size: int) -> int:
    """This takes every layer for an attention layer, so it is too high for recurrent ones."""
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    # Latent attention gives the size of a key, which is no smaller than a value, under a name of its own.
    head_dim = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * config.num_hidden_layers * kv_heads * head_dim * element_size)


def prefill_bytes_per_token(config: Any, element_size: int) -> int:
    """Return what one layer holds at once without gradients: three of the MLP's activations, and the norm's copies."""
    intermediate_size = getattr(config, "intermediate_size", None)
    widest = intermediate_size if isinstance(intermediate_size, int) else 4 * config.hidden_size
    return int((3 * widest + 10 * config.hidden_size) * element_size)
