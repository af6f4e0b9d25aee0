"""The output head fused with the logprob. Logits are stored once, in the weights' dtype, and never in float32.

The softmax still runs in float32, but inside a compiled kernel, and the backward pass computes it again.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from rollbook.policy.cuda.compiling import compiled
from rollbook.policy.devices import to_device
from rollbook.policy.head import Head, Targets, in_token_order
from rollbook.policy.sampling import SamplingParams, kept_tokens

CHUNK_LOGITS = 2**28  # Half a GB in bfloat16, and enough rows for the matmul to reach its full speed.


class FusedHead:
    def __init__(self, head: Head, vocabulary_size: int) -> None:
        self._head, self._chunk_rows = head, max(1, CHUNK_LOGITS // vocabulary_size)
        self._logprobs, self._entropies = compiled(_logprobs), compiled(_entropies)

    def __call__(
        self, states: torch.Tensor, targets: Sequence[Targets], with_entropy: bool, recompute: bool
    ) -> torch.Tensor:
        """Return what `plain_scores` does. With `recompute`, no logits at all are kept for the backward pass."""
        scores = []
        for target in targets:
            rows, tokens = (to_device(array, states.device) for array in (target.rows, target.tokens))
            chunks = math.ceil(len(rows) / self._chunk_rows)
            pairs = zip(states.index_select(0, rows).tensor_split(chunks), tokens.tensor_split(chunks), strict=True)
            for chunk, chunk_tokens in pairs:
                arguments = (chunk, chunk_tokens.clone(), target.sampling, with_entropy)
                scores.append(
                    checkpoint(self._score, *arguments, use_reentrant=False) if recompute else self._score(*arguments)
                )
        positions: list[np.ndarray] = [target.positions for target in targets]
        return in_token_order(scores, positions)

    def _score(
        self, states: torch.Tensor, tokens: torch.Tensor, sampling: SamplingParams, with_entropy: bool
    ) -> torch.Tensor:
        logits = possible = self._head(states)
        temperature = torch.full((), sampling.temperature or 1.0, device=logits.device)
        if (kept := kept_tokens(logits, sampling)) is not None:  # A token that has left the set is added to it.
            possible = logits.where(kept.scatter_(1, tokens[:, None], True), -math.inf)
        logprobs: torch.Tensor = self._logprobs(possible, tokens, temperature)
        return torch.stack([logprobs, self._entropies(logits, temperature)]) if with_entropy else logprobs[None]


def _logprobs(logits: torch.Tensor, tokens: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    """A masked sum picks the token. The gradient of a gather would be a float32 tensor of the logits' size."""
    scaled = logits.float() / temperature
    is_token = torch.arange(logits.shape[-1], device=logits.device) == tokens[:, None]
    return scaled.where(is_token, 0).sum(-1) - scaled.logsumexp(-1)


def _entropies(logits: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    scaled = logits.float() / temperature
    logprobs = scaled - scaled.logsumexp(-1, keepdim=True)
    return -(logprobs.exp() * logprobs).sum(-1)
