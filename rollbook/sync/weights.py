"""Where one version of the weights can be read. It is plain data, so an engine can hand it to its workers."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from rollbook.policy.state_dict import Tensors, copy_into, read_tensors
from rollbook.sync import ipc_transport, nccl_transport

CPU = torch.device("cpu")


@dataclass(frozen=True)
class WeightsRef:
    """They are in files, broadcast or in shared memory. A tensor that is not among them is as `model.path` has it."""

    version: int
    files: Mapping[str, str | int] = field(default_factory=dict)  # with their checksums; several are shards, in order
    address: str | None = None  # of a trainer that broadcasts
    link: str = ""  # names this receiver's connection to it
    shared_in: str | None = None  # the folder in which a trainer describes the memory that it shares
    offer_id: str = ""  # names this version there
    checksum: str | None = None  # of weights that are broadcast or shared

    def read(self, device: torch.device = CPU, worker: int = 0, workers: int = 1) -> Iterator[tuple[str, torch.Tensor]]:
        """Every worker of an engine must read at the same time. Raises DamagedWeights, maybe after the last tensor."""
        if self.address:
            yield from nccl_transport.receive(
                self.address, self.link, self.version, self.checksum, device, worker, workers
            )
        elif self.shared_in:
            yield from ipc_transport.read(Path(self.shared_in), self.offer_id, self.checksum, device)
        else:
            yield from merge_shards([read_tensors(Path(path), checksum) for path, checksum in self.files.items()])

    def fetch(self, device: torch.device = CPU) -> Callable[[torch.nn.Module], None]:
        """Do the slow part of a load, and return the quick part: a function that copies the weights into a module.

        Unlike `read`, this makes no private copy of shared memory. If either part raises DamagedWeights, the module is
        untouched. After any other error it may hold a mix of versions.
        """
        if self.shared_in:
            return functools.partial(ipc_transport.copy_out, Path(self.shared_in), self.offer_id, self.checksum)
        return functools.partial(copy_into, tensors=dict(self.read(device)))


def merge_shards(shards: Sequence[Tensors]) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole tensors, one at a time. The first shard names them all, and later ones add rows to those that are split."""
    for name in shards[0] if shards else ():
        pieces = [shard[name] for shard in shards if name in shard]
        yield name, torch.cat(pieces) if len(pieces) > 1 else pieces[0]
