"""Selected with `-m gpu`."""

import pytest
import torch

from rollbook.explorer.engines.torch_engine import TorchEngine
from rollbook.policy.language import LanguagePolicy
from rollbook.policy.loading import choose_device
from rollbook.policy.vocabulary import Vocabulary
from tests import tiny
from tests.model.test_engine import as_records, generate, many, sampled
from tests.model.test_scoring import gradients, reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("architecture", tiny.ON_THE_TREE)
def test_sampler_and_trainer_on_cuda_agree_with_the_plain_model_on_cpu(architecture):
    model, plain = tiny.model(architecture).to(choose_device("auto")), tiny.model(architecture)
    policy, requests = LanguagePolicy(model, Vocabulary(tiny.tokenizer())), many(temperature=0.6)
    assert (model.device.type, policy.shares_prefixes) == ("cuda", True)
    generations = generate(TorchEngine(policy), requests)
    records = as_records(requests, generations)
    ours, expected = policy.score(records).logprobs, reference(plain, records)
    torch.testing.assert_close(sampled(generations), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(gradients(model, ours), gradients(plain, expected), atol=1e-2, rtol=1e-2)


def test_a_run_on_cuda_scores_what_it_sampled(project):
    project.run("explorer.device=cuda", "trainer.device=cuda")
    assert max(project.metric("train/logprob_gap").values()) < 1e-3
