"""Decide from a model's structure how Rollbook runs it. No weights are read, so a model on the meta device will do."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rollbook.policy.prefix_tree import decoder_of

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class ModelPath:
    """Whether a model samples and trains on the prefix tree or on padded batches, and why."""

    obstacle: str | None  # why the model needs padded batches, or None if it runs on the prefix tree
    paging_obstacle: str | None = None  # why a model on the tree cannot decode with paged attention and CUDA graphs

    @property
    def shares_prefixes(self) -> bool:
        return self.obstacle is None

    def __str__(self) -> str:
        if self.obstacle:
            return f"padded batches, without prefix sharing, because {self.obstacle}"
        if self.paging_obstacle:
            return f"prefix tree, without paged attention or CUDA graphs on a GPU, because {self.paging_obstacle}"
        return "prefix tree"


def path_of(model: PreTrainedModel, share_prefixes: bool = True, with_images: bool = False) -> ModelPath:
    """Return the path that serves the model. `with_images` says whether it is loaded with an image processor.

    Once the weights are loaded, a probe can still move an unfamiliar architecture to padded batches.
    """
    if not share_prefixes:
        return ModelPath("share_prefixes is off")
    decoder = decoder_of(model)
    if obstacle := _tree_obstacle(decoder) or (_image_obstacle(model.config) if with_images else None):
        return ModelPath(obstacle)
    return ModelPath(None, "it has recurrent layers" if delta_nets(decoder) else score_change(decoder))


def delta_nets(decoder: PreTrainedModel) -> list[torch.nn.Module]:
    """Return the Gated DeltaNet modules, which are the recurrent layers of Qwen3.5 and Qwen3-Next."""
    return [module for module in decoder.modules() if type(module).__name__.endswith("GatedDeltaNet")]


def score_change(decoder: PreTrainedModel) -> str | None:
    """Say how the model changes its attention scores in a way that SDPA cannot, or return None if it does not."""
    if getattr(decoder.config, "attn_logit_softcapping", None):
        return "it soft-caps its attention scores"
    if any(getattr(module, "sinks", None) is not None for module in decoder.modules()):
        return "it has attention sinks"
    return None


def has_length_dependent_rope(config: PreTrainedConfig) -> bool:
    return any(rope_type in str(getattr(config, "rope_parameters", None)) for rope_type in ("dynamic", "longrope"))


def _tree_obstacle(decoder: PreTrainedModel) -> str | None:
    config, recurrent_modules = decoder.config, delta_nets(decoder)
    supported_types = ATTENTION_LAYERS | ({"linear_attention"} if recurrent_modules else set())
    if other_types := set(getattr(config, "layer_types", None) or ()) - supported_types:
        return f"it has layers of type {', '.join(sorted(other_types))}"
    # The tree reads the convolution's weight directly, so it would miss an adapter there.
    if any(type(getattr(module, "conv1d", None)) is not torch.nn.Conv1d for module in recurrent_modules):
        return "its recurrent layers do not have one plain convolution"
    has_known_attention = config._attn_implementation == "sdpa" or hasattr(config, "attn_logit_softcapping")
    is_replaceable = decoder._supports_attention_backend or bool(recurrent_modules)  # Qwen3.5 does not declare it.
    if not is_replaceable or not (has_known_attention or score_change(decoder)):
        return "its attention cannot be replaced"
    if any(getattr(config, name, None) not in (None, 1) for name in ("logit_scale", "logits_scaling")):
        return "it scales its logits"
    if has_length_dependent_rope(config):
        return "its position encoding depends on the longest sequence in a batch"
    return None


def _image_obstacle(config: PreTrainedConfig) -> str | None:
    attends_ahead = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    if attends_ahead or config.model_type == "gemma3":
        return "the tokens of an image attend to each other in both directions"
    if getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None):
        return "it adds image features to several layers"
    return None
