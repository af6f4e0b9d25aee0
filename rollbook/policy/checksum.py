"""A checksum of named tensors that depends on every name, dtype and shape, and on the position of each value.

A tensor's bytes are read as a grid of 64-bit words, and each row and each column of the grid is summed. Two words that
change places differ in row or in column, so some sum changes. The sums are then hashed with their positions. All of it
is integer arithmetic modulo 2**64, so the result is the same on every device and for any order of summation.

It detects accidents. It is not meant to resist a forger.
"""

import hashlib
import json
from collections.abc import Mapping

import torch

_ROW_WORDS = 257  # This must be odd, or flipping the top bit of every word would not change the row sums.
_ROW_BYTES = 8 * _ROW_WORDS
_CACHED_ROWS = 256  # This is about 512 KiB per CPU thread, so that the second sum reads from the cache.

# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


class Checksum:
    """Computes the checksum of tensors that are added one at a time, in any order. It keeps no reference to them."""

    def __init__(self) -> None:
        self._layout: list[tuple[str, str, list[int]]] = []
        self._sums: dict[str, list[torch.Tensor]] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self._layout.append((name, str(tensor.dtype), list(tensor.shape)))
        self._sums[name] = _grid_sums(_aligned_bytes(tensor))

    def value(self) -> str:
        """Return the checksum as hex digits. Only this method makes the host wait for the device."""
        sums = [part for name in sorted(self._sums) for part in self._sums[name]]
        total = 0
        if sums:
            device = next((part.device for part in sums if not part.is_cpu), sums[0].device)
            total = int(_mix(torch.cat([part.to(device, non_blocking=True) for part in sums])).sum())
        return hashlib.blake2b(json.dumps([sorted(self._layout), total]).encode(), digest_size=8).hexdigest()


def checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    running = Checksum()
    for name, tensor in tensors.items():
        running.add(name, tensor)
    return running.value()


def checksum_matches(tensors: Mapping[str, torch.Tensor], expected: str | int) -> bool:
    """Return whether the tensors have this checksum. An integer is one of format 1: the plain sum of all words."""
    return (_sum_of_words(tensors) if isinstance(expected, int) else checksum(tensors)) == expected


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _aligned_bytes(tensor: torch.Tensor) -> torch.Tensor:
    data = as_bytes(tensor)
    return data.clone() if data.storage_offset() % 8 else data


def _grid_sums(data: torch.Tensor) -> list[torch.Tensor]:
    """Return the row sums of the grid of words, its column sums, and the bytes left over after the last full row."""
    sums = []
    grid_bytes = data.numel() // _ROW_BYTES * _ROW_BYTES
    if grid_bytes:
        grid = data[:grid_bytes].view(torch.int64).view(-1, _ROW_WORDS)
        columns = None
        for block in grid.split(_CACHED_ROWS * torch.get_num_threads()) if grid.is_cpu else [grid]:
            sums.append(block.sum(1))
            columns = block.sum(0) if columns is None else columns.add_(block.sum(0))
        assert columns is not None
        sums.append(columns)
    if grid_bytes < data.numel():
        sums.append(data[grid_bytes:].to(torch.int64))
    return sums


def _mix(words: torch.Tensor) -> torch.Tensor:
    """Hash each word together with its position, in place."""
    words.add_(torch.arange(len(words), device=words.device).mul_(_INCREMENT))
    for shift, multiplier in _MIXING_ROUNDS:
        words.bitwise_xor_((words >> shift).bitwise_and_(2 ** (64 - shift) - 1))  # The mask undoes sign extension.
        words.mul_(multiplier)
    return words


def _sum_of_words(tensors: Mapping[str, torch.Tensor]) -> int:
    total = 0
    for data in map(_aligned_bytes, tensors.values()):
        word_bytes = len(data) // 8 * 8
        total += int(data[:word_bytes].view(torch.int64).sum()) + int(data[word_bytes:].sum())
    return total % 2**63
