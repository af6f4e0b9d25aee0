"""Load the transformers model at `model.path`, with its tokenizer or processor, as a language policy."""

import copy
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors
import torch
import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from rollbook import plugins
from rollbook.config.schema import ModelConfig
from rollbook.errors import ConfigError, first_line
from rollbook.policy import devices, sharded_loading, vocabulary
from rollbook.policy.causal_lm import LanguagePolicy, context_length
from rollbook.policy.loader import compute_dtype
from rollbook.policy.lora import LoraAdapter
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.policy.vision.processor import MediaProcessor

if TYPE_CHECKING:
    from rollbook.policy import LanguagePolicyConfig

log = logging.getLogger(__name__)


def load_language_policy(
    settings: ModelConfig, options: "LanguagePolicyConfig", device: torch.device, sharded: bool = False
) -> LanguagePolicy:
    """Load the policy. Weights that are stored in the compute precision stay in it, and others load in float32.

    With `sharded`, all the trainer's ranks must call this together, and each reads only its rows of the layers.
    """
    dtype = compute_dtype(settings, device)
    with _open_model(settings) as config:
        dequantize = _dequantize_option(settings, config)
        loaded_dtype = dtype if config.dtype == dtype or dequantize else torch.float32
        widen_from = _stored_half_dtype(settings) if sharded and loaded_dtype == torch.float32 else None
        with sharded_loading.keeping_local_rows(device, widen_from) if sharded else nullcontext():
            model = auto_model_class(config).from_pretrained(
                settings.path, dtype=loaded_dtype, trust_remote_code=settings.trust_remote_code, **dequantize
            )
        if dequantize:
            _finish_dequantizing(model, dtype)
        tokenizer = _build_tokenizer(settings, options, config, model.generation_config)
    if sharded:  # The rows are on the device already, and the next check may run the model.
        model.to(device)
    token_ids = vocabulary.untrained_template_tokens(model, tokenizer) if settings.lora else []
    if token_ids:
        names = ", ".join(tokenizer.decode([token_id]) for token_id in token_ids)
        log.info("The base model never trained the tokens %s, so their embeddings train along with LoRA.", names)
    adapter = _set_trainable_parameters(model, settings, options.freeze_vision or not tokenizer.processor, token_ids)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            sharded_loading.cast(parameter, dtype)
        elif sharded:  # FSDP keeps the weights that train in float32.
            sharded_loading.cast(parameter, torch.float32)
    if not sharded:
        _check_weights_fit(model, settings, device)
    return LanguagePolicy(model.to(device), tokenizer, settings.max_model_len, options.share_prefixes, dtype, adapter)


def load_skeleton(settings: ModelConfig) -> PreTrainedModel:
    """Return the model on the meta device. It has no weights, but shows their shapes and which of them train."""
    options = plugins.build("policy", settings.policy)
    with _open_model(settings) as config:
        _dequantize_option(settings, config)  # This refuses a format that cannot train.
        freeze_vision = options.freeze_vision or not _load_processor(settings, options, config)
        with torch.device("meta"):
            model = auto_model_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
            _set_trainable_parameters(model, settings, freeze_vision)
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


def _dequantize_option(settings: ModelConfig, config: PreTrainedConfig) -> dict[str, object]:
    """Return the argument with which a quantized checkpoint, such as gpt-oss, loads as weights that can train."""
    if not (quantization := getattr(config, "quantization_config", None)):
        return {}
    formats = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}
    method = quantization.get("quant_method", "bitsandbytes")
    if method not in formats:
        raise ConfigError(
            f"The model '{settings.path}' is quantized with {method}, which Rollbook cannot train. Set model.path to "
            "the unquantized model."
        )
    return {"quantization_config": formats[method](dequantize=True)}


def _finish_dequantizing(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """transformers 5.19 leaves MXFP4 experts in bfloat16, and corrupts a save by trying to quantize again."""
    model._weight_conversions = None
    for parameter in model.parameters():
        sharded_loading.cast(parameter, dtype)


def _stored_half_dtype(settings: ModelConfig) -> torch.dtype | None:
    """Return the 16-bit dtype in which all the model's matrices are stored, if any. Its config may be wrong."""
    dtypes = set()
    for path in Path(cached_file(settings.path, "config.json")).parent.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            entries = map(file.get_slice, file.keys())
            dtypes |= {entry.get_dtype() for entry in entries if len(entry.get_shape()) > 1}
    return {("BF16",): torch.bfloat16, ("F16",): torch.float16}.get(tuple(dtypes))


def _check_weights_fit(model: PreTrainedModel, settings: ModelConfig, device: torch.device) -> None:
    needed = sum(parameter.nbytes for parameter in model.parameters())
    if device.type == "cuda" and needed > (available := devices.available_bytes(device)):
        raise ConfigError(
            f"The weights of {settings.path} take {devices.gigabytes(needed)}, but {device} has only "
            f"{devices.gigabytes(available)} free. Free the GPU, give the explorer and the trainer a GPU each with "
            "explorer.device and trainer.device, or use a smaller model."
        )


def _set_trainable_parameters(
    model: PreTrainedModel, settings: ModelConfig, freeze_vision: bool, token_ids: Sequence[int] = ()
) -> LoraAdapter | None:
    """Add the LoRA adapter and freeze the vision tower, as configured. Return the adapter, if there is one."""
    freeze_vision = _is_vlm(model.config) and freeze_vision
    if settings.lora:
        return LoraAdapter(model, settings.lora, freeze_vision, token_ids)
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
    if processor := _load_processor(settings, options, config):
        hf_tokenizer = copy.deepcopy(processor.hf_processor.tokenizer)
    else:
        hf_tokenizer = _load_text_tokenizer(settings)
    text_config = config.get_text_config()
    tokenizer = ChatTokenizer(
        hf_tokenizer,
        text_config,
        generation,
        chat_template=settings.chat_template,
        chat_template_kwargs=settings.chat_template_kwargs,
        processor=processor,
    )
    vocabulary.check_embeddings_cover(tokenizer, text_config.vocab_size)
    return tokenizer


def _load_text_tokenizer(settings: ModelConfig) -> PreTrainedTokenizerBase:
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(settings.path, **_tokenizer_options(settings))
    vocab_file = str(getattr(hf_tokenizer, "vocab_file", None))
    if vocab_file.endswith("tekken.json") and not hf_tokenizer.chat_template:
        # Some of Mistral's models come with this file alone. mistral-common then writes their chat template.
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        hf_tokenizer = convert_tekken_tokenizer(vocab_file)
        if not hf_tokenizer.chat_template and not settings.chat_template:
            raise ConfigError(
                f"The model '{settings.path}' has its chat format only in tekken.json. Install mistral-common, which "
                "turns that into a chat template, or set model.chat_template."
            )
    return hf_tokenizer


def _load_processor(
    settings: ModelConfig, options: "LanguagePolicyConfig", config: PreTrainedConfig
) -> MediaProcessor | None:
    """Return a vision-language model's processor. A family that is also a text model, as Qwen3.5 is, can do without."""
    if not _is_vlm(config):
        return None
    try:
        hf_processor = transformers.AutoProcessor.from_pretrained(
            settings.path, **_tokenizer_options(settings), **options.processor
        )
    except (ImportError, OSError) as error:
        if options.processor or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise
        _log_text_only(first_line(error))
        return None
    processor = MediaProcessor(hf_processor, config)
    processor.check_settings(options.processor)
    return processor


@functools.cache
def _log_text_only(cause: str) -> None:
    log.info("The model takes text only, and its vision tower is frozen, because its processor cannot load: %s", cause)


def _tokenizer_options(settings: ModelConfig) -> dict[str, bool]:
    # Where mistral-common is installed, transformers would prefer its tokenizer, which has no chat template.
    return {"trust_remote_code": settings.trust_remote_code, "mistral_format": False}


@contextmanager
def _open_model(settings: ModelConfig) -> Iterator[PreTrainedConfig]:
    """Yield the model's transformers config. A failure to load that, or anything in the block, is a ConfigError."""
    if os.path.isabs(settings.path or "") and not os.path.isdir(settings.path or ""):
        raise ConfigError(f"Cannot load the model: there is no folder {settings.path}.")
    transformers.logging.disable_progress_bar()
    try:
        yield transformers.AutoConfig.from_pretrained(settings.path, trust_remote_code=settings.trust_remote_code)
    except ConfigError:
        raise
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code=True" in str(error):
            raise ConfigError(
                f"The model '{settings.path}' comes with Python code that it needs. Read that code, and if you trust "
                "it, set model.trust_remote_code to true."
            ) from error
        raise ConfigError(f"Cannot load the model '{settings.path}': {first_line(error)}") from error
