"""Images and videos get from a prompt or a tool to the trainer's gradient."""

import asyncio
import functools
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from rollbook import Task, media
from rollbook.buffer import write
from rollbook.config.schema import ModelConfig
from rollbook.engines.base import Request
from rollbook.engines.torch.engine import TorchEngine
from rollbook.errors import ConfigError
from rollbook.policy import LanguagePolicyConfig
from tests import tiny
from tests.explorer import stage
from tests.explorer.workflows.test_tools import call
from tests.policy import tiny_vlm
from tests.policy.test_scoring import gradients
from tests.records import column

HERE = "tests.policy.test_vision"
WITH_VIDEO = [pytest.param(name, marks=pytest.mark.torchvision) for name in ("qwen2.5-vl", "qwen3-vl", "smolvlm2")]
MODELS = ["idefics3", "gemma3", *WITH_VIDEO]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: tiny_vlm.save(name, tmp_path_factory.mktemp("vlm")))


def pixels(seed, *shape):
    return np.random.default_rng(seed).integers(1, 256, size=(*shape, 3), dtype=np.uint8)


def image(seed, height=24, width=40):
    return {"type": "image", "image": Image.fromarray(pixels(seed, height, width))}


def video(seed):
    return {"type": "video", "video": pixels(seed, 4, 16, 24), "fps": 0.5}


def text(words):
    return {"type": "text", "text": words}


def ask(policy, *parts, size=2, script=("so", "and so")):
    return stage.records("single_turn", script, Task(id="t", prompt=list(parts)), size, policy)


def look(seed: int, moving: bool = False) -> list:
    return ["Here:", video(seed) if moving else pixels(seed, 16, 32)]


def hf_logprobs(folder, model, conversations):
    """Return the last responses' logprobs and all token ids, using only the stock processor and the stock model."""
    processor, scores, all_ids = transformers.AutoProcessor.from_pretrained(folder), [], []
    for messages, record in conversations:
        parts = [part for message in messages for part in message["content"]]
        media_kwargs = {"images": [[p["image"] for p in parts if p["type"] == "image"]]}
        media_kwargs = media_kwargs if media_kwargs["images"][0] else {}
        if clips := [part["video"] for part in parts if part["type"] == "video"]:
            metadata = {"total_num_frames": 4, "fps": 0.5, "duration": 8, "frames_indices": [0, 1, 2, 3]}
            media_kwargs |= {"videos": [clips], "video_metadata": [metadata] * len(clips), "do_sample_frames": False}
        options = {"chat_template": processor.chat_template, "add_generation_prompt": True}
        whole = processor.apply_chat_template(messages, **options) + record.response + stage.END
        inputs = processor(text=[whole], add_special_tokens=False, return_tensors="pt", **media_kwargs)
        logits = model(**inputs).logits[0]
        image_token_id = model.config.image_token_id
        logits[:, [image_token_id, getattr(model.config, "video_token_id", image_token_id)]] = -1e9
        trained = np.flatnonzero(record.action_mask)
        scores.append(logits.log_softmax(-1)[trained - 1, inputs["input_ids"][0, trained]])
        all_ids.append(inputs["input_ids"][0].tolist())
    return torch.cat(scores), all_ids


def check_against_the_stock_model(folder, policy, prompts):
    conversations = [
        ([{"role": "user", "content": parts}], record) for parts in prompts for record in ask(policy, *parts)
    ]
    records = [record for _, record in conversations]
    plain = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
    expected, ids = hf_logprobs(folder, plain, conversations)
    assert [record.tokens.tolist() for record in records] == ids
    assert stage.gap(policy, records) < 1e-4
    torch.testing.assert_close(actual := policy.score(records).logprobs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(policy.module, actual), gradients(plain, expected), atol=1e-3, rtol=1e-3)
    return records


@pytest.mark.parametrize("name", MODELS)
def test_images_and_text_in_one_batch_score_as_the_stock_model_scores_them(folder_of, name):
    policy = tiny_vlm.load(folder_of(name))
    prompts = [[image(0), text("a?")], [image(1), text("a?")], [text("a?")], [text("b"), image(0), image(2, 40, 16)]]
    records = check_against_the_stock_model(folder_of(name), policy, prompts)
    assert policy.shares_prefixes == (name not in tiny_vlm.OFF_THE_TREE)
    assert records[0].tokens.tolist() == records[2].tokens.tolist()
    assert np.abs(records[0].logprobs - records[2].logprobs).max() > 1e-3


@pytest.mark.parametrize("name", WITH_VIDEO)
def test_video_scores_as_the_stock_model_scores_it(folder_of, name):
    prompts = [[video(0), text("a?")], [text("a?")], [text("b"), video(1), text("c"), video(0)], [image(0), text("a?")]]
    if name != "smolvlm2":  # Its processor takes either images or videos in one prompt.
        prompts.append([video(2), image(1), text("d")])
    check_against_the_stock_model(folder_of(name), tiny_vlm.load(folder_of(name)), prompts)


@pytest.mark.parametrize("name", MODELS)
def test_what_tools_return_is_seen_and_extends_the_sampled_ids(folder_of, name):
    policy, moving = tiny_vlm.load(folder_of(name)), name not in ("idefics3", "gemma3")
    script = [call("look", seed=5), call("look", seed=6, moving=moving), "so"]
    task = Task(prompt=[{"role": "user", "content": [image(0), text("a?")]}])
    first, second, third = turns = stage.records(
        {"name": "tool_agent", "tools": [f"{HERE}:look"]}, script, task, on=policy
    )
    assert [len(media.from_inputs(r.inputs)) for r in turns] == [1, 2, 3]
    assert np.array_equal(third.inputs["image/1"], pixels(5, 16, 32))
    assert third.tokens[: len(second.tokens)].tolist() == second.tokens.tolist()
    assert (first.prompt, second.prompt) == ("<image>a?", "Here:<image>")
    assert stage.gap(policy, turns) < 1e-4


def test_a_groups_members_share_one_run_of_the_vision_tower(folder_of):
    policy, runs = tiny_vlm.load(folder_of("idefics3"), freeze_vision=True), []
    policy.module.model.vision_model.register_forward_hook(lambda *_: runs.append(None))
    records = ask(policy, image(0), text("a?"), size=8, script=lambda _: "so")
    policy.score(records).logprobs.sum().backward()
    assert len(runs) == 2
    assert {name.split(".")[1] for name, weight in policy.module.named_parameters() if weight.grad is not None} == {
        "text_model",
        "weight",
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_generation_carries_on_over_a_sync_and_no_image_stays_cached(folder_of, name, tmp_path):
    policy, later = tiny_vlm.load(folder_of(name)), tiny_vlm.load(folder_of(name))
    [asked] = ask(policy, image(0), text("a?"), size=1)
    for parameter in later.module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    weights = tiny.published(later.module, tmp_path / "1", 1)
    prompt = asked.tokens[~asked.action_mask].tolist()

    async def run():
        engine = stage.Prompted(policy, ["a" * 60])
        generating = asyncio.create_task(
            engine.generate(Request(tokens=prompt, inputs=asked.inputs, max_tokens=40, seed=0))
        )
        while not (running := engine._scheduler.running) or len(running[0].response.tokens) < 3:
            await asyncio.sleep(0)
        await engine.load(weights)
        return await generating

    generation = asyncio.run(run())
    after = np.array([False] * len(prompt) + [version == 1 for version in generation.versions])
    arrays = {
        "tokens": prompt + generation.tokens,
        "logprobs": [0] * len(prompt) + generation.logprobs,
        "token_versions": None,
    }
    assert 0 < after.sum() < 40
    assert stage.gap(later, [asked.replace(action_mask=after, **arrays)]) < 1e-4


def test_a_placeholder_is_never_sampled(folder_of):
    policy = tiny_vlm.load(folder_of("idefics3"))
    [asked] = ask(policy, text("a?"), size=1)
    [placeholder] = policy.vision.processor.placeholders
    policy.module.lm_head.weight.data.zero_()

    async def run():
        engine = TorchEngine(policy)
        requests = (Request(tokens=asked.tokens[:5].tolist(), max_tokens=30, seed=seed) for seed in range(100))
        return await asyncio.gather(*map(engine.generate, requests))

    sampled = {token for generation in asyncio.run(run()) for token in generation.tokens}
    assert set(range(policy.vocab_size)) - sampled == {placeholder}


def test_an_image_that_does_not_fit_is_not_truncated(folder_of):
    policy = tiny_vlm.load(folder_of("idefics3"))
    [whole] = ask(policy, image(0), size=1)
    task = Task(prompt=[image(0)])
    [truncated] = stage.records("single_turn", ["so"], task, on=policy, model={"max_prompt_tokens": 12})
    assert (truncated.truncate_status, truncated.tokens.tolist()) == (
        "prompt_truncated",
        whole.tokens[~whole.action_mask].tolist(),
    )


def test_tokens_and_media_that_do_not_belong_together_are_refused(folder_of):
    policy = tiny_vlm.load(folder_of("idefics3"))
    [seen] = ask(policy, image(0), size=1)
    wrong = [{}, {"image/0": pixels(0, 40, 8)}, {**seen.inputs, "image/1": pixels(0, 8, 8)}, {"image/0": np.zeros(3)}]
    assert {policy.validate_record(seen.replace(inputs=inputs)) for inputs in wrong} == {"inputs_do_not_match"}
    assert stage.policy().validate_record(seen.replace(tokens=seen.tokens % 9)) == "inputs_do_not_match"
    assert (
        "spells a marker" in stage.play("single_turn", ["so"], Task(prompt="an <image>"), on=policy).failures[0].error
    )


@pytest.mark.parametrize("name", ["idefics3", WITH_VIDEO[0]])
def test_a_run_trains_on_a_file_of_images_and_plain_questions(project, folder_of, name):
    image(0)["image"].save(project.folder / "a.png")
    rows = [
        {"images": ["a.png"]},
        {},
        {"question": "<image> or <image>?", "images": ["a.png", {"image": "a.png", "max_pixels": 300}]},
    ]
    project.write_tasks(rows)
    settings = [
        f"model.path={folder_of(name)}",
        "model.max_model_len=999",
        "trainer.groups_per_step=3",
        "trainer.steps=2",
    ]
    project.run(*settings, "explorer.stop=" + json.dumps(list("abcdefghijklmnopqrstuvwxyz")), "tasks.eval_path=null")
    assert [len(batch) for batch in project.batches()] == [3, 3]
    assert max(project.metric("train/logprob_gap").values()) < 1e-4 < min(project.metric("train/grad_norm").values())
    assert column(project, "SELECT count(*) FROM media") == [2]
    assert transformers.AutoProcessor.from_pretrained(project.run_dir / "model").chat_template


def describe() -> list:
    return ["an <image>:", pixels(1, 16, 16)]


def test_smolvlms_shipped_template_shows_tools_their_images_and_their_text(folder_of):
    model = ModelConfig(path=str(folder_of("idefics3")), chat_template="configs/tools_smolvlm.jinja")
    policy = LanguagePolicyConfig().load(model, torch.device("cpu"))
    workflow = {"name": "tool_agent", "tools": [f"{HERE}:describe"]}
    turns = stage.records(workflow, lambda seen: "so" if "Tool:" in seen else call("describe"), on=policy)
    assert list(turns[1].inputs) == ["image/0"] and stage.gap(policy, turns) < 1e-4
    with pytest.raises(ConfigError, match="Did you mean 'do_image_splitting'"):
        LanguagePolicyConfig(processor={"do_image_spliting": False}).load(model, torch.device("cpu"))
    assert (
        LanguagePolicyConfig(processor={"do_image_splitting": False}).load(model, torch.device("cpu")).shares_prefixes
    )


def test_a_groups_image_counts_once_and_a_group_that_is_too_large_fails_alone(folder_of, monkeypatch):
    policy, task = tiny_vlm.load(folder_of("idefics3")), Task(prompt=[image(0, 200, 200)])
    monkeypatch.setattr(write, "MAX_GROUP_BYTES", 200_000)
    assert len({id(r.inputs["image/0"]) for r in stage.records("single_turn", ["so"], task, 4, policy)}) == 1
    monkeypatch.setattr(write, "MAX_GROUP_BYTES", 100_000)
    rollout = stage.play("single_turn", ["so"], task, 4, policy)
    assert "max_pixels" in rollout.failures[0].error
    assert {(r.response, r.finish_reason, r.reward) for r in rollout.group.experiences} == {("so", "error", None)}
