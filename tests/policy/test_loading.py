"""Loading and saving the checkpoints that users bring: base models, remote code, and Qwen3.5 without torchvision."""

import json
import logging

import pytest
import torch
import transformers

from rollbook.config.schema import ModelConfig
from rollbook.engines.torch.engine import TorchEngine
from rollbook.errors import ConfigError
from rollbook.policy import LanguagePolicyConfig, pretrained, vocabulary
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.state_dict import TOKEN_ROWS, copy_into, trainable_state_dict
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.sync.lora_merge import AdapterMerger
from tests import tiny
from tests.engines.test_torch_engine import as_records, generate, many, sampled
from tests.policy import checkpoints
from tests.policy.test_scoring import batch, reference
from tests.records import record


def load(folder, **settings):
    return LanguagePolicyConfig().load(ModelConfig(path=str(folder), **settings), torch.device("cpu"))


def perturb(policy):
    for parameter in policy.module.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    return policy


def assert_scores_like(policy_logprobs, model):
    torch.testing.assert_close(policy_logprobs, reference(model, batch()), atol=1e-4, rtol=0)


def test_the_prefix_tree_is_probed_without_tf32_even_if_the_environment_turns_it_on():
    model, precisions = tiny.model(), set()
    model.lm_head.register_forward_hook(lambda *_: precisions.add(torch.backends.cuda.matmul.fp32_precision))
    torch.set_float32_matmul_precision("high")  # TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 does the same.
    try:
        LanguagePolicy(model, ChatTokenizer(tiny.tokenizer()))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert precisions == {"ieee"}


@pytest.mark.parametrize("lora", [None, {"rank": 2}, {"rank": 2, "merge": False}])
def test_the_saved_model_stops_on_the_trained_eos_and_keeps_its_other_settings(tmp_path, lora):
    base = checkpoints.save(tiny.model(), tmp_path / "base")
    # transformers loads a temperature without `do_sample`, but refuses to save it.
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.OTHER_END, "temperature": 0.6}))
    load(base, lora=lora).save(tmp_path / "saved")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "saved")
    assert (saved.eos_token_id, saved.temperature) == ([tiny.OTHER_END, tiny.END], 0.6)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_mixed"])  # tied, untied and scaled embeddings
def test_lora_learns_a_closing_token_that_the_base_model_never_trained(tmp_path, architecture):
    base = checkpoints.save(checkpoints.with_untrained_end(tiny.model(architecture)), tmp_path / "base")
    policy, closing = load(base, lora={"rank": 2}), [record([1, 4, 7], [tiny.END])]
    optimizer = torch.optim.Adam([weight for weight in policy.module.parameters() if weight.requires_grad], 0.05)
    for _ in range(10):
        optimizer.zero_grad()
        (-policy.score(closing).logprobs.sum()).backward()
        optimizer.step()
    assert policy.score(closing).logprobs.exp() > 0.9  # Its twin would take half of the probability.
    logprobs = policy.score(batch()).logprobs
    policy.save(tmp_path / "saved")
    for folder in ("saved", "saved/adapter"):
        assert_scores_like(logprobs, checkpoints.load_as_a_user(base, tmp_path / folder))


def test_lora_trains_no_token_rows_of_a_chat_model(tiny_model):
    assert all(".lora_" in name for name in trainable_state_dict(load(tiny_model, lora={}).module))


@pytest.mark.parametrize("case", ["told apart", "twin of another EOS", "untrained token after the EOS"])
def test_a_chat_model_that_can_stop_has_no_untrained_tokens(case):
    model, template = tiny.model("qwen3"), tiny.TEMPLATE
    head = model.lm_head.weight.data
    if case == "told apart":
        head[0] *= 300
        head[tiny.END] = head[0] + 5 * head[tiny.END]
        assert torch.cosine_similarity(head[0], head[tiny.END], 0) > vocabulary.UNTRAINED_SIMILARITY
    elif case == "twin of another EOS":
        head[tiny.END] = head[tiny.OTHER_END]
    else:
        head[tiny.BOS], template = head[0], template.replace("<|end|>", "<|end|><s>")
    tokenizer = ChatTokenizer(tiny.tokenizer(template), model.generation_config)
    assert vocabulary.untrained_template_tokens(model, tokenizer) == []


@pytest.mark.slow
def test_a_real_models_unused_tokens_are_told_from_its_chat_tokens():
    policy = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert vocabulary.untrained_template_tokens(policy.module, policy.tokenizer) == []
    hf_tokenizer = policy.tokenizer.hf_tokenizer
    template = hf_tokenizer.chat_template.replace("<|im_end|>", hf_tokenizer.decode([5]))
    tokenizer = ChatTokenizer(hf_tokenizer, chat_template=template)
    assert vocabulary.untrained_template_tokens(policy.module, tokenizer) == [5]


def test_a_stored_adapter_without_token_rows_still_loads(tmp_path):
    base = checkpoints.save(checkpoints.with_untrained_end(tiny.model()), tmp_path)
    weights = trainable_state_dict(perturb(load(base, lora={})).module)
    stored, module = {name: weights[name] for name in weights if TOKEN_ROWS not in name}, load(base, lora={}).module
    copy_into(module, stored)
    assert len(stored) < len(weights) and all(module.state_dict()[name].equal(stored[name]) for name in stored)


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        *((name, "all-linear") for name in ("llama", "gpt2", "qwen3_moe", "qwen3_5_moe", "glm4_moe", "gpt_oss")),
        ("qwen3", ["embed_tokens", "q_proj"]),
    ],
)
def test_the_weights_that_vllm_merges_score_like_the_adapter(tmp_path, architecture, targets):
    model = checkpoints.with_untrained_end(tiny.model(architecture))
    policy = perturb(load(checkpoints.save(model, tmp_path), lora={"rank": 2, "alpha": 3, "targets": targets}))
    merger = AdapterMerger(model, scale=1.5, dtype=torch.float32)
    for name, tensor in trainable_state_dict(policy.module).items():
        merger.take(name, tensor.detach())
    for name, weight in model.named_parameters():
        weight.data = merger.merge(name, weight.data, weight.device)
    merger.check_all_merged()
    assert_scores_like(policy.score(batch()).logprobs, model)


def test_a_token_beyond_the_embeddings_is_named_at_once(tmp_path, caplog):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|new|>"], special_tokens=True)
    folder = checkpoints.save(tiny.model(), tmp_path, tokenizer)
    message = f"'<|new|>' (id {len(tiny.TOKENS)}), but the model has only {len(tiny.TOKENS)} embeddings"
    with caplog.at_level(logging.WARNING):
        pretrained.load_tokenizer(ModelConfig(path=str(folder)))  # Gemma 3 1B has such a token, and never uses it.
    assert message in caplog.text
    with pytest.raises(ConfigError, match="resize_token_embeddings") as refusal:
        load(folder, chat_template=tiny.TEMPLATE.replace("<s>", "<|new|>"))
    assert message in str(refusal.value)


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_a_quantized_checkpoint_trains_and_is_saved_unquantized(tmp_path, method):
    policy = load(checkpoints.save_quantized(tmp_path / "base", method))
    logprobs = policy.score(batch()).logprobs
    logprobs.sum().backward()
    quantized = next(weight for name, weight in policy.module.named_parameters() if "down_proj" in name)
    assert quantized.unique().tolist() == [0.125] and quantized.grad.any()
    policy.save(tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()
    assert_scores_like(logprobs, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))


def test_other_quantized_checkpoints_are_refused(tmp_path):
    checkpoints.save_quantized(tmp_path, "awq")
    for loader in (pretrained.load_skeleton, lambda settings: load(settings.path)):
        with pytest.raises(ConfigError, match="is quantized with awq"):
            loader(ModelConfig(path=str(tmp_path)))


def test_remote_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, marker = checkpoints.save_with_remote_code(tmp_path / "base"), tmp_path / "imported"
    with (folder / "custom.py").open("a") as code:
        code.write(f"open({str(marker)!r}, 'w').close()\n")
    for loader in (pretrained.load_tokenizer, pretrained.load_skeleton, lambda settings: load(settings.path)):
        with pytest.raises(ConfigError, match=r"set model\.trust_remote_code"):
            loader(ModelConfig(path=str(folder)))
    assert not marker.exists()
    skeleton = pretrained.load_skeleton(ModelConfig(path=str(folder), trust_remote_code=True))
    load(folder, trust_remote_code=True).save(tmp_path / "saved")
    saved = load(tmp_path / "saved", trust_remote_code=True)
    assert type(skeleton).__name__ == type(saved.module).__name__ == "CustomModel"


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_qwen3_5_trains_on_text_without_its_processor_and_is_saved_whole(tmp_path, lora):
    base = checkpoints.save_qwen3_5(tmp_path / "base")
    policy = perturb(load(base, lora=lora))
    assert policy.tokenizer.processor is None
    skeleton = pretrained.load_skeleton(ModelConfig(path=str(base), lora=lora))
    assert trainable_state_dict(skeleton).keys() == trainable_state_dict(policy.module).keys()
    logprobs = policy.score(batch()).logprobs
    policy.save(tmp_path / "saved")
    assert {file.name for file in base.iterdir()} <= {file.name for file in (tmp_path / "saved").iterdir()}
    assert_scores_like(logprobs, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    before, after = map(transformers.AutoModelForImageTextToText.from_pretrained, (base, tmp_path / "saved"))
    assert_scores_like(logprobs, after)
    torch.testing.assert_close(after.model.visual.state_dict(), before.model.visual.state_dict())


def test_trained_token_rows_reach_the_engine(tmp_path):
    base = checkpoints.save(checkpoints.with_untrained_end(tiny.model()), tmp_path)
    trained, served = perturb(load(base, lora={"rank": 2})), load(base, lora={"rank": 2})
    engine, requests = TorchEngine(served), many()
    copy_into(served.module, trainable_state_dict(trained.module))
    generations = generate(engine, requests)
    expected = trained.score(as_records(requests, generations)).logprobs
    torch.testing.assert_close(sampled(generations), expected, atol=1e-4, rtol=0)
