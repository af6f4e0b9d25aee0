"""Copies to a device that do not wait for it, and the state of a GPU's memory.

Estimates of a language model's memory from its config, for the engine and the trainer to plan with.
"""

from typing import Any

import numpy as np
import torch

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


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """An ordinary copy to a GPU waits for all the work that is queued there. A copy from pinned memory does not."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def available_bytes(device: torch.device) -> int:
    """Return what this process can still allocate on a GPU: the free memory, and what torch holds for reuse."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def total_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def take_peak_bytes(device: torch.device) -> int:
    """Return the most that this process has had allocated on a GPU since the last call."""
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def is_out_of_memory(error: Exception) -> bool:
    """torch has a class for a GPU's failed allocation, and only a message for a CPU's."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"
