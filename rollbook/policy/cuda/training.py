"""The trainer's fast paths on one GPU: compiled layers and a fused output head."""

import functools
import logging
import math
from collections.abc import Sequence

import torch
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from rollbook.policy import prefix_tree
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.cuda.checks import ScoringCheck, run_check
from rollbook.policy.cuda.compiling import compiled, compiled_forward
from rollbook.policy.devices import to_device
from rollbook.policy.head import Head, Targets, in_token_order
from rollbook.policy.sampling import SamplingParams, kept_tokens

log = logging.getLogger(__name__)

CHUNK_LOGITS = 2**28  # This is half a GB in bfloat16, and gives the head's matmul enough rows to reach full speed.

# Attention's arguments differ in every micro-batch, so it stays outside the compiled graphs.
IMPLEMENTATION = "rollbook_tree_not_compiled"
prefix_tree.register_attention(IMPLEMENTATION, torch.compiler.disable(prefix_tree.attend))


class FastTraining:
    """Turns on the fast paths. Create it before enabling gradient checkpointing, so that recomputation is compiled."""

    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy, self._is_compiled = policy, False
        for layer in policy.layers():
            layer.forward = functools.partial(self._forward, layer)

    def enable(self) -> list[str]:
        """Turn on each fast path that builds here and agrees with the unoptimised model, and return their names."""
        trial = ScoringCheck(self._policy, with_gradients=True)
        trial.choose_attention()
        switches = {"a fused output head": self._use_fused_head, "compiled layers": self._use_compiled_layers}
        if self._policy.has_tree_recurrence:  # The segments differ in every micro-batch, and would each be compiled.
            del switches["compiled layers"]
        enabled = []
        for name, switch in switches.items() if self._policy.shares_prefixes else ():
            switch(True)
            if run_check(f"Training with {name}", trial.check):
                enabled.append(name)
            else:
                switch(False)
        log.info("Training uses %s.", " and ".join(enabled) or "no fast path")
        return enabled

    def _use_fused_head(self, enabled: bool) -> None:
        self._policy.fused_head = FusedHead(self._policy.head, self._policy.vocab_size) if enabled else None

    def _use_compiled_layers(self, enabled: bool) -> None:
        self._is_compiled = enabled
        config = prefix_tree.decoder_of(self._policy.module).config
        config._attn_implementation = IMPLEMENTATION if enabled else prefix_tree.IMPLEMENTATION

    def _forward(self, layer: GradientCheckpointingLayer, *args: object, **kwargs: object) -> object:
        forward = compiled_forward(layer.__class__, False) if self._is_compiled else type(layer).forward
        return forward(layer, *args, **kwargs)


class FusedHead:
    """Computes logprobs from hidden states while storing the logits only once, in the weights' dtype.

    The softmax still runs in float32, but inside a compiled kernel, and the backward pass recomputes it.
    """

    def __init__(self, head: Head, vocab_size: int) -> None:
        self._head, self._chunk_rows = head, max(1, CHUNK_LOGITS // vocab_size)
        self._logprobs, self._entropies = compiled(_logprobs), compiled(_entropies)

    def __call__(
        self, states: torch.Tensor, targets: Sequence[Targets], with_entropy: bool, recompute: bool
    ) -> torch.Tensor:
        """Return the same as `chunked_scores`. With `recompute`, no logits at all are kept for the backward pass."""
        score = functools.partial(checkpoint, self._score, use_reentrant=False) if recompute else self._score
        scores = []
        for target in targets:
            rows, tokens = to_device(target.rows, states.device), to_device(target.tokens, states.device)
            chunk_count = math.ceil(len(rows) / self._chunk_rows)
            chunks = states.index_select(0, rows).tensor_split(chunk_count)
            for chunk, chunk_tokens in zip(chunks, tokens.tensor_split(chunk_count), strict=True):
                scores.append(score(chunk, chunk_tokens.clone(), target.sampling, with_entropy))
        return in_token_order(scores, [target.positions for target in targets])

    def _score(
        self, states: torch.Tensor, tokens: torch.Tensor, sampling: SamplingParams, with_entropy: bool
    ) -> torch.Tensor:
        logits = masked_logits = self._head(states)
        temperature = torch.full((), sampling.temperature or 1.0, device=logits.device)
        kept = kept_tokens(logits, sampling)
        if kept is not None:  # A token that has left the top-k or top-p set since it was sampled is added to the set.
            masked_logits = logits.where(kept.scatter_(1, tokens[:, None], True), -math.inf)
        logprobs = self._logprobs(masked_logits, tokens, temperature)
        return torch.stack([logprobs, self._entropies(logits, temperature)]) if with_entropy else logprobs[None]


def _logprobs(logits: torch.Tensor, tokens: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    # A masked sum picks the token, because the gradient of a gather would be a float32 tensor of the logits' size.
    scaled = logits.float() / temperature
    is_token = torch.arange(logits.shape[-1], device=logits.device) == tokens[:, None]
    return scaled.where(is_token, 0).sum(-1) - scaled.logsumexp(-1)


def _entropies(logits: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    scaled = logits.float() / temperature
    logprobs = scaled - scaled.logsumexp(-1, keepdim=True)
    return -(logprobs.exp() * logprobs).sum(-1)
