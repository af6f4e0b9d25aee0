"""The distribution that tokens are sampled from. The engine and the trainer both take it from here, so they agree."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn import functional

SORTED_LOGITS = 2**25  # Top-k and top-p sort this many logits at a time, which bounds their memory.


class SamplingParams(NamedTuple):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0


def scaled(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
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
    return torch.cat([_top_tokens(scaled(chunk, sampling), sampling) for chunk in chunks])


def truncated(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    """Return the logits with minus infinity for each token that cannot be sampled."""
    kept = kept_tokens(logits, sampling)
    return logits if kept is None else logits.where(kept, -math.inf)


def token_logprobs(
    logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, sampling: SamplingParams
) -> torch.Tensor:
    """Return the logprob of `tokens[i]` under `logits[rows[i]]`.

    A token that has left the top-k or top-p set since it was sampled is added to the set, so it stays finite.
    """
    kept, logits = kept_tokens(logits, sampling), scaled(logits, sampling)
    if kept is None:
        return _ChosenLogprobs.apply(logits, rows, tokens)
    chosen = logits[rows, tokens]
    total = logits.masked_fill(~kept, -math.inf).logsumexp(-1)[rows]
    return chosen - torch.where(kept[rows, tokens], total, torch.logaddexp(total, chosen))


def entropy(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    """Return each row's entropy, after temperature but before top-k and top-p."""
    logprobs = scaled(logits, sampling).log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


class _ChosenLogprobs(torch.autograd.Function):
    """`logits.log_softmax(-1)[rows, tokens]`, with a backward pass that needs no new tensor of the logits' size."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        logprobs = logits.log_softmax(-1)
        context.save_for_backward(logprobs, rows, tokens)
        return logprobs[rows, tokens]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (logprobs, rows, tokens), [gradient] = context.saved_tensors, gradients
        by_row = gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient)
        return logprobs.exp_().mul_(-by_row[:, None]).index_put_((rows, tokens), gradient, accumulate=True), None, None


def _top_tokens(logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor:
    largest = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1])).values
    if sampling.top_p < 1:
        probabilities = functional.softmax(largest, -1)
        largest = largest.masked_fill(probabilities.cumsum(-1) - probabilities >= sampling.top_p, math.inf)
    return logits >= largest.amin(-1, keepdim=True)
