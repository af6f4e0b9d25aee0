"""Decoding in bursts, as on a GPU, against the plain model. test_paged_kernels.py has the Triton kernels themselves."""

import asyncio
import logging
import operator

import numpy as np
import pytest
import torch

from rollbook.config.schema import LoraConfig
from rollbook.engines.base import Request
from rollbook.engines.torch import bursts, sampler
from rollbook.engines.torch.engine import TorchEngine
from rollbook.engines.torch.scheduler import Limits, Sizing
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.cuda import paged_attention
from rollbook.policy.lora import LoraAdapter
from rollbook.policy.sampling import SamplingParams
from tests import tiny
from tests.engines.test_torch_engine import PROMPT, as_records, count_tokens, endless, generate, many, sampled
from tests.policy import without_gpu
from tests.policy.test_scoring import reference


@pytest.fixture
def paged():
    with without_gpu.gpu_paths():
        yield


def in_bursts(policy, **limits):
    engine = TorchEngine(policy, Sizing(**limits), use_bursts=True)
    assert engine._runner._bursts, "the start-up check turned the bursts down"
    return engine


def assert_same_samples(generations, expected):
    outcome = operator.attrgetter("tokens", "finish_reason", "stop_reason")
    assert list(map(outcome, generations)) == list(map(outcome, expected))
    torch.testing.assert_close(sampled(generations), sampled(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", tiny.ON_THE_TREE)
def test_logprobs_equal_the_plain_models(paged, architecture):
    requests = many(temperature=0.6, max_tokens=bursts.STEPS + 4)
    generations = generate(in_bursts(endless(tiny.policy(architecture)), max_batch=12), requests)
    expected = reference(tiny.model(architecture), as_records(requests, generations))
    torch.testing.assert_close(sampled(generations), expected, atol=1e-4, rtol=1e-4)


def test_every_kind_of_request_samples_what_it_would_one_token_at_a_time(paged):
    kinds = [{"top_k": 4}, {"top_p": 0.7, "temperature": 1.4}, {"temperature": 0}, {"stop": ["1", "go 2"]}]
    kinds += [{"max_tokens": 1}, {"max_tokens": 17}, {"tokens": [7] * 1020}]  # The last one fills the context.
    requests = [request for kind in kinds for request in many(4, **{"max_tokens": 40} | kind)]
    generations = generate(in_bursts(tiny.policy("gpt2")), requests)
    assert_same_samples(generations, generate(TorchEngine(tiny.policy("gpt2")), requests))
    assert {"1", "eos", "max_response_tokens", "max_model_len"} <= {
        generation.stop_reason for generation in generations
    }


@pytest.mark.parametrize("limits", [Limits(5, 9999), Limits(8, 8), Limits(8, 200), Limits(8, 9999, 3)], ids=str)
def test_preemption_and_chunked_prefill_change_no_sample(paged, limits):
    requests, engine = many(8, max_tokens=36), in_bursts(endless(tiny.policy()), max_batch=8)
    engine._resize(limits)
    assert_same_samples(generate(engine, requests), generate(TorchEngine(endless(tiny.policy())), requests))
    assert (engine.take_metrics()["preemptions"] > 0) == (limits.cache_tokens == 200)
    assert engine._scheduler.cache.in_use == 0


def test_each_members_next_turn_reuses_its_response_and_nothing_beyond_its_end(paged):
    policy, requests = tiny.policy(), many(24, tokens=PROMPT, temperature=0.3, max_tokens=30)
    engine = in_bursts(policy)
    records = as_records(requests, generate(engine, requests))
    prefixes = {tuple(record.tokens[:end]) for record in records for end in range(1, len(record.tokens))}
    assert len(engine._scheduler.cache._children) == len(prefixes)
    counts, turns = count_tokens(policy), sorted({(*record.tokens.tolist(), 4, 7, 5) for record in records})
    requests = [Request(tokens=list(turn), max_tokens=1, seed=0) for turn in turns]
    generations = generate(engine, requests)
    assert counts == [len({turn[:end] for turn in turns for end in range(1, len(turn) + 1)} - prefixes)]
    expected = reference(tiny.model(), as_records(requests, generations))
    torch.testing.assert_close(sampled(generations), expected, atol=1e-4, rtol=1e-4)


def test_captured_passes_outlive_a_sync_a_sleep_and_a_growing_pool(tmp_path):
    async def scenario(engine, requests):
        running = asyncio.gather(*map(engine.generate, requests[:3]))
        await engine.generate(many(1, max_tokens=3)[0])
        await engine.load(tiny.published(new, tmp_path / "weights", 3))
        spanning = await running
        await engine.sleep()
        assert not engine._runner.pool.layers
        await engine.wake()
        return [*spanning, *await asyncio.gather(*map(engine.generate, requests[3:]))]

    old, new = tiny.model("qwen3"), tiny.model("qwen3", seed=1)
    long_prompts = np.random.default_rng(0).integers(6, 21, size=(3, 680)).tolist()
    requests = many(3, max_tokens=50) + [Request(tokens=prompt, max_tokens=40, seed=0) for prompt in long_prompts]
    with without_gpu.gpu_paths("CUDA graphs"):
        engine = in_bursts(endless(tiny.policy("qwen3")), max_batch=8)
        captured = dict(engine._runner._bursts._passes)
        generations = asyncio.run(scenario(engine, requests))
    assert engine._runner._bursts._passes == captured
    is_new = torch.tensor([version == 3 for generation in generations for version in generation.versions])
    assert set(generations[0].versions) == {0, 3}
    records = as_records(requests, generations)
    expected = torch.where(is_new, reference(new, records), reference(old, records))
    torch.testing.assert_close(sampled(generations), expected, atol=1e-4, rtol=1e-4)


def with_adapters():
    model = tiny.model("qwen2")
    adapter = LoraAdapter(model, LoraConfig(rank=2), text_only=False)
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    return LanguagePolicy(model, tiny.policy().tokenizer, adapter=adapter, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("make_policy", "backend"),
    [
        pytest.param(lambda: tiny.policy("qwen3", dtype=torch.bfloat16), "aot_eager", id="qwen3"),
        pytest.param(with_adapters, "aot_eager", id="lora", marks=pytest.mark.slow),
        pytest.param(
            lambda: tiny.policy("qwen2", dtype=torch.bfloat16), "inductor", id="inductor", marks=pytest.mark.slow
        ),
    ],
)
def test_one_compilation_without_a_graph_break_serves_every_layer_and_batch_size(make_policy, backend):
    with without_gpu.gpu_paths("compiled layers", backend):
        torch._dynamo.utils.counters.clear()
        engine = in_bursts(make_policy(), max_batch=32)  # As many rows as the hidden size.
        for count, options in [(3, {}), (32, {"top_k": 3}), (9, {"temperature": 0.5})]:
            generate(engine, many(count, max_tokens=4, **options))
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # The layer, and the sampler.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_kernel_that_misses_one_key_is_turned_down_and_the_plain_path_serves(paged, dtype, caplog):
    def without_the_first_key(query, key, value, layer, addresses, starts, lengths, *options):
        shortened = (lengths - 1).clamp(min=0)
        return without_gpu.plain_paged_attention(query, key, value, layer, addresses, starts + 1, shortened, *options)

    paged_attention.paged_attention.register_kernel("cpu", without_the_first_key)
    engine = TorchEngine(tiny.policy(dtype=dtype), use_bursts=True)
    assert "its logprobs are off by" in caplog.text
    assert "Decoding takes the plain path" in caplog.text
    assert_same_samples(generate(engine, many()), generate(TorchEngine(tiny.policy(dtype=dtype)), many()))


def test_a_kernel_that_is_wrong_only_for_large_batches_is_turned_down(paged, caplog):
    def wrong_when_large(query, *arguments):
        return without_gpu.plain_paged_attention(query * (1 if len(query) <= 8 else 0), *arguments)

    paged_attention.paged_attention.register_kernel("cpu", wrong_when_large)
    assert TorchEngine(tiny.policy(), use_bursts=True)._runner._bursts is None
    assert "its logprobs are off by" in caplog.text


def test_a_compiler_that_fails_leaves_the_graphs_without_it(caplog):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    with without_gpu.gpu_paths(None, no_compiler), caplog.at_level(logging.INFO, "rollbook"):
        in_bursts(tiny.policy(), max_batch=8)
    assert "Decoding with CUDA graphs and compiled layers is off" in caplog.text
    assert "Failed to find C compiler" in caplog.text
    assert "Decoding uses CUDA graphs." in caplog.text


def test_a_compiled_sampler_that_ignores_its_noise_is_noticed(paged):
    decoder = bursts.BurstDecoder(tiny.policy(), 32, use_graphs=False, use_compiler=False)
    assert decoder.check_sampler(32, SamplingParams(top_k=9))
    decoder._draw = lambda logits, temperature, noise: sampler.draw(logits, temperature, 0 * noise)
    assert not decoder.check_sampler(32, SamplingParams(top_k=9))


def test_the_cache_of_a_large_gpu_admits_a_whole_step_of_gsm8k():
    policy = tiny.policy(dtype=torch.bfloat16)
    policy.vocab_size = 151_936
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "head_dim": 128}  # Qwen2.5-1.5B
    policy.module.config.update(shape | {"num_attention_heads": 12, "num_key_value_heads": 2})
    limits = Sizing(concurrency=256).limits_within(policy, 45 * 10**9)
    assert (limits.max_batch, limits.prefill_tokens) == (256, 8192)
    assert 256 * 1024 < limits.cache_tokens < 45e9 / (28 * 2 * 2 * 128 * 2)
    assert Sizing(7, 99).limits_within(policy, 45 * 10**9) == Limits(7, 99, 8192)
