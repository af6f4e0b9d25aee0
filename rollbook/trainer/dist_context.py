"""This process's rank among the trainer's processes, and their collectives. One rank needs no torch.distributed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import psutil
import torch
from torch import distributed

from rollbook.errors import ConfigError
from rollbook.policy.loader import choose_device
from rollbook.sync import rendezvous

T = TypeVar("T")
MicroBatches = list[list[int]]  # for each micro-batch, the positions of its records

TIMEOUT = timedelta(minutes=30)  # for a collective within a step, and for the slowest rank to start
_COMMAND_TIMEOUT = timedelta(days=20)  # Rank 0 may wait long for a batch, and if it dies the connection closes anyway.


@dataclass(frozen=True)
class DistContext:
    rank: int = 0
    world_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    command_group: distributed.ProcessGroup | None = None  # the process group of `broadcast_object`
    checkpoint_group: distributed.ProcessGroup | None = None  # the one that the threads of a background save use

    @classmethod
    def from_environment(cls, device_name: str) -> "DistContext":
        """Join the process group that torchrun or `rollbook run` describes in the environment variables."""
        if (world_size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
            return cls(device=choose_device(device_name))
        if missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
            raise ConfigError(
                f"WORLD_SIZE is {world_size}, but {min(missing)} is not set. Use torchrun, or unset WORLD_SIZE."
            )
        rank, host, port = int(os.environ["RANK"]), os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cuda":
            torch.cuda.set_device(device)
            rendezvous.survive_nccl_failures()
        local_address = rendezvous.local_address(host)
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == local_address for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # gloo's default is often the loopback.
        if distributed.is_torchelastic_launched():
            store = None  # torchrun provides the store.
        elif rank == 0:
            store = rendezvous.serve_store(host, port, TIMEOUT)
        else:
            store = distributed.TCPStore(host, port, timeout=TIMEOUT)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=TIMEOUT, world_size=world_size, rank=rank, store=store)
        command_group = distributed.new_group(backend="gloo", timeout=_COMMAND_TIMEOUT)
        return cls(rank, world_size, device, command_group, distributed.new_group(backend="gloo", timeout=TIMEOUT))

    @property
    def is_sharded(self) -> bool:
        return self.world_size > 1

    def close(self) -> None:
        if self.is_sharded:
            distributed.destroy_process_group()

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        values = [value]
        if self.is_sharded:
            distributed.broadcast_object_list(values, 0, self.command_group)
        return values[0]

    def scatter_objects(self, values: Sequence[T]) -> T:
        """Return this rank's item of rank 0's `values`. Unlike torch's scatter, this pads no item to the largest."""
        if self.rank == 0:
            for rank in range(1, self.world_size):
                distributed.send_object_list([values[rank]], rank, self.command_group)
            return values[0]
        received = [None]
        distributed.recv_object_list(received, 0, self.command_group)
        return cast(T, received[0])

    def all_gather_object(self, value: T, group: distributed.ProcessGroup | None = None) -> list[T]:
        values = [value] * self.world_size
        if self.is_sharded:
            distributed.all_gather_object(values, value, group)
        return values

    def balance_tokens(self, split: Callable[[int], MicroBatches], max_tokens: int) -> MicroBatches:
        """Return `split(size)` for the smallest size that gives a rank no more micro-batches than `max_tokens` does.

        That evens out the micro-batches' sizes, so that no rank waits long for another.
        """
        micro_batches = split(max_tokens)
        max_count = -(-len(micro_batches) // self.world_size) * self.world_size
        low, high = 1, max_tokens
        while self.is_sharded and low < high:
            middle = (low + high) // 2
            if len(smaller := split(middle)) <= max_count:
                micro_batches, high = smaller, middle
            else:
                low = middle + 1
        return micro_batches

    def shards(self, micro_batches: MicroBatches) -> list[MicroBatches]:
        """Return each rank's micro-batches. Every rank gets the same number, so its last one may be empty."""
        padded = micro_batches + [[]] * (-len(micro_batches) % self.world_size)
        return [padded[rank :: self.world_size] for rank in range(self.world_size)]


SINGLE_PROCESS = DistContext()


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a DTensor from all ranks, or return a plain tensor as it is. The DTensor class is slow to import."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
