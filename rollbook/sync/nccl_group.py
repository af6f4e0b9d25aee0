"""One NCCL communicator of the trainer, which is rank 0, and the engines' workers. Every call on it has a deadline.

NCCL can deadlock when two communicators run on a GPU at once, so a process uses this one only from the thread that runs
its other collectives. No store listens on the network: the communicator's id goes over authenticated connections.
"""

import os
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import distributed

from rollbook.sync import rendezvous
from rollbook.sync.connections import Connection
from rollbook.utils.background import in_background

TIMEOUT_SECONDS = float(rendezvous.NCCL_TIMEOUT_SECONDS)
MAX_SIZE = 128  # torch starts a larger communicator from several ids, which the members would have to exchange.
_ID_KEY = "0"  # where torch looks for the id of a process group's first communicator
_GROUP_SETTINGS = {  # torch reads these when it constructs a process group, so they need not apply to any other.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # torch calls this mode CleanUpOnly.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # Freeing a failed group would otherwise wait 60 s for a debug dump.
}


def gpu_id(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


class NcclGroup:
    """`peers` are the trainer's connections to the workers, or a worker's to the trainer.

    A member that fails closes its connections, and the others then give up at once. Call `abort` after any failure.
    """

    def __init__(self, group_id: str, rank: int, size: int, device: torch.device, peer_host: str) -> None:
        self.id, self.size, self._rank, self._device = group_id, size, rank, device
        self._store = distributed.HashStore()
        self._store.set_timeout(timedelta(seconds=TIMEOUT_SECONDS))
        self._backend = _new_backend(self._store, rank, size, peer_host)

    def connect(self, peers: Sequence[Connection]) -> None:
        """Create the communicator. torch does that in the first collective, which also connects NCCL's rings."""
        if self._rank == 0:
            in_background(self._share_id, peers)
        else:
            self._store.set(_ID_KEY, bytes.fromhex(peers[0].receive()))  # type: ignore[arg-type]
        self.broadcast(torch.zeros(1, dtype=torch.uint8, device=self._device), peers)

    def broadcast(self, data: torch.Tensor, peers: Sequence[Connection]) -> None:
        """Send or receive `data`, and return once that has ended on the device."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        work = self._backend.broadcast(data, 0)  # type: ignore[attr-defined]
        while not work.is_completed():
            if any(peer.is_broken() for peer in peers):
                raise ConnectionError("a member of the broadcast has left")
            if time.monotonic() > deadline:
                raise TimeoutError(f"a member of the broadcast was silent for {TIMEOUT_SECONDS:.0f} s")
            time.sleep(0.0002)
        work.wait()  # Failed work counts as completed too, and this raises its error.

    def abort(self) -> None:
        """End the communicator's kernels and free it. Unlike a shutdown, this waits for no other member."""
        self._backend.abort()

    def _share_id(self, peers: Sequence[Connection]) -> None:
        unique_id = self._store.get(_ID_KEY)
        for peer in peers:
            peer.send(unique_id.hex())


def _new_backend(store: distributed.Store, rank: int, size: int, peer_host: str) -> "distributed.ProcessGroupNCCL":
    """Create a process group that is only cleaned up when it fails. By default, torch would end the whole process."""
    rendezvous.prepare_nccl(peer_host)
    options = distributed.ProcessGroupNCCL.Options()
    options.config.blocking = 0  # A blocking communicator would wait forever for a member that dies as it connects.
    options._timeout = timedelta(seconds=2 * TIMEOUT_SECONDS)  # The deadline in `broadcast` comes first.
    previous = {name: os.environ[name] for name in _GROUP_SETTINGS if name in os.environ}
    os.environ.update(_GROUP_SETTINGS)
    try:
        return distributed.ProcessGroupNCCL(store, rank, size, options)
    finally:
        for name in _GROUP_SETTINGS:
            del os.environ[name]
        os.environ.update(previous)
