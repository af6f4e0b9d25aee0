"""The trainer's fast paths on one GPU: compiled layers and a fused head. Each is used only if it passes a check."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from rollbook.policy import prefix_tree
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.cuda.checks import Trial, passes
from rollbook.policy.cuda.compiling import compiled_forward
from rollbook.policy.cuda.fused_head import FusedHead

log = logging.getLogger(__name__)

# Attention's arguments differ in every micro-batch, so it stays outside the compiled graphs.
IMPLEMENTATION = "rollbook_tree_not_compiled"
AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(prefix_tree.attend))
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


class FastTraining:
    """Make this before `enable_gradient_checkpointing`, so that a checkpoint recomputes the compiled layer."""

    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy, self._is_compiled = policy, False
        for layer in policy.layers():
            layer.forward = functools.partial(self._forward, layer)

    def enable(self) -> list[str]:
        """Turn on each fast path that builds here and agrees with the plain path. Return their names."""
        trial, enabled = Trial(self._policy, with_gradients=True), []
        trial.choose_attention()
        switches = {"a fused output head": self._fuse_head, "compiled layers": self._compile_layers}
        for name, switch in switches.items() if self._policy.shares_prefixes else ():
            switch(True)
            if passes(f"Training with {name}", trial.check):
                enabled.append(name)
            else:
                switch(False)
        log.info("Training uses %s.", " and ".join(enabled) or "the plain path")
        return enabled

    def _fuse_head(self, on: bool) -> None:
        head = self._policy.module.get_output_embeddings()
        self._policy.fused_head = FusedHead(head, self._policy.size) if on else None

    def _compile_layers(self, on: bool) -> None:
        self._is_compiled = on
        prefix_tree.decoder_of(self._policy.module).config._attn_implementation = (
            IMPLEMENTATION if on else prefix_tree.IMPLEMENTATION
        )

    def _forward(self, layer: Any, *arguments: Any, **options: Any) -> Any:
        forward: Callable[..., Any] = (
            compiled_forward(layer.__class__, False) if self._is_compiled else type(layer).forward
        )
        return forward(layer, *arguments, **options)
