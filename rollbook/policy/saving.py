"""Write a trained language model as a folder that transformers and vLLM load as they load `model.path`."""

import copy
import shutil
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from rollbook.policy.lora import LoraAdapter
from rollbook.policy.tokenizer import ChatTokenizer

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def save_model(model: PreTrainedModel, tokenizer: ChatTokenizer, adapter: LoraAdapter | None, folder: Path) -> None:
    # transformers refuses to save generation settings that it loads without complaint, such as a temperature without
    # `do_sample`. So it is given empty settings, and the real ones are written over those.
    generation_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        (adapter.save if adapter else model.save_pretrained)(folder)
    finally:
        model.generation_config = generation_config
    _stopping_on(tokenizer.eos_ids, generation_config).to_json_file(folder / "generation_config.json")
    tokenizer.save(folder)
    if not tokenizer.processor and hasattr(model.config, "vision_config"):
        _copy_processor_files(model.name_or_path, folder)


def _stopping_on(eos_ids: set[int], generation_config: GenerationConfig) -> GenerationConfig:
    """Return the settings with every EOS id that training used. A base model's often lack the chat template's."""
    listed = generation_config.eos_token_id
    listed = [listed] if isinstance(listed, int) else list(listed or ())
    generation_config = copy.deepcopy(generation_config)
    if missing := sorted(eos_ids.difference(listed)):
        generation_config.eos_token_id = listed + missing
    return generation_config


def _copy_processor_files(source: str, folder: Path) -> None:
    """Keep a vision-language model whole that was trained on text alone, without its processor."""
    for name in _PROCESSOR_FILES:
        try:
            path = cached_file(source, name, local_files_only=True)
        except OSError:  # No model has all of these files.
            continue
        shutil.copyfile(path, folder / name)
