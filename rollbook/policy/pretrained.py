"""From `model.path` to a language policy, with the tokenizer or the processor that came with it."""

import copy
import os
from typing import Any

import torch
import transformers

from rollbook.config.sections import Model
from rollbook.errors import ConfigError
from rollbook.policy import Language
from rollbook.policy.language import LanguagePolicy
from rollbook.policy.processing import Processor
from rollbook.policy.vocabulary import Vocabulary


def load_language(settings: Model, options: Language, device: torch.device) -> LanguagePolicy:
    assert settings.path  # the config has checked it
    if os.path.isabs(settings.path) and not os.path.isdir(settings.path):
        raise ConfigError(f"Cannot load model.path: there is no folder {settings.path}.")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(settings.path)
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            processor = Processor(
                transformers.AutoProcessor.from_pretrained(settings.path, **options.processor), config
            )
            kind, tokenizer = transformers.AutoModelForImageTextToText, copy.deepcopy(processor.inner.tokenizer)
        else:
            processor, kind = None, transformers.AutoModelForCausalLM
            tokenizer = transformers.AutoTokenizer.from_pretrained(settings.path)
        model = kind.from_pretrained(settings.path, dtype=torch.float32)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot load model.path '{settings.path}': {cause}") from error
    if processor and options.freeze_vision:
        _freeze_all_but_text(model)
    sources = (config.get_text_config(), model.generation_config)
    vocabulary = Vocabulary(tokenizer, *sources, chat_template=settings.chat_template, processor=processor)
    return LanguagePolicy(model.to(device), vocabulary, settings.max_model_len, options.share_prefixes)


def _freeze_all_but_text(model: Any) -> None:
    model.requires_grad_(False)
    model.get_decoder().requires_grad_(True)
    model.get_output_embeddings().requires_grad_(True)
