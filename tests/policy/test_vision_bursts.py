"""Decoding in bursts after images, whose position ids need not count up by one."""

import pytest

from rollbook.engines.base import Request
from rollbook.engines.torch.scheduler import Limits
from tests.engines.test_bursts import in_bursts
from tests.engines.test_torch_engine import as_records, endless, generate, sampled
from tests.policy import tiny_vlm, without_gpu
from tests.policy.test_vision import ask, folder_of, image, text  # noqa: F401


@pytest.mark.parametrize("name", ["idefics3", pytest.param("qwen2.5-vl", marks=pytest.mark.torchvision)])
def test_bursts_after_images_have_the_trainers_logprobs(folder_of, name):  # noqa: F811
    trainer = tiny_vlm.load(folder_of(name))
    prompts = [[image(0), text("a?")], [text("b?")], [image(1, 60, 60), text("or"), image(0)]]
    asked = [ask(tiny_vlm.load(folder_of(name)), *parts, size=1)[0] for parts in prompts]
    requests = [
        Request(tokens=record.tokens[~record.action_mask].tolist(), inputs=record.inputs, max_tokens=20, seed=0)
        for record in asked
    ]
    with without_gpu.gpu_paths("CUDA graphs"):
        engine = in_bursts(endless(tiny_vlm.load(folder_of(name))), max_batch=8)
        engine._resize(Limits(8, 9999, prefill_tokens=7))  # Chunks end inside the images.
        generations = generate(engine, requests)
    expected = trainer.score(as_records(requests, generations)).logprobs
    assert (sampled(generations) - expected).abs().max() < 1e-4
