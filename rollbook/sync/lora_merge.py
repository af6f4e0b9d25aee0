"""Merge the tensors of a PEFT adapter into a base model's weights, one weight at a time and without PEFT."""

from collections import defaultdict

import torch
import transformers

from rollbook.policy.rounding import round_without_bias
from rollbook.policy.state_dict import TOKEN_ROWS

Factors = dict[str, torch.Tensor]  # the A and B matrices of one adapter, by name


class AdapterMerger:
    def __init__(self, skeleton: transformers.PreTrainedModel, scale: float, dtype: torch.dtype) -> None:
        """`skeleton` is the base model, which may be on the meta device. `dtype` is the one that it computes in."""
        self._skeleton, self._scale, self._dtype = skeleton, scale, dtype
        self._factors: dict[str, Factors] = defaultdict(dict)  # by PEFT's name for the adapted layer
        self._token_rows: dict[str, torch.Tensor] = {}  # by the name of the weight
        self._token_ids = torch.zeros(0)

    def take(self, name: str, tensor: torch.Tensor) -> bool:
        """Keep the tensor if it is part of the adapter, and return whether it is."""
        layer, is_factor, factor = name.partition(".lora_")
        if is_factor:
            self._factors[layer][factor.partition(".")[0]] = tensor
        elif name.endswith(f"{TOKEN_ROWS}token_ids"):
            self._token_ids = tensor
        elif TOKEN_ROWS in name:
            self._token_rows[f"{name.partition(TOKEN_ROWS)[0]}.weight"] = tensor
        return bool(is_factor) or TOKEN_ROWS in name

    def merge(self, name: str, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return a base weight with the adapter merged in. Call this once all tensors have been offered to `take`."""
        if (rows := self._token_rows.get(name)) is not None:
            return weight.to(device, rows.dtype).index_copy(0, self._token_ids.to(device), rows.to(device))
        layer, _, parameter = name.rpartition(".")
        # PEFT adapts each stack of expert weights with a wrapper of its own, and nests those. Their shapes differ.
        for wrapper in (layer, f"{layer}.base_layer"):
            if wrapper in self._factors and (parameter == "weight" or weight.dim() == 3):
                down, up = (factor.to(device).float() for _, factor in sorted(self._factors[wrapper].items()))
                delta = _delta(self._skeleton.get_submodule(layer), weight.shape, down, up)
                if delta is not None:
                    del self._factors[wrapper]
                    merged = delta.mul_(self._scale).add_(weight.to(device, self._dtype))
                    return round_without_bias(merged, self._dtype)
        return weight

    def check_all_merged(self) -> None:
        if self._factors:
            raise ValueError(f"the adapters of {', '.join(self._factors)} fit no layer")


def _delta(layer: torch.nn.Module, shape: torch.Size, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor | None:
    """Return the product of an adapter's factors in the weight's layout, or None if they are another weight's."""
    if down.dim() == 2 and len(shape) == 3:  # A is [experts * rank, in], and B is [out, rank * experts].
        is_transposed = getattr(layer, "is_transposed", False)
        if shape[1:] != ((down.shape[1], len(up)) if is_transposed else (len(up), down.shape[1])):
            return None
        delta = up.unflatten(1, (-1, shape[0])).permute(2, 0, 1) @ down.unflatten(0, (shape[0], -1))
        return delta.mT.contiguous() if is_transposed else delta
    delta = up.flatten(1) @ down.flatten(1)
    return (delta.T if isinstance(layer, torch.nn.Embedding | transformers.Conv1D) else delta).reshape(shape)
