"""One version of a module's weights in a safetensors file."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch

from rollbook.errors import StorageError


class DamagedWeights(Exception):
    """The file is missing, or is not what was published. Syncs skip fsync, so a power cut can do that."""


class Weights:
    """A file that has been checked, and is mapped into memory."""

    def __init__(self, path: Path, version: int, expected_checksum: int) -> None:
        self.version = version
        self._tensors = read_tensors(path)
        if checksum(self._tensors) != expected_checksum:
            raise DamagedWeights(f"the checksum of {path} does not match")

    @torch.no_grad()
    def copy_to(self, module: torch.nn.Module) -> None:
        targets = tensors_of(module)
        if {name: each.shape for name, each in targets.items()} != {n: each.shape for n, each in self._tensors.items()}:
            raise StorageError("The stored weights do not fit the model that model.path and model.lora describe.")
        for name, target in targets.items():
            target.copy_(self._tensors[name])


def write_weights(module: torch.nn.Module, path: Path) -> int:
    """Write a module's weights, and return their checksum."""
    return write_tensors(tensors_of(module), path)


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> int:
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(tensors, path)
    except safetensors.SafetensorError as error:
        raise StorageError(f"Cannot write {path}: {error}") from error
    return checksum(tensors)


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise DamagedWeights(f"cannot read {path}: {error}") from error


def tensors_of(module: torch.nn.Module, frozen: bool = False) -> dict[str, torch.Tensor]:
    """What training can change, by name: not frozen parameters, such as those under LoRA's adapters, unless asked.

    A tied one appears once, so a copy into it serves all its names.
    """
    named = reversed(module.state_dict(keep_vars=True).items())
    kept = (each for each in named if frozen or each[1].requires_grad or not isinstance(each[1], torch.nn.Parameter))
    return dict({id(tensor): (name, tensor) for name, tensor in kept}.values())


def checksum(tensors: dict[str, torch.Tensor]) -> int:
    """The sum of the tensors' 64-bit words, which takes no longer than reading them."""
    total = 0
    for tensor in tensors.values():
        data = tensor.detach().reshape(-1).view(torch.uint8)
        data = data.clone() if data.storage_offset() % 8 else data
        words = len(data) // 8 * 8
        total += int(data[:words].view(torch.int64).sum()) + int(data[words:].sum())
    return total % 2**63
