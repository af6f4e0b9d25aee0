"""The `cuda_ipc` transport: the trainer shares its weights in memory with the explorers on its machine.

The trainer shares one version at a time, called an offer, and describes it in `weights/shared.json`. An explorer maps
the memory, verifies it, copies it and unmaps it, so it holds nothing of the trainer's between two syncs. Two file locks
protect the copy. The trainer holds the owner's lock for as long as it shares anything, and explorers hold the readers'
lock, in shared mode, while they have the memory mapped.
"""

import contextlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rollbook.coordinator import workers
from rollbook.errors import first_line
from rollbook.policy.checksum import Checksum, checksum
from rollbook.policy.state_dict import MixedWeightsError, Tensors, WeightLoadError, copy_into
from rollbook.utils import atomic_io, file_locks
from rollbook.utils.polling import Poller

READER_TIMEOUT = 5.0  # seconds that the trainer waits for an explorer to finish its copy

_MANIFEST = "shared.json"
_OWNER_LOCK = ".owner.lock"
_READERS_LOCK = ".readers.lock"
_ALIGNMENT = 256  # bytes, as CUDA aligns an allocation

# torch counts a share as having one reader, who unmaps it once. More readers would take the count below zero and a
# killed one would leave it at one; either way torch would never free the storage. So the owner gives up the count at
# once, and readers decrement a counter that does not exist, which torch ignores as it does after an owner's death.
_NO_COUNTER = b"/rollbook_no_counter"

Handle = dict[str, Any]  # JSON with which any number of processes can map a storage, for as long as its owner keeps it
_StorageKey = tuple[StorageWeakRef, int]  # a storage and its address


class Exporter:
    """The trainer's end of the transport. `offer_id` and `tensors` describe its latest offer.

    With a `staging_device`, each version is copied into one buffer there. Without one, the caller's own tensors are
    shared, and the caller must keep explorers from reading while it changes them.
    """

    def __init__(self, folder: Path, staging_device: torch.device | None) -> None:
        self.offer_id = ""
        self.tensors: Tensors = {}
        self._folder = folder
        self._staging_device = staging_device
        self._staging: dict[str, torch.Tensor] = {}
        self._handles: dict[_StorageKey, Handle] = {}
        self._owner_lock: IO[str] | None = None
        self._reader_is_stuck = False

    @torch.no_grad()
    def offer(self, tensors: Tensors) -> str | None:
        """Replace the last offer with these tensors. Return their checksum, or None if an explorer is still copying.

        Raise RuntimeError or OSError if this machine cannot share memory, or has none left for the staging copy.
        """
        self._folder.mkdir(exist_ok=True)
        self._withdraw()
        if not (readers_lock := self._wait_for_readers()):
            return None
        with readers_lock:
            self._owner_lock = self._owner_lock or self._wait_for_lock(_OWNER_LOCK, READER_TIMEOUT)
            self.tensors = self._stage(tensors) if self._staging_device else dict(tensors)
            offer_id = uuid.uuid4().hex
            manifest = {"offer": offer_id, **self._describe()}
            offered_checksum = checksum(self.tensors)  # This also waits for the device to finish writing them.
        with atomic_io.atomic_path(self._folder / _MANIFEST, durable=False) as partial:
            partial.write_text(json.dumps(manifest))
        self.offer_id = offer_id
        return offered_checksum

    def close(self) -> None:
        """Stop sharing, and free the staging copy."""
        with contextlib.suppress(OSError):  # If locks do not work here, nobody is reading.
            self._withdraw()
            if readers_lock := self._wait_for_readers():
                readers_lock.close()
        if self._owner_lock:
            self._owner_lock.close()
            self._owner_lock = None
        self.tensors, self._staging, self._handles = {}, {}, {}

    def _withdraw(self) -> None:
        self.offer_id = ""
        (self._folder / _MANIFEST).unlink(missing_ok=True)

    def _wait_for_readers(self) -> IO[str] | None:
        """Take the readers' lock, or return None on a timeout. A frozen explorer delays only the first such call."""
        lock = self._wait_for_lock(_READERS_LOCK, 0 if self._reader_is_stuck else READER_TIMEOUT)
        self._reader_is_stuck = lock is None
        return lock

    def _wait_for_lock(self, name: str, timeout: float) -> IO[str] | None:
        poller = Poller(timeout)
        while not (lock := file_locks.try_lock(self._folder / name, file_locks.EXCLUSIVE)) and not poller.expired:
            poller.sleep("an explorer to finish copying the weights")
        return lock

    def _stage(self, tensors: Tensors) -> Tensors:
        if not self._staging:
            sizes = [math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
            buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=self._staging_device)
            for (name, tensor), part in zip(tensors.items(), buffer.split(sizes), strict=True):
                self._staging[name] = part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for name, staged in self._staging.items():
            staged.copy_(tensors[name])
        return self._staging

    def _describe(self) -> dict[str, object]:
        """Return each storage's handle, and each tensor's place in its storage. A storage is exported only once."""
        handles: dict[_StorageKey, Handle] = {}
        indices: dict[_StorageKey, int] = {}
        views = {}
        for name, tensor in self.tensors.items():
            storage_index = None
            if tensor.numel():
                storage = tensor.untyped_storage()
                key = StorageWeakRef(storage), storage.data_ptr()
                if key not in handles:
                    handle = self._handles.get(key) or export_storage(storage)
                    key = key[0], storage.data_ptr()  # On a CPU, exporting has moved it.
                    indices[key] = len(handles)
                    handles[key] = handle
                storage_index = indices[key]
            dtype = str(tensor.dtype).removeprefix("torch.")
            views[name] = storage_index, dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        self._handles = handles
        return {"storages": list(handles.values()), "tensors": views}


def remove_leftovers(folder: Path) -> None:
    """Remove the manifest of a killed trainer's offer, and the counter files that torch has left in /dev/shm."""
    with contextlib.suppress(OSError, ValueError):
        for handle in json.loads((folder / _MANIFEST).read_bytes())["storages"]:
            if (name := Path(handle.get("counter_file", "")).name).startswith("torch_"):
                Path("/dev/shm", name).unlink(missing_ok=True)
    (folder / _MANIFEST).unlink(missing_ok=True)


def copy_out(folder: Path, offer_id: str, expected_checksum: str | None, module: torch.nn.Module) -> None:
    """Copy an offer straight into `module`. WeightLoadError leaves the module untouched, but MixedWeights does not."""
    with _mapped(folder, offer_id) as tensors:
        if checksum(tensors) != expected_checksum:
            raise WeightLoadError("the checksum of the shared weights does not match")
        copy_into(module, tensors)
        # CUDA does not say what becomes of shared memory when its owner dies, so it is verified after the copy too.
        if checksum(tensors) != expected_checksum:
            raise MixedWeightsError("The trainer's weights changed while the explorer was copying them.")


def read(
    folder: Path, offer_id: str, expected_checksum: str | None, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a private copy of each tensor of an offer. They are verified only when the iteration ends."""
    with _mapped(folder, offer_id) as tensors:
        copied = Checksum()
        for name in tensors:
            copy = tensors[name].to(device, copy=True)
            copied.add(name, copy)
            yield name, copy
        if copied.value() != expected_checksum:
            raise WeightLoadError("the checksum of the shared weights does not match")


@contextlib.contextmanager
def _mapped(folder: Path, offer_id: str) -> Iterator[Tensors]:
    """Map an offer's tensors for the block. The dictionary is then emptied, to unmap them before the lock is freed."""
    tensors: dict[str, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:
        try:
            if not (lock := file_locks.try_lock(folder / _READERS_LOCK, file_locks.SHARED)):
                raise RuntimeError("the trainer is replacing them")
            stack.enter_context(lock)
            stack.callback(tensors.clear)
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            if manifest["offer"] != offer_id or not file_locks.is_held_exclusively(folder / _OWNER_LOCK):
                raise RuntimeError("the trainer has replaced them, or has ended")
            tensors.update(_attach(manifest))
        except (RuntimeError, OSError, ValueError) as error:
            raise WeightLoadError(f"cannot map the shared weights: {first_line(error)}") from None
        yield tensors


def _attach(manifest: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    storages = [attach_storage(handle) for handle in manifest["storages"]]
    for name, (storage_index, dtype_name, offset, shape, stride) in manifest["tensors"].items():
        dtype = getattr(torch, dtype_name)
        if storage_index is None:
            yield name, torch.empty(shape, dtype=dtype)
        else:
            storage = storages[storage_index]
            yield name, torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


# Only the functions below depend on the device. They share a storage by CUDA IPC on a GPU, and through /proc on a CPU.


def export_storage(storage: torch.UntypedStorage) -> Handle:
    """Return a handle to a storage. Call this once per storage: on a GPU, each call holds a CUDA event for its life."""
    if storage.device.type == "cpu":
        descriptor, size = storage._share_fd_cpu_()  # This moves the bytes, in place, to a shared file with no name.
        return {"host": workers.this_host(), "path": f"/proc/{os.getpid()}/fd/{descriptor}", "size": size}
    _, allocation, size, offset, counter_file, counter_index, _, _ = storage._share_cuda_()
    torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_index)
    return {
        "gpu": _uuid(storage.device.index),
        "allocation": allocation.hex(),
        "size": size,
        "offset": offset,
        "counter_file": counter_file.decode(),
    }


def attach_storage(handle: Handle) -> torch.UntypedStorage:
    """Map a storage until the result is freed. The owner must have synchronized its device after its last write."""
    if "gpu" not in handle:
        if handle["host"] != workers.this_host():
            raise RuntimeError("the trainer runs on another machine, or in another container")
        return cast(torch.UntypedStorage, torch.UntypedStorage.from_file(handle["path"], False, handle["size"]))
    # The two processes may number their GPUs differently.
    index = next((index for index in range(torch.cuda.device_count()) if _uuid(index) == handle["gpu"]), None)
    if index is None:
        raise RuntimeError("the explorer does not see the trainer's GPU")
    allocation = bytes.fromhex(handle["allocation"])
    no_event = bytes(64), False
    return torch.UntypedStorage._new_shared_cuda(
        index, allocation, handle["size"], handle["offset"], _NO_COUNTER, 0, *no_event
    )


def _uuid(index: int) -> str:
    """Return a GPU's UUID. This also initializes CUDA, which `_new_shared_cuda` does not do for itself."""
    return str(torch.cuda.get_device_properties(index).uuid)
