import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rollbook.engines.torch import sampler
from rollbook.policy.sampling import SamplingParams, kept_tokens, mask_unsampleable, token_logprobs

CPU = torch.device("cpu")
LOGITS = torch.randn(1, 23, generator=torch.Generator().manual_seed(0)) * 1.5
TIED = torch.tensor([[1.0, 3.0, 2.0, 3.0, 2.0, 2.0, 0.0]])


def transformers_logprobs(sampling):
    logits = TemperatureLogitsWarper(sampling.temperature)(None, LOGITS)
    logits = TopKLogitsWarper(sampling.top_k or 23)(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits).log_softmax(-1)[0]


def sample(logits, sampling, seeds, steps=1):
    noise = sampler.gumbel_noise(seeds, [0] * len(seeds), steps, logits.shape[-1], CPU).flatten(0, 1)
    rows = torch.zeros(len(noise), dtype=torch.int64)
    return sampler.draw(mask_unsampleable(logits, sampling), sampling.temperature or 1.0, noise, rows)


@pytest.mark.parametrize(("seeds", "steps"), [(20_000, 1), (1, 20_000)], ids=["across_seeds", "across_positions"])
@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(0.6), SamplingParams(top_k=5), SamplingParams(1.3, 0.8, 12)], ids=str
)
def test_samples_and_their_logprobs_follow_the_distribution(sampling, seeds, steps):
    expected = transformers_logprobs(sampling)
    tokens, logprobs = sample(LOGITS, sampling, range(seeds), steps)
    assert (torch.bincount(tokens, minlength=23) / len(tokens) - expected.exp()).abs().max() < 0.012
    torch.testing.assert_close(logprobs, expected[tokens])
    torch.testing.assert_close(token_logprobs(LOGITS, torch.zeros_like(tokens), tokens, sampling), expected[tokens])


def test_the_noise_is_splitmix64_in_unbounded_integers():
    def mixed(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    seed, position = 2**64 - 5, 7
    counters = range(position * 10 + 1, position * 10 + 11)  # A vocabulary of 23 has 5 buckets of 5.
    bits = [mixed((mixed(seed) + counter * 0x9E3779B97F4A7C15) % 2**64) for counter in counters]
    expected = -np.log(-np.log([((value >> 12) + 0.5) / 2**52 for value in bits]))
    np.testing.assert_allclose(sampler.gumbel_noise([3, seed], [0, 5], 3, 23, CPU)[2, 1].flatten(), expected, rtol=1e-6)


def test_a_token_that_left_the_top_k_still_has_a_finite_score_and_gradient():
    logits = LOGITS.clone().requires_grad_()
    worst = token_logprobs(logits, torch.tensor([0]), LOGITS.argmin()[None], SamplingParams(top_k=2))
    worst.backward()
    kept = torch.cat([LOGITS[0].topk(2).values, LOGITS.min()[None]])
    torch.testing.assert_close(worst[0], kept.log_softmax(0)[2])
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        (SamplingParams(top_k=1), [1, 3]),
        (SamplingParams(top_k=3), [1, 2, 3, 4, 5]),
        (SamplingParams(top_p=0.1), [1, 3]),
        (SamplingParams(top_p=0.65), [1, 2, 3, 4, 5]),
        (SamplingParams(0.0), [1]),
    ],
    ids=str,
)
def test_the_sampler_and_the_trainer_keep_the_same_tied_tokens(sampling, kept):
    tokens, logprobs = sample(TIED.bfloat16(), sampling, range(500))
    assert sorted(set(tokens.tolist())) == kept == kept_tokens(TIED, sampling)[0].nonzero()[:, 0].tolist()
    torch.testing.assert_close(token_logprobs(TIED.bfloat16(), torch.zeros_like(tokens), tokens, sampling), logprobs)


def test_logits_that_are_not_finite_give_a_valid_token_and_show_in_the_logprob():
    tokens, logprobs = sample(torch.full((1, 23), torch.nan), SamplingParams(), range(50))
    assert tokens.max() < 23
    assert logprobs.isnan().all()
