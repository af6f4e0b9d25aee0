"""Copies to a device that do not wait for it, and the state of a GPU's memory."""

import numpy as np
import torch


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
