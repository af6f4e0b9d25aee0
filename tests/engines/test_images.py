"""Images on vLLM, against the trainer."""

import contextlib

import numpy as np
import pytest
import torch
import transformers

from rollbook import media
from rollbook.engines.base import Request
from rollbook.explorer import token_history
from rollbook.policy.vision import media_io
from tests import tiny
from tests.engines import rig as rigs
from tests.engines.test_contract import assert_agree
from tests.policy import tiny_vlm

pytestmark = pytest.mark.vllm


def save_model(folder):
    config, processor, processor.chat_template = tiny_vlm.MAKERS["idefics3"]()
    config.text_config.update(rigs.SIZES)
    config.vision_config.update({"hidden_size": 64, "num_attention_heads": 2})
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def image_request(tokenizer, *sizes):
    images = [np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
    message = media_io.load_media(
        {"role": "user", "content": [part for image in images for part in (image, "What?")] or "?"}
    )
    prompt = token_history.build(tokenizer, [message], [], None)
    return Request(tokens=prompt.tokens, inputs=media.to_inputs(prompt.media), max_tokens=12, seed=0, temperature=0.7)


@pytest.mark.parametrize("form", ["vllm", "server"])
def test_images_have_the_trainers_logprobs_and_no_cache_of_them_survives_a_sync(form, tmp_path):
    model = save_model(tmp_path / "model")
    engine = {"name": "vllm", "arguments": rigs.ARGUMENTS | {"limit_mm_per_prompt": {"image": 2}}}
    with contextlib.ExitStack() as stack:
        if form == "server":
            limit = "--limit-mm-per-prompt.image=2"
            running = stack.enter_context(rigs.server(rigs.config_for(model, "vllm"), tmp_path / "log", limit))
            engine = {"name": "vllm", "url": running.url}
        rig = stack.enter_context(rigs.Rig(rigs.config_for(model, engine)))
        requests = [image_request(rig.engine.tokenizer, *sizes) for sizes in ([(16, 16)], [(32, 20), (16, 32)], [])]
        with pytest.raises(ValueError, match="At most 2 image"):  # the task's fault, and not the engine's
            rig.generate([image_request(rig.engine.tokenizer, (16, 16), (16, 32), (32, 16))])
        for version in (1, 2):
            policy = rig.trained(version)
            rig.run(rig.engine.load(tiny.published(policy.module, tmp_path / "weights", version)))
            assert_agree(rig, policy, requests)
