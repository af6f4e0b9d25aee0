"""Merge a PEFT adapter, whoever trained it, into its base model."""

import shutil
from pathlib import Path

import torch

from rollbook import plugins
from rollbook.config.schema import ModelConfig
from rollbook.errors import ConfigError, first_line, import_extra
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.loader import choose_device, compute_dtype
from rollbook.policy.lora import merge_into_base

# Where an adapter's folder has these, they are what it was trained with, and replace the base model's.
_TOKENIZER_FILES = (
    "tokenizer*",
    "chat_template.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
)


def merge_adapter(adapter: Path, base: ModelConfig, folder: Path) -> None:
    """Write the merged model. Its dtype is the one that this machine would train in, so no later rounding is needed."""
    peft = import_extra("peft", "lora")
    if not (adapter / "adapter_model.safetensors").is_file():
        raise ConfigError(f"The adapter in {adapter} has no adapter_model.safetensors. Rollbook loads no pickles.")
    dtype = compute_dtype(base, choose_device("auto"))
    base = base.model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
    try:
        policy: LanguagePolicy = plugins.build("policy", base.policy).load(base, torch.device("cpu"))
    except ConfigError as error:
        raise ConfigError(
            f"The base model of the adapter in {adapter} cannot be loaded. {error} If it is elsewhere, merge the two "
            f"with: rollbook save {adapter} FOLDER model.path=BASE"
        ) from error
    policy.cast_weights()
    try:
        merge_into_base(peft.PeftModel.from_pretrained(policy.module, adapter, torch_device="cpu"))
    except (ValueError, RuntimeError, AttributeError) as error:
        raise ConfigError(f"The adapter in {adapter} cannot be merged into {base.path}: {first_line(error)}") from error
    policy.save(folder)
    for pattern in _TOKENIZER_FILES:
        for file in adapter.glob(pattern):
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
