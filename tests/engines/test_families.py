"""The torch engine on models with recurrent layers, soft caps or sinks, and on models that need padded batches."""

import asyncio
import random

import pytest
import torch

from rollbook.engines.base import Request, SequenceState
from rollbook.engines.torch import padded
from rollbook.engines.torch.engine import TorchEngine
from rollbook.engines.torch.runner import ModelRunner
from rollbook.engines.torch.scheduler import CACHE_SHARE, Limits, Scheduler, Sizing
from rollbook.engines.torch.sequence import Sequence
from rollbook.policy import devices
from tests import tiny
from tests.engines.test_torch_engine import as_records, count_tokens, endless, generate, many, sampled
from tests.policy import families
from tests.policy.test_scoring import reference

HYBRID = "qwen3_5_text"
LONG_PROMPT = random.Random(0).choices(range(4, 20), k=70)


def assert_sampled_from(model, requests, generations):
    with torch.no_grad():
        expected = reference(model, as_records(requests, generations))
    torch.testing.assert_close(sampled(generations), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_batch_takes_one_pass_for_each_token_and_has_the_models_own_logprobs(family):
    policy, requests = endless(families.policy(family)), many(16, max_tokens=9) + many(2, tokens=LONG_PROMPT)
    counts = count_tokens(policy)
    generations = generate(TorchEngine(policy), requests)
    assert_sampled_from(families.model(family), requests, generations)
    records = as_records(requests, generations)
    prefixes = {tuple(record.tokens[:end]) for record in records for end in range(1, len(record.tokens))}
    assert (len(counts), sum(counts)) == (14, len(prefixes))


@pytest.mark.parametrize("family", [HYBRID, "gemma2", "gpt_oss"])
def test_paged_decoding_is_never_tried(family, monkeypatch):
    monkeypatch.setattr("rollbook.engines.torch.bursts.BurstDecoder.__init__", None)
    monkeypatch.setattr("rollbook.policy.cuda.checks.TRIAL_LENGTH", 16)
    policy, requests = families.policy(family), many(2, max_tokens=3)
    assert_sampled_from(families.model(family), requests, generate(TorchEngine(policy, use_bursts=True), requests))
    assert policy.shares_prefixes


@pytest.mark.parametrize(
    "limits", [Limits(1, 1000, 7), Limits(8, 60, None), Limits(4, 1000, 3), Limits(8, 150, 16)], ids=str
)
def test_states_stay_right_as_requests_arrive_fork_continue_and_are_preempted(limits, monkeypatch):
    monkeypatch.setattr("rollbook.engines.torch.scheduler.LOOKAHEAD", 0)
    policy, rng = endless(families.policy(HYBRID)), random.Random(1)
    scheduler, runner, sequences = Scheduler(limits, keeps_states=True), ModelRunner(policy), []
    while len(sequences) < 24 or scheduler.running or scheduler.waiting:
        for _ in range(rng.randrange(3) * (len(sequences) < 24)):
            earlier = rng.choice(sequences).tokens if sequences else LONG_PROMPT[:20]
            prompt = earlier[: rng.choice([len(earlier), rng.randint(1, len(earlier))])]
            prompt += rng.choices(range(4, 20), k=rng.choice([0, 2, 12]))
            request = Request(tokens=prompt, max_tokens=rng.randint(1, 14), seed=rng.randrange(2))
            sequences.append(Sequence(SequenceState(request, policy, policy.vocab_size), policy))
            scheduler.waiting.append(sequences[-1])
        if batch := scheduler.schedule():
            scheduler.commit(batch, runner.run(batch), version=0)
    responses = [sequence.response for sequence in sequences]
    assert_sampled_from(families.model(HYBRID), [response.request for response in responses], responses)
    assert len(runner.states.layers[0].memory) <= 2 * limits.max_batch
    assert scheduler.preemptions or limits.cache_tokens != 60


def test_a_state_is_reused_by_the_next_turn_and_at_a_fork_that_was_seen_before():
    policy = endless(families.policy(HYBRID))
    counts, engine = count_tokens(policy), TorchEngine(policy)
    (first,) = generate(engine, many(1, tokens=LONG_PROMPT, max_tokens=3))
    counts.clear()
    prompts = [[*LONG_PROMPT, *first.tokens, 4, 7], [*LONG_PROMPT[:50], 20, 7], [*LONG_PROMPT[:50], 1, 7]]
    requests = [Request(tokens=prompt, max_tokens=1, seed=0) for prompt in prompts]
    assert_sampled_from(families.model(HYBRID), requests, [generate(engine, [request])[0] for request in requests])
    assert counts == [3, 52, 2]


def test_no_state_survives_a_sync_or_a_sleep_in_mid_response(tmp_path):
    old, new = families.model(HYBRID), families.model(HYBRID, seed=1)

    async def scenario(engine, long, short):
        running = asyncio.create_task(engine.generate(long))
        await engine.generate(short)
        await engine.load(tiny.published(new, tmp_path / "weights", 3))
        after = await engine.generate(short)
        await engine.sleep()
        await engine.wake()
        return await running, after

    requests = many(1, max_tokens=20) + many(1, max_tokens=4)
    spanning, after = asyncio.run(scenario(TorchEngine(endless(families.policy(HYBRID))), *requests))
    assert (set(spanning.versions), set(after.versions)) == ({0, 3}, {3})
    records, is_new = as_records(requests, [spanning, after]), torch.tensor(spanning.versions + after.versions) == 3
    expected = torch.where(is_new, reference(new, records), reference(old, records))
    torch.testing.assert_close(sampled([spanning, after]), expected, atol=1e-4, rtol=1e-4)


def test_the_engines_limits_count_the_states_that_it_really_holds():
    policy = families.policy(HYBRID, {"linear_key_head_dim": 64})
    limits = Sizing(concurrency=1000).limits_within(policy, available := 2_000_000)
    engine = TorchEngine(policy, Sizing(limits.max_batch, limits.cache_tokens))
    generate(engine, many(limits.max_batch, max_tokens=2))
    state_bytes = sum(tensor.nbytes for state in engine._runner.states.layers.values() for tensor in state)
    slot_bytes = sum(pool[0].nbytes for pools in engine._runner.pool.layers.values() for pool in pools)
    assert state_bytes == 2 * limits.max_batch * devices.state_bytes_per_sequence(policy.module.config, 4)
    assert state_bytes + limits.cache_tokens * slot_bytes == pytest.approx(CACHE_SHARE * available, abs=slot_bytes)
    assert 1 < limits.max_batch < 100


@pytest.mark.parametrize("name", ["gemma4", "gpt_oss", "qwen3_5_moe"])
def test_a_gpus_cache_is_sized_by_each_layers_own_heads(name):
    policy = tiny.policy(name)
    engine = TorchEngine(policy)
    generate(engine, many(1, max_tokens=1))
    slot_bytes = sum(pool[0].nbytes for pools in engine._runner.pool.layers.values() for pool in pools)
    assert devices.kv_bytes_per_token(policy.module.config, 4) == slot_bytes
    assert Sizing().limits_within(policy, 10**8).cache_tokens > 10**5


@pytest.mark.parametrize("name", tiny.OFF_THE_TREE)
def test_padded_batches_take_one_pass_for_each_token_and_prefill_a_prompt_once(name):
    policy = endless(tiny.policy(name))
    engine, counts = TorchEngine(policy), count_tokens(policy)
    generate(engine, many(8, max_tokens=4))
    # Mamba fails the check of left padding, so each of the three prompt lengths has its own batch.
    assert counts == ([7, 8, 4, *[4, 2, 2] * 3] if name == "mamba" else [3 * 8, 8, 8, 8])


@pytest.mark.parametrize(("may_pad", "prefill_tokens"), [(True, 4096), (True, 20), (False, 4096)])
def test_padded_batches_stay_right_as_requests_come_and_go(may_pad, prefill_tokens, monkeypatch):
    monkeypatch.setattr(padded, "_ignores_left_padding", lambda _: may_pad)
    monkeypatch.setattr(padded, "PREFILL_TOKENS", prefill_tokens)
    requests = many(16)
    generations = generate(TorchEngine(tiny.policy("lfm2_convolution"), Sizing(max_batch=6)), requests)
    assert_sampled_from(tiny.model("lfm2_convolution"), requests, generations)
