"""The shapes of real models, as arguments of `AutoConfig.for_model`. Random weights take as long as trained ones."""

from typing import Any

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _qwen(model_type: str, sizes: tuple[int, ...], vocab_size: int, is_tied: bool) -> dict[str, Any]:
    shared = {"model_type": model_type, "vocab_size": vocab_size, "tie_word_embeddings": is_tied, "head_dim": 128}
    return shared | dict(zip(_NAMES, sizes, strict=True)) | {"max_position_embeddings": 32_768}


SHAPES = {
    "qwen2.5-1.5b": _qwen("qwen2", (1536, 8960, 28, 12, 2), 151_936, True),
    "qwen2.5-7b": _qwen("qwen2", (3584, 18_944, 28, 28, 4), 152_064, False),
    "qwen3-4b": _qwen("qwen3", (2560, 9728, 36, 32, 8), 151_936, True),
    "qwen3-14b": _qwen("qwen3", (5120, 17_408, 40, 40, 8), 151_936, False),
    "tiny": _qwen("qwen2", (32, 64, 2, 4, 2), 8192, True) | {"head_dim": 8},
}
