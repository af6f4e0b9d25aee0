"""Tests of the torch engine alone. test_contract.py has what all engines must do."""

import asyncio

import pytest
import torch

from rollbook.engines.base import Request
from rollbook.engines.torch.engine import TorchEngine
from rollbook.engines.torch.scheduler import Sizing
from rollbook.errors import EngineLost
from tests import tiny
from tests.policy.test_scoring import reference
from tests.records import record

PROMPT = [1, 4, 7, 16, 8, 2, 5]


def generate(engine, requests):
    async def together():
        generations = asyncio.gather(*map(engine.generate, requests))
        # A lost engine answers no request, so its error must end the wait.
        return await next(asyncio.as_completed([generations, engine.watch()]))

    return asyncio.run(together())


def many(count=12, **options):
    prompts = [PROMPT, PROMPT, [*PROMPT[:3], 9, 9, 9, 9, 5], PROMPT[:4]]
    return [Request(**{"tokens": prompts[n % 4], "max_tokens": 14, "seed": n} | options) for n in range(count)]


def as_records(requests, generations):
    return [
        record(
            request.tokens,
            generation.tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            inputs=request.inputs,
        )
        for request, generation in zip(requests, generations, strict=True)
    ]


def sampled(generations):
    return torch.tensor([logprob for generation in generations for logprob in generation.logprobs])


def endless(policy):
    policy.tokenizer.eos_ids = set()
    return policy


def count_tokens(policy):
    counts = []
    policy.module.get_input_embeddings().register_forward_hook(lambda _, x, __: counts.append(x[0].numel()))
    return counts


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_equal_the_plain_models_whatever_its_generation_config_says(architecture):
    requests = many(temperature=0.6)
    generations = generate(TorchEngine(tiny.policy(architecture)), requests)
    expected = reference(tiny.model(architecture), as_records(requests, generations))
    torch.testing.assert_close(sampled(generations), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "limits", [{"max_batch": 1}, {"max_batch": 5}, {"cache_tokens": 8}, {"cache_tokens": 60}], ids=str
)
def test_what_is_sampled_depends_on_the_seed_and_not_on_the_batch_or_the_cache(limits):
    requests = many(40)
    alone = generate(TorchEngine(tiny.policy(), Sizing(**limits)), requests[::-1])[::-1]
    together = generate(TorchEngine(tiny.policy()), requests)
    assert [generation.tokens for generation in alone] == [generation.tokens for generation in together]
    torch.testing.assert_close(sampled(alone), sampled(together))
    assert len({tuple(generation.tokens) for generation in together}) > 30


def test_each_prefix_is_computed_once_and_finished_sequences_retire():
    policy, requests = tiny.policy(), many()
    counts, engine = count_tokens(policy), TorchEngine(policy)
    records = as_records(requests, generate(engine, requests))
    assert sum(counts) == len(
        {tuple(record.tokens[:end]) for record in records for end in range(1, len(record.tokens))}
    )
    counts.clear()
    generate(engine, [Request(tokens=[*records[0].tokens, 4, 7, 5], max_tokens=1, seed=0)])
    assert counts == [4]  # the next turn starts where the last one ended


def test_a_late_request_joins_the_batch_and_an_aborted_one_returns_what_it_has():
    async def scenario(engine, long):
        running = asyncio.create_task(engine.generate(long))
        await engine.generate(many(1, max_tokens=2)[0])
        await engine.generate(many(1, max_tokens=2)[0])
        engine.abort(long)
        return await running

    aborted = asyncio.run(scenario(TorchEngine(endless(tiny.policy())), many(1, max_tokens=900)[0]))
    assert aborted.finish_reason == "abort"
    assert 4 <= len(aborted.tokens) < 10


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "cohere_logit_scale"])
def test_a_sync_mid_request_leaves_no_cache_and_each_token_names_its_version(architecture, tmp_path):
    old, new, path = tiny.model(architecture), tiny.model(architecture, seed=1), tmp_path / "weights"
    weights = tiny.published(new, path, 3)

    async def scenario(engine, long, short):
        running = asyncio.create_task(engine.generate(long))
        await engine.generate(short)
        await engine.load(weights)
        return await running, await engine.generate(short)

    requests = many(1, max_tokens=30) + many(1, max_tokens=5)
    spanning, after = asyncio.run(scenario(TorchEngine(endless(tiny.policy(architecture))), *requests))
    assert spanning.versions == sorted(spanning.versions)
    assert (set(spanning.versions), set(after.versions)) == ({0, 3}, {3})
    records = as_records(requests, [spanning, after])
    is_new = torch.tensor(spanning.versions + after.versions) == 3
    expected = torch.where(is_new, reference(new, records), reference(old, records))
    torch.testing.assert_close(sampled([spanning, after]), expected, atol=1e-4, rtol=1e-4)


def test_an_error_in_the_model_loses_the_engine_and_fails_no_request():
    async def scenario(engine):
        running = asyncio.create_task(engine.generate(many(1)[0]))
        with pytest.raises(EngineLost, match="ZeroDivisionError"):
            await engine.watch()
        await asyncio.sleep(0.05)
        return running.done()

    policy = tiny.policy()
    policy.module.model.norm.register_forward_hook(lambda *_: 1 / 0)
    assert not asyncio.run(scenario(TorchEngine(policy)))


def test_logits_that_are_not_finite_are_never_sampled_from():
    async def scenario(engine):
        running = asyncio.create_task(engine.generate(many(1)[0]))
        with pytest.raises(EngineLost, match="logits are not finite"):
            await engine.watch()
        engine.abort(next(iter(engine._pending)))
        return await running

    policy = tiny.policy()
    policy.module.model.norm.weight.data[0] = torch.nan
    assert asyncio.run(scenario(TorchEngine(policy))).tokens == []


def out_of_memory_above(policy, tokens):
    def check(_, inputs):
        if inputs[0].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    policy.module.get_input_embeddings().register_forward_pre_hook(check)
    return policy


@pytest.mark.parametrize(("tokens", "prompt"), [(9, PROMPT[:2]), (150, [7, 8, 9] * 200)], ids=["batch", "prefill"])
def test_an_engine_out_of_memory_preempts_and_samples_the_same_tokens(tokens, prompt, caplog):
    requests = many(30, tokens=prompt, max_tokens=6)
    engine = TorchEngine(out_of_memory_above(tiny.policy(), tokens))
    squeezed, free = generate(engine, requests), generate(TorchEngine(tiny.policy()), requests)
    assert [generation.tokens for generation in squeezed] == [generation.tokens for generation in free]
    assert engine.take_metrics()["preemptions"] > 0
    assert "ran out of memory" in caplog.text


def test_an_engine_that_cannot_fit_one_token_is_lost():
    async def scenario(engine):
        running = asyncio.gather(*map(engine.generate, many(4)))
        with pytest.raises(EngineLost, match="out of memory"):
            await engine.watch()
        running.cancel()

    asyncio.run(scenario(TorchEngine(out_of_memory_above(tiny.policy(), 0))))


def test_sequences_are_admitted_by_the_slots_that_they_use_and_not_by_their_token_limit():
    policy = tiny.policy()
    counts, engine = count_tokens(policy), TorchEngine(policy, Sizing(cache_tokens=1000))
    generations = generate(engine, many(40, max_tokens=900, temperature=2))  # One such limit would fill the cache.
    assert len(counts) == max(len(generation.tokens) for generation in generations)
    assert engine.take_metrics()["tokens"] == sum(len(generation.tokens) for generation in generations)
