"""Load a model so that each of the trainer's ranks reads and keeps only its rows of the layers' matrices.

transformers builds the model on the meta device, and then assigns each weight as a view of the memory-mapped file. A
hook copies this rank's rows out of that view, and leaves a placeholder with the weight's shape and no memory. So every
format and renaming that transformers knows still works. `whole` gathers a weight from all ranks when it is needed.

The embeddings and the output head stay whole, as they do under FSDP whenever the model runs.
"""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import distributed
from torch.nn.modules.module import register_module_module_registration_hook as on_new_submodule
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter

_ROWS = "rollbook_rows"  # the attribute of a placeholder that holds this rank's rows


def rows_of_rank(count: int, rank: int, world_size: int) -> slice:
    """Return a rank's part of `count` rows, as FSDP divides them. The last ranks may get fewer, or none."""
    size = -(-count // world_size)
    return slice(min(count, rank * size), min(count, (rank + 1) * size))


@contextlib.contextmanager
def keeping_local_rows(device: torch.device, widen_from: torch.dtype | None) -> Iterator[None]:
    """Make `from_pretrained` shard the layers' matrices as it loads them.

    `widen_from` is the dtype in which they are stored, if that is narrower than the float32 that is asked for. They are
    then read in that dtype, because transformers would otherwise read all the rows in order to convert them.
    """
    from transformers import GradientCheckpointingLayer  # A game's trainer does not import transformers.

    in_layers: set[torch.nn.Module] = set()

    def note_layer(parent: torch.nn.Module, name: str, layer: torch.nn.Module) -> None:
        if isinstance(layer, GradientCheckpointingLayer):
            in_layers.update(layer.modules())
            for parameter in layer.parameters():
                if widen_from and parameter.is_meta and parameter.dim() > 1:
                    parameter.data = parameter.data.to(widen_from)

    def keep_rows(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        was_loaded = getattr(parameter, "_is_hf_initialized", False)  # A missing weight is initialized in place later.
        if module in in_layers and was_loaded and parameter.dim() > 1 and not is_placeholder(parameter):
            rows = rows_of_rank(len(parameter), distributed.get_rank(), distributed.get_world_size())
            setattr(parameter, _ROWS, parameter.data[rows].to(device, copy=True))
            _empty(parameter, torch.float32 if widen_from else parameter.dtype)

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Its threads would convert all the weights before the hook sees one.
    with on_new_submodule(note_layer), on_new_parameter(keep_rows):
        yield


def is_placeholder(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, _ROWS)


def cast(parameter: torch.nn.Parameter, dtype: torch.dtype) -> None:
    """Change a parameter's dtype in place. A placeholder stays without memory."""
    if is_placeholder(parameter):
        _empty(parameter, dtype)
    else:
        parameter.data = parameter.data.to(dtype)


def whole(parameter: torch.nn.Parameter) -> torch.Tensor:
    """Return a parameter's values. For a placeholder this is a collective, which all ranks must call in one order."""
    if not is_placeholder(parameter):
        return parameter.data
    rows, world_size = getattr(parameter, _ROWS), distributed.get_world_size()
    padded = rows.new_zeros(rows_of_rank(len(parameter), 0, world_size).stop, *rows.shape[1:])
    padded[: len(rows)] = rows
    gathered = rows.new_empty(world_size, *padded.shape)
    distributed.all_gather(list(gathered), padded)
    return gathered.flatten(0, 1)[: len(parameter)].to(parameter.dtype)


def fill(module: torch.nn.Module) -> None:
    """Turn the module's placeholders into ordinary parameters. All ranks must call this together."""
    for parameter in filter(is_placeholder, module.parameters()):
        parameter.data = whole(parameter)
        delattr(parameter, _ROWS)


def _empty(parameter: torch.nn.Parameter, dtype: torch.dtype) -> None:
    """Make the parameter a placeholder. It is all NaN, so that a use without `whole` cannot go unnoticed."""
    parameter.data = getattr(parameter, _ROWS).new_full((), torch.nan, dtype=dtype).expand(parameter.shape)
