"""From `model.path` to a language policy, with the tokenizer or the processor that came with it."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import transformers

from rollbook import plugins
from rollbook.config.schema import ModelConfig
from rollbook.errors import ConfigError
from rollbook.policy import devices
from rollbook.policy.causal_lm import LanguagePolicy, context_of
from rollbook.policy.loader import dtype_for
from rollbook.policy.lora import Adapter
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.policy.vision.processor import Processor

if TYPE_CHECKING:
    from rollbook.policy import LanguagePolicyConfig


def load_language_policy(
    settings: ModelConfig, options: "LanguagePolicyConfig", device: torch.device
) -> LanguagePolicy:
    """Weights that are stored in the compute precision are loaded as they are, and others in float32."""
    dtype = dtype_for(settings, device)
    with _reading(settings):
        config = transformers.AutoConfig.from_pretrained(settings.path)
        loaded_dtype = dtype if config.dtype == dtype else torch.float32
        model = class_for(config).from_pretrained(settings.path, dtype=loaded_dtype)
        vocabulary = _vocabulary(settings, options, config, model.generation_config)
    adapter = _choose_what_trains(model, settings, options)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    _check_weights_fit(model, settings, device)
    return LanguagePolicy(model.to(device), vocabulary, settings.max_model_len, options.share_prefixes, dtype, adapter)


def load_skeleton(settings: ModelConfig) -> Any:
    """Return the model without weights, on the meta device. It tells the shapes, and which parameters train."""
    with _reading(settings), torch.device("meta"):
        model = class_for(config := transformers.AutoConfig.from_pretrained(settings.path)).from_config(config)
        _choose_what_trains(model, settings, plugins.build("policy", settings.policy))
    return model


def _check_weights_fit(model: Any, settings: ModelConfig, device: torch.device) -> None:
    needed = sum(parameter.nbytes for parameter in model.parameters())
    if device.type == "cuda" and needed > (available := devices.available_bytes(device)):
        raise ConfigError(
            f"The weights of {settings.path} take {devices.gigabytes(needed)}, but {device} has only "
            f"{devices.gigabytes(available)} free. Free the GPU, give the explorer and the trainer a GPU each with "
            "explorer.device and trainer.device, or take a smaller model."
        )


def _choose_what_trains(model: Any, settings: ModelConfig, options: "LanguagePolicyConfig") -> Adapter | None:
    frozen_vision = _sees(model.config) and options.freeze_vision
    adapter = Adapter(model, settings.lora, frozen_vision) if settings.lora else None
    if frozen_vision and not adapter:
        model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        model.get_output_embeddings().requires_grad_(True)
    return adapter


def load_tokenizer(settings: ModelConfig) -> tuple[ChatTokenizer, int]:
    """The vocabulary and the context's length, without the weights."""
    with _reading(settings):
        config = transformers.AutoConfig.from_pretrained(settings.path)
        try:
            generation = transformers.GenerationConfig.from_pretrained(settings.path)
        except OSError:  # not every model has one
            generation = None
        vocabulary = _vocabulary(settings, plugins.build("policy", settings.policy), config, generation)
    return vocabulary, context_of(config, settings.max_model_len)


def load_text_config(settings: ModelConfig) -> Any:
    with _reading(settings):
        return transformers.AutoConfig.from_pretrained(settings.path).get_text_config()


def class_for(config: Any) -> Any:
    return transformers.AutoModelForImageTextToText if _sees(config) else transformers.AutoModelForCausalLM


def _vocabulary(settings: ModelConfig, options: "LanguagePolicyConfig", config: Any, generation: Any) -> ChatTokenizer:
    processor = None
    if _sees(config):
        processor = Processor(transformers.AutoProcessor.from_pretrained(settings.path, **options.processor), config)
        processor.check_settings(options.processor)
    own = (
        copy.deepcopy(processor.inner.tokenizer)
        if processor
        else transformers.AutoTokenizer.from_pretrained(settings.path)
    )
    return ChatTokenizer(
        own, config.get_text_config(), generation, chat_template=settings.chat_template, processor=processor
    )


def _sees(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


@contextmanager
def _reading(settings: ModelConfig) -> Iterator[None]:
    if os.path.isabs(settings.path or "") and not os.path.isdir(settings.path or ""):
        raise ConfigError(f"Cannot load the model: there is no folder {settings.path}.")
    transformers.logging.disable_progress_bar()
    try:
        yield
    except ConfigError:
        raise
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot load the model '{settings.path}': {cause}") from error
