"""Helpers for devices: copies that do not block, a GPU's memory statistics, and estimates of a model's memory use."""

from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The engine's KV cache and activations get this share of a GPU on which the trainer runs at the same time.
CONCURRENT_ENGINE_SHARE = 0.2


def kv_bytes_per_token(config: "PreTrainedConfig", element_size: int) -> int:
    """Estimate the KV cache's size per token. Every layer but a Gated DeltaNet counts as attention."""
    width = sum(map(_key_width, config.per_layer_config))  # Gemma 4's layers differ in their heads.
    attention_layers = max(1, config.num_hidden_layers - _delta_net_layers(config))
    return int(2 * attention_layers * width // config.num_hidden_layers * element_size)


def _key_width(layer: "PreTrainedConfig") -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    kv_heads = getattr(layer, "num_key_value_heads", None) or heads
    # Models with latent attention call the size of a key `qk_head_dim`. Their values are no larger.
    head_dim = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int(kv_heads * head_dim)


def state_bytes_per_sequence(config: "PreTrainedConfig", element_size: int) -> int:
    """Return the size of the state that Gated DeltaNet layers keep for one sequence, or 0 if there are none."""
    if not (layers := _delta_net_layers(config)):
        return 0
    value_width = config.linear_num_value_heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + value_width
    window = (config.linear_conv_kernel_dim - 1) * channels * element_size
    return int(layers * (window + 4 * value_width * config.linear_key_head_dim))


def _delta_net_layers(config: "PreTrainedConfig") -> int:
    return config.layer_types.count("linear_attention") if hasattr(config, "linear_num_value_heads") else 0


def prefill_bytes_per_token(config: "PreTrainedConfig", element_size: int) -> int:
    """Estimate a layer's peak memory per token without gradients: three MLP activations, and the norm's copies."""
    sizes = [getattr(layer, "intermediate_size", None) for layer in config.per_layer_config]
    mlp_width = max(size if isinstance(size, int) else 4 * config.hidden_size for size in sizes)
    layer_bytes = 3 * mlp_width * element_size
    if _delta_net_layers(config):  # The delta rule holds about 16 float32 tensors of the values' width.
        layer_bytes = max(layer_bytes, 16 * 4 * config.linear_num_value_heads * config.linear_value_head_dim)
    return int(layer_bytes + 10 * config.hidden_size * element_size)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to a device. It goes through pinned memory, so that it does not wait for a GPU's queued work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def available_bytes(device: torch.device) -> int:
    """Return what this process can still allocate on a GPU: the free memory, and what torch holds for reuse."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def total_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def take_peak_bytes(device: torch.device) -> int:
    """Return this process's peak allocation on a GPU since the last call, and reset the peak."""
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an allocation failed. torch has an exception class for that on a GPU, but not on a CPU."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"
