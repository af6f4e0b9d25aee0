"""Where one version of the weights can be read. It is plain data, so an engine can hand it to its workers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from rollbook.sync import broadcast
from rollbook.sync.tensors import Tensors, read_tensors

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Weights:
    """What is neither in `files` nor sent from `address` is as `model.path` has it."""

    version: int
    files: Mapping[str, int] = field(default_factory=dict)  # with their checksums; several are shards, in order
    address: str | None = None  # of a trainer that broadcasts
    link: str = ""  # names this receiver's connection to it

    def read(self, device: torch.device = CPU, worker: int = 0, workers: int = 1) -> Iterator[tuple[str, torch.Tensor]]:
        """Every worker of an engine must read at the same time. Raises DamagedWeights, maybe after some tensors."""
        if self.address:
            yield from broadcast.receive(self.address, self.link, self.version, device, worker, workers)
        else:
            yield from joined([read_tensors(Path(path), checksum) for path, checksum in self.files.items()])


def joined(shards: Sequence[Tensors]) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole tensors, one at a time. The first shard names them all, and later ones add rows to those that are split."""
    for name in shards[0] if shards else ():
        pieces = [shard[name] for shard in shards if name in shard]
        yield name, torch.cat(pieces) if len(pieces) > 1 else pieces[0]
