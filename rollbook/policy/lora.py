"""LoRA through PEFT. The adapters go into the model in place, so the rest of Rollbook sees an ordinary model."""

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch.nn import functional
from transformers import PreTrainedModel

from rollbook.config.schema import LoraConfig
from rollbook.errors import ConfigError, import_extra
from rollbook.policy.rounding import round_without_bias

TokenLayer = Any  # PEFT's TrainableTokensLayer. PEFT is an extra, so its types cannot be named here.


class LoraAdapter:
    def __init__(
        self, model: PreTrainedModel, settings: LoraConfig, text_only: bool, token_ids: Sequence[int] = ()
    ) -> None:
        """Add LoRA layers to the model, and freeze its other weights. With `text_only`, only the decoder gets them.

        The rows of `token_ids` train in full, in the embeddings and the output head, unless LoRA targets those.
        """
        peft = import_extra("peft", "lora")
        config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=settings.targets)
        names = {module: name for name, module in model.named_modules()}
        tables = [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]
        tables = [name for name in tables if not peft.tuners.tuners_utils.check_target_module_exists(config, name)]
        if token_ids and tables:
            config.trainable_token_indices = {name: list(token_ids) for name in tables}
        if text_only:
            decoder_name = names[model.get_decoder()]
            config.exclude_modules = rf"(?!{decoder_name}\.).*" if decoder_name else None
        is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        if is_tied and len(tables) < 2:
            raise ConfigError(
                "This model's embeddings and output head are one tensor. Remove both from model.lora.targets."
            )
        try:
            self._peft_model = peft.get_peft_model(model, config).eval()
        except ValueError as error:
            raise ConfigError(f"model.lora.targets does not suit this model: {error}") from error
        self._merge = settings.merge
        for name in tables if token_ids else ():
            _look_up_rows_in_place(model.get_submodule(name), token_ids)

    def save(self, folder: Path) -> None:
        """Save the adapter, and the merged model if configured. Merging is irreversible, so call this last in a run."""
        self._peft_model.save_pretrained(folder / "adapter" if self._merge else folder)
        if self._merge:
            merge_into_base(self._peft_model).save_pretrained(folder)


def merge_into_base(peft_model: torch.nn.Module) -> PreTrainedModel:
    """Merge one layer at a time in float32. Adding to a bfloat16 weight would round most of a small update away."""
    peft = import_extra("peft", "lora")
    layers = [module for module in peft_model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    for layer in layers:
        dtypes = {parameter: parameter.dtype for parameter in layer.get_base_layer().parameters()}
        layer.float().merge()
        for parameter, dtype in dtypes.items():
            parameter.data = round_without_bias(parameter.data, dtype)
    with warnings.catch_warnings():  # PEFT merges what is left, such as trained tokens, and warns about each layer.
        warnings.filterwarnings("ignore", "(?i).*already.*merged")
        return cast(Any, peft_model).merge_and_unload()


def _look_up_rows_in_place(wrapper: torch.nn.Module, token_ids: Sequence[int]) -> None:
    """Replace the forward pass of PEFT's wrapper for trained tokens, which copies the whole table in every call."""
    layer = wrapper.get_submodule("token_adapter")
    table = layer.get_submodule("base_layer")
    layer.register_buffer("token_ids", torch.tensor(token_ids))  # It is synced, to tell vLLM which rows these are.
    if isinstance(table, torch.nn.Linear):
        vars(wrapper).update(in_features=table.in_features, out_features=table.out_features)
    layer.forward = functools.partial(_logits if isinstance(table, torch.nn.Linear) else _embed, layer)


def _embed(layer: TokenLayer, input_ids: torch.Tensor) -> torch.Tensor:
    embeddings = layer.base_layer(input_ids)
    rows = layer.trainable_tokens_delta["default"] * getattr(layer.base_layer, "embed_scale", 1)
    is_trained, index = (input_ids[..., None] == layer.token_ids).max(-1)
    return torch.where(is_trained[..., None], functional.embedding(index, rows).to(embeddings.dtype), embeddings)


def _logits(layer: TokenLayer, hidden: torch.Tensor) -> torch.Tensor:
    logits, bias = layer.base_layer(hidden), layer.base_layer.bias
    rows = layer.trainable_tokens_delta["default"]
    trained = functional.linear(hidden, rows, None if bias is None else bias[layer.token_ids])
    return logits.index_copy(-1, layer.token_ids, trained)
