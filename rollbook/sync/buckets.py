"""Pack a version's tensors into large byte arrays, called buckets, which the `nccl` transport sends one at a time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rollbook.policy.checksum import Checksum, as_bytes

BUCKET_BYTES = 2**27  # A larger tensor gets a bucket to itself.
_ALIGNMENT = 16  # bytes


class Slot(NamedTuple):
    """One tensor's place in a bucket, as a range of bytes."""

    name: str
    dtype: str
    shape: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class Bucket:
    data: torch.Tensor
    layout: list[Slot]

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, dtype, shape, start, end in self.layout:
            yield name, self.data[start:end].view(getattr(torch, dtype)).view(shape)


@dataclass(frozen=True)
class Snapshot:
    """A copy of one version of the weights, which later steps do not change."""

    buckets: list[Bucket]
    checksum: str

    @property
    def nbytes(self) -> int:
        return sum(len(bucket.data) for bucket in self.buckets)


def take_snapshot(tensors: Iterable[tuple[str, torch.Tensor]], device: torch.device, device_bytes: int) -> Snapshot:
    """Copy each tensor once. Up to `device_bytes` stay on `device`, and the rest goes to host memory.

    That memory is pinned if `device` is a GPU. Only one bucket's worth of the source tensors is referenced at a time.
    """
    buckets, checksum = [], Checksum()
    for contents in _divide(tensors):
        layout = [slot for slot, _ in contents]
        size = layout[-1].end
        if size <= device_bytes:
            data = torch.empty(size, dtype=torch.uint8, device=device)
            device_bytes -= size
        else:
            data = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        for before, after in itertools.pairwise(layout):  # The gaps are sent too, so they must not hold old memory.
            data[before.end : after.start] = 0
        for slot, tensor in contents:
            data[slot.start : slot.end] = as_bytes(tensor)
            checksum.add(slot.name, tensor)
        buckets.append(Bucket(data, layout))
    if device.type == "cuda":  # Other streams read the buckets, and no collective that gathered them may still run.
        torch.cuda.synchronize(device)
    return Snapshot(buckets, checksum.value())


def _divide(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[list[tuple[Slot, torch.Tensor]]]:
    contents: list[tuple[Slot, torch.Tensor]] = []
    start = 0
    for name, tensor in tensors:
        if contents and start + tensor.nbytes > BUCKET_BYTES:
            yield contents
            contents, start = [], 0
        dtype = str(tensor.dtype).removeprefix("torch.")
        contents.append((Slot(name, dtype, list(tensor.shape), start, start + tensor.nbytes), tensor))
        start += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    if contents:
        yield contents
