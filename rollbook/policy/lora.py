"""LoRA through PEFT. The adapters go into the model in place, so the rest of Rollbook sees an ordinary model."""

from pathlib import Path
from typing import Any

from rollbook.config.schema import LoraConfig
from rollbook.errors import ConfigError, import_extra


class Adapter:
    def __init__(self, model: Any, settings: LoraConfig, text_only: bool) -> None:
        peft = import_extra("peft", "lora")
        decoder = (
            next(name for name, module in model.named_modules() if module is model.get_decoder()) if text_only else ""
        )
        outside = {"exclude_modules": rf"(?!{decoder}\.).*"} if decoder else {}
        config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=settings.targets, **outside)
        try:
            self._wrapper, self._merge = peft.get_peft_model(model, config).eval(), settings.merge
        except ValueError as error:
            raise ConfigError(f"model.lora.targets does not suit this model: {error}") from error
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        if ends[0].weight is ends[1].weight and any(hasattr(each, "base_layer") for each in ends):
            raise ConfigError(
                "This model's embeddings and output head are one tensor. Take both out of model.lora.targets."
            )

    def save(self, folder: Path) -> None:
        """Merging changes the model for good, so this comes last in a run."""
        self._wrapper.save_pretrained(folder / "adapter" if self._merge else folder)
        if self._merge:
            self._wrapper.merge_and_unload().save_pretrained(folder)
