"""A module's tensors by name: in a safetensors file, with a checksum, and back into a module."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from rollbook.errors import RollbookError, StorageError
from rollbook.policy.checksum import checksum, matches

Tensors = Mapping[str, torch.Tensor]


class WeightLoadError(Exception):
    """They cannot be had, or are not what was published. Syncs skip fsync, so a power cut can do that."""


class MixedWeights(RollbookError):
    """A module was left with a mix of versions. The explorer ends as after a crash, so that it is started again."""

    exit_code = 1


def trainable_state_dict(module: torch.nn.Module, frozen: bool = False) -> dict[str, torch.Tensor]:
    """What training can change, by name: not frozen parameters, such as those under LoRA's adapters, unless asked.

    A tied one appears once, so a copy into it serves all its names.
    """
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if frozen or tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


@torch.no_grad()
def copy_into(module: torch.nn.Module, tensors: Tensors) -> None:
    targets = trainable_state_dict(module)
    check_shapes(targets, {name: each.shape for name, each in tensors.items()})
    for name, target in targets.items():
        target.copy_(tensors[name])


def check_shapes(targets: Tensors, shapes: Mapping[str, torch.Size]) -> None:
    if {name: each.shape for name, each in targets.items()} != shapes:
        raise StorageError("The stored weights do not fit the model that model.path and model.lora describe.")


def write_tensors(tensors: Tensors, path: Path) -> str:
    """Return their checksum."""
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(tensors, path)
    except safetensors.SafetensorError as error:
        raise StorageError(f"Cannot write {path}: {error}") from error
    return checksum(tensors)


def read_tensors(path: Path, expected_checksum: str | int | None = None) -> dict[str, torch.Tensor]:
    """The file is mapped into memory."""
    try:
        tensors = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise WeightLoadError(f"cannot read {path}: {error}") from error
    if expected_checksum is not None and not matches(tensors, expected_checksum):
        raise WeightLoadError(f"the checksum of {path} does not match")
    return tensors
