"""Models with recurrent layers, soft caps or sinks train on the prefix tree as their own forward pass would."""

import functools
import sys

import numpy as np
import pytest
import torch
import transformers

from rollbook.config.schema import LoraConfig
from rollbook.policy import architecture, head, parity
from rollbook.policy.lora import LoraAdapter
from rollbook.policy.torch_fallbacks import torch_fallback
from tests import tiny
from tests.engines.test_torch_engine import count_tokens
from tests.policy import families
from tests.policy.test_scoring import batch, gradients, reference
from tests.records import record


def long_batch():
    """Add to the usual batch a group that forks in its second 64-token chunk, and spans two blocks of queries."""
    tokens = np.random.default_rng(1).integers(1, len(tiny.TOKENS), size=260).tolist()
    responses = (tokens[70:150], tokens[70:75] + tokens[150:220], tokens[220:])
    return batch()[:10] + [record(tokens[:70], response) for response in responses]


def assert_scores_like(plain, policy, records):
    actual, expected = policy.score(records).logprobs, reference(plain, records)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(policy.module, actual), gradients(plain, expected), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_logprobs_and_gradients_equal_the_models_own_and_each_prefix_runs_once(family, checkpointing):
    policy, records = families.policy(family), long_batch()
    if checkpointing:
        policy.apply_cpu_kernels()
        policy.enable_gradient_checkpointing()
    counts = count_tokens(policy)
    assert_scores_like(families.model(family), policy, records)
    contexts = [tuple(r.tokens[: np.flatnonzero(r.action_mask)[-1]]) for r in records]
    assert counts == [len({context[: end + 1] for context in contexts for end in range(len(context))})]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_changing_one_sequence_changes_no_other(family):
    policy, (*others, last) = families.policy(family), long_batch()
    before = policy.score([*others, last]).logprobs
    after = policy.score([*others, record(last.tokens[:40], last.tokens[:39:-1])]).logprobs
    count = sum(other.action_mask.sum() for other in others)
    torch.testing.assert_close(after[:count], before[:count], atol=1e-5, rtol=1e-5)


def test_every_lora_adapter_of_a_hybrid_model_gets_its_gradient():
    models = [families.model("qwen3_5_text") for _ in range(2)]
    for model in models:
        torch.manual_seed(0)
        LoraAdapter(model, LoraConfig(rank=2), text_only=False)
    policy = families.LanguagePolicy(models[0], tiny.policy().tokenizer)
    assert policy.shares_prefixes
    assert_scores_like(models[1], policy, batch())


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_float32_never_reaches_the_kernels_of_flash_linear_attention(name, monkeypatch):
    model = tiny.model(name)
    for source in {sys.modules[type(owner).__module__] for owner in (model, tiny.model("qwen3_5"))}:
        fallback = torch_fallback(source.torch_chunk_gated_delta_rule)
        assert fallback.__code__.co_filename == source.__file__
        kernel = functools.wraps(fallback)(lambda *_, **__: pytest.fail("The kernel does not support float32."))
        monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", kernel)
    policy = families.LanguagePolicy(model, tiny.policy().tokenizer)
    assert policy.shares_prefixes and policy.score(batch()).logprobs.isfinite().all()
    assert hasattr(sys.modules[type(model).__module__].torch_chunk_gated_delta_rule, "__wrapped__")


def test_an_adapter_on_the_convolution_keeps_a_model_off_the_tree():
    model = families.model("qwen3_5_text")
    LoraAdapter(model, LoraConfig(rank=56, targets=["conv1d"]), text_only=False)
    assert "convolution" in architecture.path_of(model).obstacle


@pytest.mark.parametrize("cast", [False, True], ids=["autocast", "bfloat16 weights"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma2", "gpt_oss"])
def test_bfloat16_is_within_the_models_own_rounding(family, cast):
    policy, tokens = families.policy(family, dtype=torch.bfloat16), long_batch()[-1].tokens.tolist()
    if cast:
        policy.cast_weights()
    logprobs = policy.score([record(tokens[:30], tokens[30:])]).logprobs
    logprobs.sum().backward()
    parity.ReferenceLogprobs(families.model(family).bfloat16(), [tokens], [len(tokens) - 30]).check(logprobs.detach())


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
@torch.no_grad()
def test_the_forward_pass_that_start_up_checks_compare_with_keeps_its_caps_and_sinks(family):
    records = batch()
    torch.testing.assert_close(
        reference(families.policy(family).module, records), reference(families.model(family), records)
    )


def test_autograd_keeps_no_attention_scores():
    policy, sizes = families.policy("gemma2"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.shape) or tensor, lambda t: t):
        policy.score([record([7], [8] * 200)])
    assert max(size.numel() for size in sizes) <= 200 * 200  # one mask, and not a score for each of four heads


@pytest.mark.parametrize("name", tiny.OFF_THE_TREE)
def test_padded_batches_compute_their_logits_in_chunks(name, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 20 * len(tiny.TOKENS))
    policy, projected = tiny.policy(name), []
    policy.module.get_output_embeddings().register_forward_hook(lambda *call: projected.append(call[2][..., 0].numel()))
    counts = count_tokens(policy)
    policy.score(batch()).logprobs.sum().backward()
    assert (max(projected), len(counts)) == (20, 1)


@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES, *families.FAMILIES])
def test_the_path_is_known_without_weights(name):
    policy, plain = (
        (tiny.policy(name), tiny.model(name))
        if name in tiny.ARCHITECTURES
        else (families.policy(name), families.model(name))
    )
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(plain.config)
    assert architecture.path_of(skeleton) == policy.path
