import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rollbook.policy.distribution import Sampling, sample, score

LOGITS = torch.randn(1, 23, generator=torch.Generator().manual_seed(0)) * 1.5


def transformers_logprobs(sampling):
    logits = TemperatureLogitsWarper(sampling.temperature)(None, LOGITS)
    logits = TopKLogitsWarper(sampling.top_k or 23)(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits).log_softmax(-1)[0]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.6), Sampling(top_k=5), Sampling(1.3, 0.8, 12)], ids=str)
def test_samples_and_their_logprobs_follow_the_distribution(sampling):
    count, expected = 20_000, transformers_logprobs(sampling)
    drawn = sample(LOGITS, [0] * count, [sampling] * count, [np.random.default_rng(0)] * count)
    tokens, logprobs = (torch.tensor(values) for values in zip(*drawn, strict=True))
    assert (torch.bincount(tokens, minlength=23) / count - expected.exp()).abs().max() < 0.012
    torch.testing.assert_close(logprobs, expected[tokens])
    torch.testing.assert_close(score(LOGITS, torch.zeros_like(tokens), tokens, sampling), expected[tokens])


def test_a_token_that_left_the_top_k_still_has_a_finite_score_and_gradient():
    logits = LOGITS.clone().requires_grad_()
    worst = score(logits, torch.tensor([0]), LOGITS.argmin()[None], Sampling(top_k=2))
    worst.backward()
    kept = torch.cat([LOGITS[0].topk(2).values, LOGITS.min()[None]])
    torch.testing.assert_close(worst[0], kept.log_softmax(0)[2])
    assert logits.grad.isfinite().all()


def test_temperature_zero_takes_the_likeliest_token():
    assert sample(LOGITS, [0], [Sampling(0.0)], [np.random.default_rng(0)]) == [(int(LOGITS.argmax()), 0.0)]
