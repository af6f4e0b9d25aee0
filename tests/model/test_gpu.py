"""Selected with `-m gpu`. They need no extra."""

import asyncio
import contextlib

import pytest
import torch

from rollbook.engines.torch.engine import TorchEngine
from rollbook.policy import attention
from rollbook.policy.language import LanguagePolicy
from rollbook.policy.loading import choose_device
from rollbook.policy.vocabulary import Vocabulary
from rollbook.sync import broadcast
from rollbook.sync.weights import Weights
from tests import tiny
from tests.model.test_engine import as_records, generate, many, sampled
from tests.model.test_scoring import gradients, reference
from tests.project import forks

pytestmark = pytest.mark.gpu


def on_cuda(architecture="llama", **options):
    model = tiny.model(architecture).to(choose_device("cuda"))
    return LanguagePolicy(model, Vocabulary(tiny.tokenizer()), **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)], ids=str)
@pytest.mark.parametrize("architecture", tiny.ON_THE_TREE)
def test_sampler_and_trainer_on_cuda_agree_with_the_plain_model_on_cpu(architecture, dtype, tolerance):
    policy, plain, requests = on_cuda(architecture, dtype=dtype), tiny.model(architecture), many(temperature=0.6)
    assert policy.shares_prefixes
    generations = generate(TorchEngine(on_cuda(architecture, dtype=dtype)), requests)
    records = as_records(requests, generations)
    expected = reference(plain, records)
    torch.testing.assert_close(sampled(generations), expected, atol=tolerance, rtol=tolerance)
    found = gradients(policy.module, policy.score(records).logprobs)
    for name, gradient in gradients(plain, expected).items():
        assert (found[name] - gradient).norm() <= tolerance * (gradient.norm() + 1), name


@pytest.mark.parametrize("width", [8, 64, 128])
def test_attention_is_packed_in_bfloat16(width):
    assert attention.can_pack(choose_device("cuda"), torch.bfloat16, width, width)


def test_a_sleeping_engine_holds_no_memory_and_wakes_as_it_was():
    engine = TorchEngine(policy := on_cuda())
    before, held = [each.tokens for each in generate(engine, many())], torch.cuda.memory_allocated()
    asyncio.run(engine.sleep())
    assert torch.cuda.memory_allocated() <= held - sum(each.nbytes for each in policy.module.parameters())
    asyncio.run(engine.wake())
    assert [each.tokens for each in generate(engine, many())] == before


@pytest.mark.parametrize("method", ["checkpoint", "nccl"])
def test_a_run_on_one_gpu_takes_turns_and_scores_what_it_sampled(project, method):
    project.run(f"sync.method={method}")
    assert (project.run_dir / ".turn.lock").exists()
    assert 0 < max(project.metric("train/logprob_gap").values()) < 0.05


def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def _receive(address, results):
    [(_, tensor)] = Weights(1, address=address, link="a/0").read(torch.device("cuda", 1))
    results.put((str(tensor.device), tensor.tolist()))


def test_weights_go_from_one_gpu_to_another_by_nccl():
    two_gpus()
    with contextlib.closing(broadcast.Sender("127.0.0.1", torch.device("cuda", 0))) as sender:
        sender.offer(1, {"a": torch.arange(5.0)})
        forks.Process(target=_receive, args=(sender.address, results := forks.Queue()), daemon=True).start()
        assert results.get(timeout=120) == ("cuda:1", [0, 1, 2, 3, 4])


def test_a_trainer_on_two_gpus_scores_what_was_sampled_and_resumes_on_one(project):
    two_gpus()
    project.finish(*project.start_ranks(2), project.start("explore"))
    project.run("trainer.steps=6")
    assert "redoing" not in project.output()
    assert max(project.metric("train/logprob_gap").values()) < 0.05
