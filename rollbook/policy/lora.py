"""LoRA through PEFT. The adapters go into the model in place, so the rest of Rollbook sees an ordinary model."""

from pathlib import Path

from transformers import PreTrainedModel

from rollbook.config.schema import LoraConfig
from rollbook.errors import ConfigError, import_extra


class LoraAdapter:
    def __init__(self, model: PreTrainedModel, settings: LoraConfig, text_only: bool) -> None:
        """Add LoRA layers to the model, and freeze its other weights. With `text_only`, only the decoder gets them."""
        peft = import_extra("peft", "lora")
        config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=settings.targets)
        if text_only:
            decoder_name = next(name for name, module in model.named_modules() if module is model.get_decoder())
            config.exclude_modules = rf"(?!{decoder_name}\.).*" if decoder_name else None
        try:
            self._peft_model = peft.get_peft_model(model, config).eval()
        except ValueError as error:
            raise ConfigError(f"model.lora.targets does not suit this model: {error}") from error
        self._merge = settings.merge
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        if embeddings.weight is head.weight and (hasattr(embeddings, "base_layer") or hasattr(head, "base_layer")):
            raise ConfigError(
                "This model's embeddings and output head are one tensor. Remove both from model.lora.targets."
            )

    def save(self, folder: Path) -> None:
        """Save the adapter, and the merged model if configured. Merging is irreversible, so call this last in a run."""
        self._peft_model.save_pretrained(folder / "adapter" if self._merge else folder)
        if self._merge:
            self._peft_model.merge_and_unload().save_pretrained(folder)
