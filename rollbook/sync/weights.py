"""A reference to one version of the weights, through which an engine reads them from any transport."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from rollbook.policy.state_dict import copy_into, read_tensors
from rollbook.sync import ipc_transport, nccl_receiver

CPU = torch.device("cpu")

NamedTensors = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class WeightsRef:
    """Where one version of the weights can be read: in `files`, from a trainer's `address`, or in shared memory.

    It is plain data, so an engine can pass it to its workers. Tensors that it leaves out are those of `model.path`.
    """

    version: int
    files: Mapping[str, str | int] = field(default_factory=dict)  # the checksum of each shard's file, in rank order
    address: str | None = None  # the host and port of a trainer that broadcasts
    key: str = field(default="", repr=False)  # what that trainer's port requires; it must never be logged
    explorer_id: str = ""  # The trainer waits briefly for each live explorer, so as to serve them all at once.
    servers: int = 1  # the number of that explorer's engines that read this reference
    shared_in: str | None = None  # the folder in which a trainer describes the memory that it shares
    offer_id: str = ""  # the id of this version in that folder
    checksum: str | None = None  # for weights that are broadcast or shared

    def read(self, device: torch.device = CPU, world_size: int = 1) -> NamedTensors:
        """Yield each tensor with its name. WeightLoadError may be raised as late as after the last one.

        All `world_size` workers of an engine must call this at the same time.
        """
        if self.address:
            workers = self.servers * world_size
            yield from nccl_receiver.receive(
                self.address, self.key, self.version, self.checksum, self.explorer_id, workers, device
            )
        elif self.shared_in:
            yield from ipc_transport.read(Path(self.shared_in), self.offer_id, self.checksum, device)
        elif self.files:
            for name, pieces in read_shards(self.files):
                yield name, torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def fetch(self, device: torch.device = CPU) -> Callable[[torch.nn.Module], None]:
        """Do the slow part of a load, and return the quick part: a function that copies the weights into a module.

        Unlike `read`, this makes no private copy of shared memory. If either part raises WeightLoadError, the module
        is untouched. After any other error it may hold a mix of versions.
        """
        if self.shared_in:
            return functools.partial(ipc_transport.copy_out, Path(self.shared_in), self.offer_id, self.checksum)
        return functools.partial(copy_into, tensors=dict(self.read(device)))


def read_shards(files: Mapping[str, str | int | None]) -> Iterator[tuple[str, list[torch.Tensor]]]:
    """Yield each tensor's memory-mapped shards in rank order. A file is verified unless its checksum is None.

    The first file has every name, and later files add rows to some tensors.
    """
    shards = [read_tensors(Path(path), checksum) for path, checksum in files.items()]
    for name in shards[0]:
        yield name, [shard[name] for shard in shards if name in shard]
