"""Apply temperature, top-k and top-p to logits. The engine and the trainer share this code, so their logprobs agree."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn import functional

SORTED_LOGITS = 2**25  # Top-k and top-p sort this many logits at a time, which bounds their memory use.


class SamplingParams(NamedTuple):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


def _apply_temperature(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    """Return the logits in float32, divided by the temperature. Temperature 0 acts through `kept_tokens` instead."""
    return logits.float() if sampling.temperature in (0, 1) else logits.float() / sampling.temperature


def kept_tokens(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor | None:
    """Return a mask of the tokens that top-k and then top-p keep, or None if they keep all.

    Logits often tie in bfloat16. Every token that ties with the last one kept is kept too, so the set does not depend
    on the order of a sort. Temperature 0 keeps only the likeliest token, and on a tie the one with the lowest id.
    """
    logits = logits.detach()
    if sampling.temperature == 0:
        return torch.arange(logits.shape[-1], device=logits.device) == logits.argmax(-1, keepdim=True)
    if sampling.top_p == 1 and not sampling.top_k:
        return None
    chunks = logits.split(max(1, SORTED_LOGITS // logits.shape[-1]))
    return torch.cat([_top_k_top_p_mask(_apply_temperature(chunk, sampling), sampling) for chunk in chunks])


def mask_unsampleable(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    """Return the logits with minus infinity for each token that cannot be sampled."""
    kept = kept_tokens(logits, sampling)
    return logits if kept is None else logits.where(kept, -math.inf)


def token_logprobs(
    logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, sampling: SamplingParams
) -> torch.Tensor:
    """Return the logprob of `tokens[i]` under `logits[rows[i]]`.

    A token that has left the top-k or top-p set since it was sampled is added to the set, so it stays finite.
    """
    kept = kept_tokens(logits, sampling)
    logits = _apply_temperature(logits, sampling)
    if kept is None:
        return _ChosenLogprobs.apply(logits, rows, tokens)
    chosen = logits[rows, tokens]
    log_normalizer = logits.masked_fill(~kept, -math.inf).logsumexp(-1)[rows]
    return chosen - torch.where(kept[rows, tokens], log_normalizer, torch.logaddexp(log_normalizer, chosen))


def entropy(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    """Return each row's entropy, after temperature but before top-k and top-p."""
    logprobs = _apply_temperature(logits, sampling).log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


class _ChosenLogprobs(torch.autograd.Function):
    """Computes `logits.log_softmax(-1)[rows, tokens]`. Its backward pass allocates no tensor of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        logprobs = logits.log_softmax(-1)
        ctx.save_for_backward(logprobs, rows, tokens)
        return logprobs[rows, tokens]

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logprobs, rows, tokens = ctx.saved_tensors
        grad_by_row = grad_output.new_zeros(len(logprobs)).index_add_(0, rows, grad_output)
        grad_logits = logprobs.exp_().mul_(-grad_by_row[:, None])
        return grad_logits.index_put_((rows, tokens), grad_output, accumulate=True), None, None


def _top_k_top_p_mask(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    largest = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1])).values
    if sampling.top_p < 1:
        probabilities = functional.softmax(largest, -1)
        largest = largest.masked_fill(probabilities.cumsum(-1) - probabilities >= sampling.top_p, math.inf)
    return logits >= largest.amin(-1, keepdim=True)
