"""The torch engine on a GPU, with real kernels and real CUDA graphs, against the plain model on a CPU."""

import asyncio
import logging

import pytest
import torch

from rollbook.engines.torch.engine import TorchEngine
from rollbook.engines.torch.scheduler import Sizing
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.cuda import paged_attention
from rollbook.policy.tokenizer import ChatTokenizer
from tests import tiny
from tests.engines.test_torch_engine import as_records, endless, generate, many, sampled
from tests.policy.test_paged_kernels import SHAPES, assert_kernel_agrees
from tests.policy.test_scoring import reference

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)


def on_cuda(architecture="llama", **options):
    torch.compiler.reset()  # One process would otherwise reach the limit on a function's variants.
    return LanguagePolicy(tiny.model(architecture).to(CUDA), ChatTokenizer(tiny.tokenizer()), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kernels_store_and_attend_as_written_out(shape, dtype):
    for lengths, window in [([5000, 0, 1], paged_attention.NO_WINDOW), (list(range(300)), 70)]:
        assert_kernel_agrees(shape, lengths, window, dtype, CUDA)


@pytest.mark.parametrize(("dtype", "mean_gap"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)], ids=str)
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gemma3_mixed"])
def test_graphs_and_compiled_layers_give_the_plain_models_logprobs(architecture, dtype, mean_gap, caplog):
    with caplog.at_level(logging.INFO, "rollbook"):
        engine = TorchEngine(endless(on_cuda(architecture, dtype=dtype)))
    assert "Decoding uses CUDA graphs and compiled layers." in caplog.text
    requests = many(40, temperature=0.6, max_tokens=70)
    generations = generate(engine, requests)
    expected = reference(tiny.model(architecture), as_records(requests, generations))
    assert (sampled(generations) - expected).abs().mean() < mean_gap


def test_a_gpu_samples_the_cpus_tokens_with_any_filter_and_under_preemption():
    kinds = [{}, {"top_k": 4}, {"top_p": 0.7}, {"temperature": 0}, {"stop": ["12"]}]
    requests = [request for kind in kinds for request in many(8, max_tokens=60, **kind)]
    engine = TorchEngine(endless(on_cuda()), Sizing(cache_tokens=1000))
    on_gpu, on_cpu = generate(engine, requests), generate(TorchEngine(endless(tiny.policy())), requests)
    assert [generation.tokens for generation in on_gpu] == [generation.tokens for generation in on_cpu]
    assert engine.take_metrics()["preemptions"] > 0


def test_a_sleeping_engine_frees_its_cache_and_wakes_to_new_weights_with_the_same_graphs(tmp_path):
    async def hand_over():
        held = torch.cuda.memory_allocated() - sum(p.nbytes for pools in pool.layers.values() for p in pools)
        await engine.sleep()
        assert torch.cuda.memory_allocated() <= held
        others_memory = [torch.full((2**18,), torch.nan, device=CUDA) for _ in range(16)]  # It takes the pool's place.
        await engine.wake()
        await engine.load(tiny.published(new, tmp_path / "weights", 1))
        return others_memory

    engine, new, requests = TorchEngine(endless(on_cuda())), tiny.model(seed=1), many()
    generate(engine, requests)
    pool, graphs = engine._runner.pool, dict(engine._runner._bursts._passes)
    others_memory = asyncio.run(hand_over())
    generations = generate(engine, requests)
    assert engine._runner._bursts._passes == graphs
    assert all(tensor.isnan().all() for tensor in others_memory)
    torch.testing.assert_close(
        sampled(generations), reference(new, as_records(requests, generations)), atol=1e-3, rtol=0
    )
