"""The distribution that tokens are drawn from. Sampler and trainer both take it from here, so they agree."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


class Sampling(NamedTuple):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


def score(logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """The logprob of `tokens[i]` under `logits[rows[i]]`.

    A token that has left the top-k or top-p set since it was sampled is added to the set, so it stays finite.
    """
    scaled, kept = _shape(logits, sampling)
    if kept is None:
        return _Chosen.apply(scaled, rows, tokens)
    chosen = scaled[rows, tokens]
    total = scaled.masked_fill(~kept, -math.inf).logsumexp(-1)[rows]
    return chosen - torch.where(kept[rows, tokens], total, torch.logaddexp(total, chosen))


class _Chosen(torch.autograd.Function):
    """`logits.log_softmax(-1)[rows, tokens]`, whose backward pass needs no new tensor of the logits' size."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        logprobs = logits.log_softmax(-1)
        context.save_for_backward(logprobs, rows, tokens)
        return logprobs[rows, tokens]

    @staticmethod
    def backward(context: Any, *given: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (logprobs, rows, tokens), [gradient] = context.saved_tensors, given
        by_row = gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient)
        return logprobs.exp_().mul_(-by_row[:, None]).index_put_((rows, tokens), gradient, accumulate=True), None, None


def entropy(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Of each row, after temperature but before top-k and top-p."""
    logprobs = _shape(logits, Sampling(sampling.temperature or 1.0))[0].log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


def sample(
    logits: torch.Tensor, rows: Sequence[int], samplings: Sequence[Sampling], rngs: Sequence[np.random.Generator]
) -> list[tuple[int, float]]:
    """For each `i`, a token from `logits[rows[i]]` and its logprob.

    Gumbel-max picks one of about sqrt(vocabulary) buckets and then a token in it. That is exact, needs little noise,
    and, unlike an inverse CDF, is hardly ever tipped by the rounding of another batch shape. Each generator gives the
    same amount of noise at every position, so a token's noise depends on its request and its position alone.
    """
    width = math.isqrt(logits.shape[-1] - 1) + 1
    alike = defaultdict(list)
    for index, sampling in enumerate(samplings):
        alike[sampling].append(index)
    drawn: dict[int, tuple[int, float]] = {}
    for sampling, indices in alike.items():
        own = torch.tensor([rows[index] for index in indices], device=logits.device)
        distinct, row = own.unique(return_inverse=True)
        scaled, kept = _shape(logits if len(distinct) == len(logits) else logits[distinct], sampling)
        scaled = scaled if kept is None else scaled.masked_fill(~kept, -math.inf)
        buckets = torch.nn.functional.pad(scaled, (0, width**2 - scaled.shape[-1]), value=-math.inf)
        buckets = buckets.view(-1, width, width)
        masses = buckets.logsumexp(-1)[row]
        noise = torch.from_numpy(np.stack([rngs[index].gumbel(size=(2, width)) for index in indices])).to(logits.device)
        bucket = (masses + noise[:, 0]).argmax(-1)
        tokens = bucket * width + (buckets[row, bucket] + noise[:, 1]).argmax(-1)
        logprobs = buckets.flatten(1)[row, tokens] - masses.logsumexp(-1)
        if not logprobs.isfinite().all():
            raise FloatingPointError("the model's logits are not finite")
        drawn.update(zip(indices, zip(tokens.tolist(), logprobs.tolist(), strict=True), strict=True))
    return [drawn[index] for index in range(len(rows))]


def _shape(logits: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Logits after temperature, and which of them top-k and then top-p keep (None: all)."""
    temperature, top_p, top_k = sampling if sampling.temperature else (1.0, 1.0, 1)
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    if top_p == 1 and not top_k:
        return scaled, None
    best = scaled.detach().topk(min(top_k or scaled.shape[-1], scaled.shape[-1])).values
    if top_p < 1:
        probabilities = best.softmax(-1)
        best = best.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, math.inf)
    return scaled, scaled >= best.amin(-1, keepdim=True)
