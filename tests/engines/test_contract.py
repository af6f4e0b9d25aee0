"""What every engine must do: the torch engine, vLLM inside the explorer, and a vLLM server."""

import asyncio
import contextlib
import itertools

import numpy as np
import pytest
import torch

from rollbook.engines.base import Request
from rollbook.engines.torch.engine import TorchEngine
from rollbook.policy.state_dict import WeightLoadError, trainable_state_dict
from rollbook.sync import buckets, ipc_transport
from rollbook.sync.weights import WeightsRef
from tests import tiny
from tests.engines.rig import CONTEXT
from tests.engines.test_torch_engine import PROMPT, as_records, many, sampled
from tests.sync.broadcasting import reference, sending
from tests.sync.sharing import offered

LONG = np.random.default_rng(0).integers(6, 21, size=300).tolist()  # more than two blocks of vLLM's cache
VERSIONS = itertools.count(1)


@pytest.fixture
def policy(rig, tmp_path):
    """Return a policy with new weights, after loading them into the engine."""
    trained = rig.trained(version := next(VERSIONS))
    rig.run(rig.engine.load(tiny.published(trained.module, tmp_path / "weights", version)))
    return trained


@pytest.fixture
def endless(rig, monkeypatch):
    monkeypatch.setattr(rig.engine.tokenizer, "eos_ids", set())


def assert_agree(rig, policy, requests):
    generations = rig.generate(requests)
    expected = policy.score(as_records(requests, generations)).logprobs
    torch.testing.assert_close(sampled(generations), expected, atol=1e-3, rtol=0)
    assert {version for generation in generations for version in generation.versions} == {rig.engine.version}
    return generations


def test_it_starts_with_the_weights_on_disk_whatever_the_generation_config_says(rig):
    from rollbook.policy.loader import load_policy

    assert_agree(rig, load_policy(rig.config, torch.device("cpu")), many())


@pytest.mark.parametrize(
    "options", [{"temperature": 0.6}, {"top_k": 4}, {"top_p": 0.7, "temperature": 1.4}, {"temperature": 0}], ids=str
)
def test_the_importance_ratio_is_one_with_unchanged_weights(rig, policy, options):
    assert_agree(rig, policy, many(**options))


@pytest.mark.parametrize("options", [{"top_k": 4}, {"top_p": 0.55}, {"top_k": 7, "top_p": 0.8}], ids=str)
def test_the_engine_and_the_trainer_keep_the_same_tokens_when_logits_tie(rig, options, tmp_path):
    policy = rig.trained(version := next(VERSIONS))
    head = policy.module.get_output_embeddings().weight.data.zero_()
    tokens = torch.arange(len(head))
    head[tokens, tokens // 3] = 0.125  # Each logit is one exact product, and three tokens share it.
    rig.run(rig.engine.load(tiny.published(policy.module, tmp_path / "weights", version)))
    generations = assert_agree(rig, policy, many(**options))
    assert {token % 3 for generation in generations for token in generation.tokens} == {0, 1, 2}


def test_one_seed_repeats_and_others_differ(rig, policy):
    first, second = ([generation.tokens for generation in rig.generate(many(16, tokens=PROMPT))] for _ in range(2))
    assert first == second
    assert len(set(map(tuple, first))) > 10


def test_every_eos_id_means_stop_and_is_part_of_the_response(rig, policy):
    generations = rig.generate(many(100, temperature=2))
    stopped = [generation for generation in generations if generation.finish_reason == "stop"]
    assert {(generation.tokens[-1], generation.stop_reason) for generation in stopped} == {
        (tiny.END, "eos"),
        (tiny.OTHER_END, "eos"),
    }
    assert not {tiny.END, tiny.OTHER_END} & {token for generation in generations for token in generation.tokens[:-1]}


def test_the_token_cap_and_a_full_context_are_both_length_and_can_be_told_apart(rig, endless):
    capped, full = rig.generate([Request(tokens=[7] * (CONTEXT - 5), max_tokens=cap, seed=0) for cap in (3, 100)])
    assert (capped.finish_reason, capped.stop_reason, len(capped.tokens)) == ("length", "max_response_tokens", 3)
    assert (full.finish_reason, full.stop_reason, len(full.tokens)) == ("length", "max_model_len", 5)


@pytest.mark.parametrize(
    ("tokens", "cause"), [([7] * CONTEXT, "400 tokens"), ([7, 99], "outside the model.s vocabulary"), ([], "0 tokens")]
)
def test_a_prompt_that_cannot_be_answered_is_refused(rig, tokens, cause):
    with pytest.raises(ValueError, match=cause):
        rig.generate([Request(tokens=tokens, max_tokens=1, seed=0)])


def test_a_stop_string_that_spans_tokens_ends_the_response_at_once(rig, policy, endless):
    [free] = rig.generate(many(1, temperature=2))
    stop = rig.engine.tokenizer.decode(free.tokens[3:7])
    [stopped] = rig.generate(many(1, temperature=2, stop=["never", stop]))
    assert (stopped.tokens, stopped.finish_reason, stopped.stop_reason) == (free.tokens[:7], "stop", stop)


async def after_some_tokens(engine, request):
    running = asyncio.create_task(engine.generate(request))
    await engine.generate(many(1, max_tokens=8)[0])
    return running


def test_an_aborted_request_returns_what_it_has(rig, policy, endless):
    async def scenario(engine, request):
        running = await after_some_tokens(engine, request)
        engine.abort(request)
        return await running

    requests = many(1, max_tokens=390)
    aborted = rig.run(scenario(rig.engine, *requests))
    assert (aborted.finish_reason, aborted.stop_reason) == ("abort", "abort")
    assert 0 < len(aborted.tokens) < 390
    expected = policy.score(as_records(requests, [aborted])).logprobs
    torch.testing.assert_close(sampled([aborted]), expected, atol=1e-3, rtol=0)


def test_a_request_that_spans_a_sync_carries_on_and_each_token_names_its_version(rig, policy, endless, tmp_path):
    async def scenario(engine, request):
        running = await after_some_tokens(engine, request)
        await engine.load(tiny.published(later.module, tmp_path / "later", 1000))
        return await running

    later, before, requests = rig.trained(1000), rig.engine.version, many(1, tokens=LONG[:200], max_tokens=150)
    spanning = rig.run(scenario(rig.engine, *requests))
    assert (len(spanning.tokens), spanning.versions) == (150, sorted(spanning.versions))
    assert set(spanning.versions) == {before, 1000}
    old, new = (scorer.score(as_records(requests, [spanning])).logprobs for scorer in (policy, later))
    expected = torch.where(torch.tensor(spanning.versions) == 1000, new, old)
    torch.testing.assert_close(sampled([spanning]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", ["checkpoint", "nccl"])
def test_after_each_sync_a_long_prompt_has_the_trainers_logprobs(rig, method, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100_000)
    with sending() as sender:
        for version in itertools.islice(VERSIONS, 3):
            policy = rig.trained(version)
            sender.offer(version, trainable_state_dict(policy.module).items())
            weights = reference(sender, version)
            rig.run(
                rig.engine.load(weights if method == "nccl" else tiny.published(policy.module, tmp_path / "w", version))
            )
            assert rig.engine.version == version
            assert_agree(rig, policy, many(4, tokens=LONG, temperature=0.7))


def test_weights_arrive_through_shared_memory(rig, tmp_path):
    with contextlib.closing(ipc_transport.Exporter(tmp_path, None)) as exporter:
        policy = rig.trained(next(VERSIONS))
        rig.run(rig.engine.load(offered(exporter, tmp_path, policy.module)))
    assert_agree(rig, policy, many())


@pytest.mark.parametrize("fault", ["breaks off", "swaps tensors", "misnames a tensor"])
def test_nothing_is_sampled_from_a_broadcast_that_fails(rig, policy, endless, fault, monkeypatch, tmp_path):
    def dying_at_the_fourth_bucket(data):
        if data is sender._versions[2000].buckets[3].data:
            sender.keep([], [])
            raise RuntimeError("the trainer dies")
        return data

    async def scenario(engine):
        with pytest.raises(WeightLoadError, match="did not send" if fault == "breaks off" else "checksum"):
            await engine.load(reference(sender, 2000))
        running = asyncio.gather(*map(engine.generate, requests))
        await asyncio.wait([running], timeout=1)
        await engine.load(tiny.published(later.module, tmp_path / "later", 2001))
        return await running

    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100_000)
    later, requests = rig.trained(2000), many(2)
    with sending() as sender:
        sender.offer(2000, trainable_state_dict(later.module).items())
        if fault == "breaks off":
            monkeypatch.setattr(sender, "_on_host", dying_at_the_fourth_bucket)
        renamed = {"swaps tensors": {"k_proj": "v_proj", "v_proj": "k_proj"}, "misnames a tensor": {"norm": "morn"}}
        for bucket in sender._versions[2000].buckets if fault in renamed else ():
            for place, (name, *rest) in enumerate(bucket.layout):
                bucket.layout[place] = (".".join(renamed[fault].get(part, part) for part in name.split(".")), *rest)
        generations = rig.run(scenario(rig.engine))
    old, new = (scorer.score(as_records(requests, generations)).logprobs for scorer in (policy, later))
    assert 2000 not in {version for generation in generations for version in generation.versions}
    is_new = torch.tensor([version == 2001 for generation in generations for version in generation.versions])
    torch.testing.assert_close(sampled(generations), torch.where(is_new, new, old), atol=1e-3, rtol=0)


def test_weights_that_cannot_be_had_leave_it_serving_the_last(rig, policy, tmp_path):
    with pytest.raises(WeightLoadError, match="cannot read"):
        rig.run(rig.engine.load(WeightsRef(3000, {str(tmp_path / "missing"): 0})))
    assert_agree(rig, policy, many())


def is_asleep(rig):
    if isinstance(rig.engine, TorchEngine):
        return not rig.engine._runner.pool.layers
    if hasattr(rig.engine._backends[0], "_call"):
        return rig.run(rig.engine._backends[0]._call("is_sleeping"))["is_sleeping"]
    return rig.run(rig.engine._backends[0]._engine.is_sleeping())


def test_it_wakes_with_the_weights_that_it_slept_with_and_no_stale_cache(rig, policy, tmp_path):
    """A CPU cannot show that GPU memory is freed. tests/gpu/test_decoding.py checks that for the torch engine."""
    requests, version = many(2, tokens=LONG), rig.engine.version
    assert_agree(rig, policy, requests)  # This caches the prompt.
    assert not is_asleep(rig)
    if isinstance(rig.engine, TorchEngine):
        with torch.inference_mode():  # The allocator may hand the same memory back, so spoil it as a trainer would.
            for tensor in itertools.chain(*rig.engine._runner.pool.layers.values()):
                tensor.fill_(1e3)
    rig.run(rig.engine.sleep())
    assert is_asleep(rig)
    rig.run(rig.engine.wake())
    assert rig.engine.version == version
    assert_agree(rig, policy, requests)

    later = rig.trained(version := next(VERSIONS))
    rig.run(rig.engine.sleep())
    rig.run(rig.engine.wake())
    rig.run(rig.engine.load(tiny.published(later.module, tmp_path / "later", version)))
    assert_agree(rig, later, requests)
