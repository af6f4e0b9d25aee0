"""Load the transformers model at `model.path`, with its tokenizer or processor, as a language policy."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from rollbook import plugins
from rollbook.config.schema import ModelConfig
from rollbook.errors import ConfigError, first_line
from rollbook.policy import devices
from rollbook.policy.causal_lm import LanguagePolicy, context_length
from rollbook.policy.loader import compute_dtype
from rollbook.policy.lora import LoraAdapter
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.policy.vision.processor import MediaProcessor

if TYPE_CHECKING:
    from rollbook.policy import LanguagePolicyConfig


def load_language_policy(
    settings: ModelConfig, options: "LanguagePolicyConfig", device: torch.device
) -> LanguagePolicy:
    """Load the policy. Weights that are stored in the compute precision stay in it, and others load in float32."""
    dtype = compute_dtype(settings, device)
    with _open_model(settings) as config:
        loaded_dtype = dtype if config.dtype == dtype else torch.float32
        model = auto_model_class(config).from_pretrained(settings.path, dtype=loaded_dtype)
        tokenizer = _build_tokenizer(settings, options, config, model.generation_config)
    adapter = _set_trainable_parameters(model, settings, options)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    _check_weights_fit(model, settings, device)
    return LanguagePolicy(model.to(device), tokenizer, settings.max_model_len, options.share_prefixes, dtype, adapter)


def load_skeleton(settings: ModelConfig) -> PreTrainedModel:
    """Return the model on the meta device. It has no weights, but shows their shapes and which of them train."""
    with _open_model(settings) as config, torch.device("meta"):
        model = auto_model_class(config).from_config(config)
        _set_trainable_parameters(model, settings, plugins.build("policy", settings.policy))
    return model


def load_tokenizer(settings: ModelConfig) -> tuple[ChatTokenizer, int]:
    """Return the model's tokenizer and its context length, without loading the weights."""
    with _open_model(settings) as config:
        try:
            generation_config = GenerationConfig.from_pretrained(settings.path)
        except OSError:  # Not every model has one.
            generation_config = None
        tokenizer = _build_tokenizer(settings, plugins.build("policy", settings.policy), config, generation_config)
    return tokenizer, context_length(config, settings.max_model_len)


def load_text_config(settings: ModelConfig) -> PreTrainedConfig:
    with _open_model(settings) as config:
        return config.get_text_config()


def auto_model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return the transformers auto class that loads a model with this config."""
    return transformers.AutoModelForImageTextToText if _is_vlm(config) else transformers.AutoModelForCausalLM


def _is_vlm(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _check_weights_fit(model: PreTrainedModel, settings: ModelConfig, device: torch.device) -> None:
    needed = sum(parameter.nbytes for parameter in model.parameters())
    if device.type == "cuda" and needed > (available := devices.available_bytes(device)):
        raise ConfigError(
            f"The weights of {settings.path} take {devices.gigabytes(needed)}, but {device} has only "
            f"{devices.gigabytes(available)} free. Free the GPU, give the explorer and the trainer a GPU each with "
            "explorer.device and trainer.device, or use a smaller model."
        )


def _set_trainable_parameters(
    model: PreTrainedModel, settings: ModelConfig, options: "LanguagePolicyConfig"
) -> LoraAdapter | None:
    """Add the LoRA adapter and freeze the vision tower, as configured. Return the adapter, if there is one."""
    freeze_vision = _is_vlm(model.config) and options.freeze_vision
    if settings.lora:
        return LoraAdapter(model, settings.lora, text_only=freeze_vision)
    if freeze_vision:
        model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
    return None


def _build_tokenizer(
    settings: ModelConfig,
    options: "LanguagePolicyConfig",
    config: PreTrainedConfig,
    generation: GenerationConfig | None,
) -> ChatTokenizer:
    if _is_vlm(config):
        processor = MediaProcessor(
            transformers.AutoProcessor.from_pretrained(settings.path, **options.processor), config
        )
        processor.check_settings(options.processor)
        hf_tokenizer = copy.deepcopy(processor.hf_processor.tokenizer)
    else:
        processor = None
        hf_tokenizer = transformers.AutoTokenizer.from_pretrained(settings.path)
    return ChatTokenizer(
        hf_tokenizer, config.get_text_config(), generation, chat_template=settings.chat_template, processor=processor
    )


@contextmanager
def _open_model(settings: ModelConfig) -> Iterator[PreTrainedConfig]:
    """Yield the model's transformers config. A failure to load that, or anything in the block, is a ConfigError."""
    if os.path.isabs(settings.path or "") and not os.path.isdir(settings.path or ""):
        raise ConfigError(f"Cannot load the model: there is no folder {settings.path}.")
    transformers.logging.disable_progress_bar()
    try:
        yield transformers.AutoConfig.from_pretrained(settings.path)
    except ConfigError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise ConfigError(f"Cannot load the model '{settings.path}': {first_line(error)}") from error
