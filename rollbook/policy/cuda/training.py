"""The trainer's fast paths on one GPU: compiled layers and a fused head. Each is used only if it passes a check."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from rollbook.experience import Experience
from rollbook.policy import reference, tree
from rollbook.policy.cuda.compiling import compiled_forward
from rollbook.policy.cuda.fused_head import FusedHead
from rollbook.policy.language import LanguagePolicy

log = logging.getLogger(__name__)

# Attention's arguments differ in every micro-batch, so it stays outside the compiled graphs.
IMPLEMENTATION = "rollbook_tree_not_compiled"
AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(tree.attend))
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)

TRIAL_RECORDS, TRIAL_LENGTH = 4, 256
# How far a gradient may be from the plain path's, as a share of its norm. A wrong formula is off by about 1.
GRADIENT_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.25}


class FastTraining:
    """Make this before `checkpoint_layers`, so that a checkpoint recomputes the compiled layer."""

    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy, self._is_compiled = policy, False
        for layer in policy.layers():
            layer.forward = functools.partial(self._forward, layer)

    def enable(self) -> list[str]:
        """Turn on each fast path that builds here and agrees with the plain path. Return their names."""
        records, enabled = trial_records(self._policy), []
        expected = self._gradients(records)
        switches = {"a fused output head": self._fuse_head, "compiled layers": self._compile_layers}
        for name, switch in switches.items():
            try:
                switch(True)
                self._check(records, expected)
            except Exception as error:  # Any GPU, driver, compiler and architecture may come here.
                switch(False)
                log.warning("Training with %s is off: %s", name, reference.describe(error))
                log.debug("The traceback follows.", exc_info=True)
            else:
                enabled.append(name)
        log.info("Training uses %s.", " and ".join(enabled) or "the plain path")
        return enabled

    def _fuse_head(self, on: bool) -> None:
        head = self._policy.module.get_output_embeddings()
        self._policy.fused_head = FusedHead(head, self._policy.size) if on else None

    def _compile_layers(self, on: bool) -> None:
        self._is_compiled = on
        tree.decoder_of(self._policy.module).config._attn_implementation = IMPLEMENTATION if on else tree.IMPLEMENTATION

    def _forward(self, layer: Any, *arguments: Any, **options: Any) -> Any:
        forward: Callable[..., Any] = compiled_forward(type(layer), False) if self._is_compiled else type(layer).forward
        return forward(layer, *arguments, **options)

    def _check(self, records: list[Experience], expected: list[torch.Tensor]) -> None:
        """Passes with and without gradients are compiled apart, so both are checked."""
        logprobs = []
        for with_gradients in (False, True) if expected else (False,):
            with torch.set_grad_enabled(with_gradients):
                logprobs.append(self._policy.score(records).logprobs.detach())
        sequences, counts = [r.tokens.tolist() for r in records], [int(r.action_mask.sum()) for r in records]
        with self._plain_layers():
            reference.check_logprobs(self._policy.module, sequences, counts, torch.stack(logprobs))
        if expected:
            differences = [(new - old).float() for new, old in zip(self._gradients(records), expected, strict=True)]
            error = float(_norm(differences) / _norm(expected).clamp(min=1e-20))
            if not error <= GRADIENT_TOLERANCE[self._policy.dtype]:
                raise reference.Disagreement(f"its gradient differs from the plain path's by {error:.0%}")

    def _gradients(self, records: list[Experience]) -> list[torch.Tensor]:
        """Return those of the first and the last layer that train. The first one's have passed through all others."""
        by_layer = [[p for p in layer.parameters() if p.requires_grad] for layer in self._policy.layers()]
        if not (trained := [parameters for parameters in by_layer if parameters]):
            return []
        parameters = list(dict.fromkeys(trained[0] + trained[-1]))
        loss = self._policy.score(records).logprobs.mean()
        return list(torch.autograd.grad(loss, parameters, materialize_grads=True))

    @contextlib.contextmanager
    def _plain_layers(self) -> Iterator[None]:
        was_compiled, self._is_compiled = self._is_compiled, False
        try:
            yield
        finally:
            self._is_compiled = was_compiled


def trial_records(policy: LanguagePolicy) -> list[Experience]:
    """Return a group of random responses to one prompt, with about as many tokens as a small micro-batch."""
    length = min(TRIAL_LENGTH, policy.max_model_len)
    prompt, records = policy.random_tokens(max(1, length // 4), 0), []
    for number in range(TRIAL_RECORDS):
        tokens = np.concatenate((prompt, policy.random_tokens(length - len(prompt), number + 1)))
        records.append(Experience(tokens=tokens, action_mask=np.arange(length) >= len(prompt), finish_reason="stop"))
    return records


def _norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.float().square().sum() for tensor in tensors]).sum().sqrt()
