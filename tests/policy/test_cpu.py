"""The CPU's fast paths agree with the model's own forward and backward passes, with oneDNN and with BLAS."""

import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch

from rollbook.config.schema import LoraConfig
from rollbook.engines.torch.engine import TorchEngine
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.cpu import matmul
from rollbook.policy.lora import LoraAdapter
from tests import tiny
from tests.engines.test_torch_engine import as_records, generate, many, sampled
from tests.policy.test_scoring import batch, gradients, reference


@pytest.fixture(autouse=True, params=[False, True], ids=["avx2", "avx512"])
def instructions(request, monkeypatch):
    monkeypatch.setattr(matmul, "_HAS_AVX512", request.param)


def assert_same_gradients(policy, plain):
    actual, expected = policy.score(batch()).logprobs, reference(plain, batch())
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(gradients(policy.module, actual), gradients(plain, expected), atol=1e-3, rtol=1e-3)


def test_matmuls_of_any_shape_and_layout():
    torch.manual_seed(0)
    for count, outputs, inputs in itertools.product((0, 1, 7), (1, 2, 40), (1, 3, 16)):
        weights = torch.randn(outputs, inputs), torch.randn(inputs, outputs).T, torch.randn(outputs, inputs + 2)[:, 2:]
        rows = torch.randn(count, inputs), torch.randn(inputs, count).T, torch.randn(1, 1).expand(count, inputs)
        for weight, left in itertools.product(weights, rows):
            torch.testing.assert_close(matmul.linear(left[None], weight)[0], left @ weight.T)
            if count:
                torch.testing.assert_close(matmul.linear_transposed(weight, left.T), weight @ left.T)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_training_has_the_models_own_gradients(architecture):
    policy = tiny.policy(architecture)
    policy.apply_cpu_kernels()
    assert "forward" in vars(policy.module.get_output_embeddings())
    assert_same_gradients(policy, tiny.model(architecture))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "up_proj"], ["embed_tokens", "lm_head"]])
def test_adapters_on_frozen_layers_have_the_models_own_gradients(targets, checkpointing):
    policy, plain = tiny.policy("qwen3"), tiny.model("qwen3")
    for model in (policy.module, plain):
        torch.manual_seed(0)
        LoraAdapter(model, LoraConfig(rank=1, alpha=1, targets=targets), text_only=False)
        for parameter in model.parameters():
            parameter.data += 0.1 * parameter.requires_grad
    if checkpointing:
        policy.enable_gradient_checkpointing()
    policy.apply_cpu_kernels()
    assert_same_gradients(policy, plain)


def test_training_keeps_fewer_activations():
    def saved_bytes(policy):
        sizes = {}

        def record_size(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            policy.score(batch())
        return sum(sizes.values())

    lean = tiny.policy()
    lean.apply_cpu_kernels()
    assert saved_bytes(lean) < 0.85 * saved_bytes(tiny.policy())


@pytest.mark.parametrize("architecture", tiny.ON_THE_TREE)
def test_decoding_has_the_models_own_logprobs(architecture):
    policy, records = tiny.policy(architecture), batch()[:4]
    policy.prepare_for_inference()
    with torch.inference_mode():
        actual, expected = policy.score(records).logprobs, reference(tiny.model(architecture), records)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("instructions", [False], indirect=True)  # The subprocess ignores the fixture.
def test_a_run_of_ever_new_shapes_keeps_few_kernels():
    """oneDNN logs each cache miss. The first shape's kernel must have been evicted when that shape comes again."""
    program = """if True:
        import torch
        from rollbook.policy.cpu import matmul
        for count in [*range(2, 100), 2]:
            matmul.linear(torch.ones(count, 8), torch.ones(64, 8))
    """
    env = os.environ | {"ONEDNN_VERBOSE": "profile_create"}
    log = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True).stdout
    assert log.count("create:cache_miss") == 99


def test_adapters_on_untied_embeddings_sample_as_they_score():
    model = tiny.model("qwen3")
    adapter = LoraAdapter(model, LoraConfig(rank=2, targets=["embed_tokens"]), text_only=False)
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    plain, requests = copy.deepcopy(model), many()
    policy = LanguagePolicy(model, tiny.policy().tokenizer, adapter=adapter)
    generations = generate(TorchEngine(policy), requests)
    assert policy.shares_prefixes
    torch.testing.assert_close(sampled(generations), reference(plain, as_records(requests, generations)))
