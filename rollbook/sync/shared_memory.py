"""Let another process of this machine map a storage: by CUDA IPC on a GPU, and through /proc on a CPU.

This is the only part of the `cuda_ipc` method that depends on the device. A handle is plain JSON. It can be mapped any
number of times, by any number of processes, for as long as its owner keeps the storage.
"""

import os
from pathlib import Path
from typing import Any, cast

import torch

from rollbook.buffer.control import roster

Handle = dict[str, Any]

# torch counts a share as having one reader, who unmaps it once. More readers would take the count below zero and a
# killed one would leave it at one; either way torch would never free the storage. So the owner gives up the count at
# once, and readers decrement a counter that does not exist, which torch ignores as it does after an owner's death.
_NO_COUNTER = b"/rollbook_no_counter"


def export(storage: torch.UntypedStorage) -> Handle:
    """Call it once for a storage, since each call on a GPU takes a CUDA event that lasts as long as the storage."""
    if storage.device.type == "cpu":
        descriptor, size = storage._share_fd_cpu_()  # This moves the bytes, in place, to a shared file with no name.
        return {"host": roster.this_host(), "path": f"/proc/{os.getpid()}/fd/{descriptor}", "size": size}
    _, allocation, size, offset, counter_file, counter_index, _, _ = storage._share_cuda_()
    torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_index)
    return {
        "gpu": _uuid(storage.device.index),
        "allocation": allocation.hex(),
        "size": size,
        "offset": offset,
        "counter_file": counter_file.decode(),
    }


def attach(handle: Handle) -> torch.UntypedStorage:
    """Map a storage, until the result is dropped. The owner must have synchronised its device after its last write."""
    if "gpu" not in handle:
        if handle["host"] != roster.this_host():
            raise RuntimeError("the trainer runs on another machine, or in another container")
        return cast(torch.UntypedStorage, torch.UntypedStorage.from_file(handle["path"], False, handle["size"]))
    # The two processes may number their GPUs differently.
    index = next((index for index in range(torch.cuda.device_count()) if _uuid(index) == handle["gpu"]), None)
    if index is None:
        raise RuntimeError("the explorer does not see the trainer's GPU")
    allocation, no_event = bytes.fromhex(handle["allocation"]), (bytes(64), False)
    return torch.UntypedStorage._new_shared_cuda(
        index, allocation, handle["size"], handle["offset"], _NO_COUNTER, 0, *no_event
    )


def remove_leftovers(handle: Handle) -> None:
    """Delete the small file of counters that torch leaves behind when the owner of a handle is killed."""
    if (name := Path(handle.get("counter_file", "")).name).startswith("torch_"):
        Path("/dev/shm", name).unlink(missing_ok=True)


def _uuid(index: int) -> str:
    """This also initialises CUDA, which `_new_shared_cuda` does not do for itself."""
    return str(torch.cuda.get_device_properties(index).uuid)
