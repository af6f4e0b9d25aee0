"""This process's place among the trainer's ranks, and how they talk. One rank alone needs no torch.distributed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from rollbook.errors import ConfigError
from rollbook.policy.loader import choose_device
from rollbook.sync import rendezvous

T = TypeVar("T")
MicroBatches = list[list[int]]

TIMEOUT = timedelta(minutes=30)  # of a collective within a step, or of the slowest rank's start
_BETWEEN_ORDERS = timedelta(days=20)  # rank 0 may wait long for a batch, and its death closes the connection


@dataclass(frozen=True)
class DistContext:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    orders: Any = None  # the process group that `share` uses

    @classmethod
    def join(cls, device_name: str) -> "DistContext":
        """By the variables that torchrun and `rollbook run` set."""
        if (size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
            return cls(device=choose_device(device_name))
        if missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
            raise ConfigError(
                f"WORLD_SIZE is {size}, but {min(missing)} is not set. Use torchrun, or unset WORLD_SIZE."
            )
        rank, host = int(os.environ["RANK"]), os.environ["MASTER_ADDR"]
        device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if interface := _interface_towards(host):  # gloo would go by the host's name, which often means loopback
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store, port = None, int(os.environ["MASTER_PORT"])
        if not dist.is_torchelastic_launched():  # which brings its own
            store = dist.TCPStore(host, port, timeout=TIMEOUT) if rank else rendezvous.serve_store(host, port, TIMEOUT)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=TIMEOUT, world_size=size, rank=rank, store=store)
        return cls(rank, size, device, dist.new_group(backend="gloo", timeout=_BETWEEN_ORDERS))

    def leave(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()

    def share(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.orders)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def balance(self, split: Callable[[int], MicroBatches], budget: int) -> MicroBatches:
        """`split` at the least budget that needs no more rounds of passes, so that no rank waits long for another."""
        parts = split(budget)
        most = -(-len(parts) // self.size) * self.size
        low = 1 if self.size > 1 else budget
        while low < budget:
            middle = (low + budget) // 2
            if len(smaller := split(middle)) <= most:
                parts, budget = smaller, middle
            else:
                low = middle + 1
        return parts

    def deal(self, parts: Sequence[list[int]]) -> MicroBatches:
        """This rank's. Every rank gets as many, of which the last may be empty."""
        padded = [*parts, *[[]] * (-len(parts) % self.size)]
        return padded[self.rank :: self.size]


def _interface_towards(host: str) -> str | None:
    own = rendezvous.own_address(host)
    return next((name for name, each in psutil.net_if_addrs().items() if any(a.address == own for a in each)), None)
