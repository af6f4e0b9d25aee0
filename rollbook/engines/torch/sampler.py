"""Sampling on the model's device, with noise that depends only on a request's seed and the token's position.

A token is drawn by the Gumbel-max trick in two stages: first one of about sqrt(vocabulary) buckets, and then a token in
that bucket. This is exact and needs little noise. Unlike an inverse CDF, it is hardly ever tipped by the rounding of
another batch shape.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from rollbook.policy.devices import to_device

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64  # The constants are SplitMix64's, as signed integers.
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


def bucket_count(vocab_size: int) -> int:
    """Return the number of buckets, which is also the number of tokens in each."""
    return math.isqrt(vocab_size - 1) + 1


def gumbel_noise(
    seeds: Sequence[int], positions: Sequence[int], steps: int, vocab_size: int, device: torch.device
) -> torch.Tensor:
    """Return [steps, requests, 2, buckets] of noise, for each request's next tokens from its position on."""
    per_token = 2 * bucket_count(vocab_size)
    keys = _mixed(to_device(np.array([seed % 2**64 for seed in seeds], np.uint64).view(np.int64), device))
    token_numbers = to_device(np.array(positions, np.int64), device) + torch.arange(steps, device=device)[:, None]
    counters = token_numbers[..., None] * per_token + torch.arange(1, per_token + 1, device=device)
    bits = _mixed(keys[:, None] + counters * _GOLDEN_GAMMA)
    uniform = (_shifted(bits, 12).double() + 0.5) / 2**52
    return uniform.log_().neg_().log_().neg_().float().unflatten(-1, (2, -1))


def draw(
    logits: torch.Tensor, temperature: torch.Tensor | float, noise: torch.Tensor, rows: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a token and its logprob for each row of `noise`. With `rows`, requests may share a row of `logits`."""
    vocab_size, width = logits.shape[-1], noise.shape[-1]
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    padded = functional.pad(logits.float() / temperature, (0, width * width - vocab_size), value=-math.inf)
    buckets = padded.view(-1, width, width)
    bucket_masses = buckets.logsumexp(-1)[rows]
    bucket = (bucket_masses + noise[:, 0]).argmax(-1)
    members = buckets[rows, bucket]
    member = (members + noise[:, 1]).argmax(-1)
    logprobs = members.gather(1, member[:, None])[:, 0] - bucket_masses.logsumexp(-1)
    # Logits that are not finite show in the logprob. The token must still be a valid input for the next pass.
    return (bucket * width + member).clamp(max=vocab_size - 1), logprobs


def _mixed(bits: torch.Tensor) -> torch.Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shifted(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shifted(bits, 31)


def _shifted(bits: torch.Tensor, count: int) -> torch.Tensor:
    """Shift right and fill with zeros. The shift in torch copies the sign bit instead."""
    return (bits >> count) & (2 ** (64 - count) - 1)
