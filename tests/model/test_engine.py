"""What is particular to the torch engine. tests/engines has what all engines must do."""

import asyncio

import pytest
import torch

from rollbook.explorer.engines.base import Request
from rollbook.explorer.engines.torch_engine import TorchEngine
from tests import tiny
from tests.model.test_scoring import reference
from tests.records import record

PROMPT = [1, 4, 7, 16, 8, 2, 5]


def generate(engine, requests):
    async def together():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(together())


def many(count=12, **options):
    prompts = [PROMPT, PROMPT, [*PROMPT[:3], 9, 9, 9, 9, 5], PROMPT[:4]]
    return [Request(**{"tokens": prompts[n % 4], "max_tokens": 14, "seed": n} | options) for n in range(count)]


def as_records(requests, generations):
    return [
        record(r.tokens, g.tokens, temperature=r.temperature, top_p=r.top_p, top_k=r.top_k, inputs=r.inputs)
        for r, g in zip(requests, generations, strict=True)
    ]


def sampled(generations):
    return torch.tensor([logprob for each in generations for logprob in each.logprobs])


def endless(policy):
    policy.vocabulary.eos_ids = set()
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
    alone = generate(TorchEngine(tiny.policy(), **limits), requests[::-1])[::-1]
    together = generate(TorchEngine(tiny.policy()), requests)
    assert [each.tokens for each in alone] == [each.tokens for each in together]
    torch.testing.assert_close(sampled(alone), sampled(together))
    assert len({tuple(each.tokens) for each in together}) > 30


def test_each_prefix_is_computed_once_and_finished_sequences_retire():
    policy, requests = tiny.policy(), many()
    counts, engine = count_tokens(policy), TorchEngine(policy)
    records = as_records(requests, generate(engine, requests))
    assert sum(counts) == len({tuple(r.tokens[:end]) for r in records for end in range(1, len(r.tokens))})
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


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma2_softcap"])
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


def test_a_failing_model_fails_its_requests_and_the_engine_carries_on():
    policy = tiny.policy()
    engine = TorchEngine(policy)
    broken = policy.module.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generate(engine, many())
    broken.remove()
    assert [g.tokens for g in generate(engine, many())] == [g.tokens for g in generate(TorchEngine(policy), many())]
