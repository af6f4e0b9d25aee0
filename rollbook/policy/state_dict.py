"""Get a module's named tensors, save and load them as safetensors with a checksum, and copy them into a module."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from rollbook.errors import RollbookError, StorageError
from rollbook.policy.checksum import checksum, checksum_matches

Tensors = Mapping[str, torch.Tensor]

TOKEN_ROWS = (
    ".token_adapter."  # This is in the names of the embedding rows that train along with LoRA, and of their ids.
)


class WeightLoadError(Exception):
    """Weights are unreadable, or differ from those published. Weight sync skips fsync, so a power cut can cause it."""


class MixedWeightsError(RollbookError):
    """A failed load left a module with weights of two versions. The explorer exits as if crashed, and is restarted."""

    exit_code = 1


def trainable_state_dict(module: torch.nn.Module, frozen: bool = False) -> dict[str, torch.Tensor]:
    """Return the trainable parameters and the buffers. With `frozen`, also include those such as LoRA's base weights.

    A tied tensor appears only under its first name, since a copy into it updates it under all its names.
    """
    by_identity: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if frozen or tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter):
            by_identity.setdefault(id(tensor), (name, tensor))
    return dict(by_identity.values())


@torch.no_grad()
def copy_into(module: torch.nn.Module, tensors: Tensors) -> None:
    targets = trainable_state_dict(module)
    check_shapes(targets, {name: tensor.shape for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        targets[name].copy_(tensor)


def check_shapes(targets: Tensors, shapes: Mapping[str, torch.Size]) -> None:
    """Raise unless the stored tensors fit. A stored adapter that has no token rows uses those of the base model."""
    expected = {name: tensor.shape for name, tensor in targets.items() if name in shapes or TOKEN_ROWS not in name}
    if expected != shapes:
        raise StorageError("The stored weights do not match the model that model.path and model.lora describe.")


def write_tensors(tensors: Tensors, path: Path) -> str:
    """Write the tensors to a safetensors file, and return their checksum."""
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(tensors, path)
    except safetensors.SafetensorError as error:
        raise StorageError(f"Cannot write {path}: {error}") from error
    return checksum(tensors)


def read_tensors(path: Path, expected_checksum: str | int | None = None) -> dict[str, torch.Tensor]:
    """Memory-map a safetensors file, and verify its checksum if one is given."""
    try:
        tensors = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise WeightLoadError(f"cannot read {path}: {error}") from error
    if expected_checksum is not None and not checksum_matches(tensors, expected_checksum):
        raise WeightLoadError(f"the checksum of {path} does not match")
    return tensors
