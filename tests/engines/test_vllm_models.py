"""Models that need care where vLLM is installed."""

import shutil
from importlib import resources

import pytest
import torch
import transformers

from rollbook.config.schema import ModelConfig
from rollbook.policy.pretrained import load_tokenizer
from tests import tiny
from tests.engines.rig import ARGUMENTS, SIZES, Rig, config_for
from tests.engines.test_contract import assert_agree
from tests.engines.test_torch_engine import many
from tests.policy import checkpoints

pytestmark = pytest.mark.vllm


def test_the_default_lora_targets_of_a_base_model_with_experts_reach_vllm(tmp_path):
    config = tiny.config("qwen3_moe")
    config.update(SIZES | {"initializer_range": 0.04, "moe_intermediate_size": 64})
    torch.manual_seed(0)
    model = checkpoints.with_untrained_end(transformers.AutoModelForCausalLM.from_config(config))
    engine = {"name": "vllm", "arguments": ARGUMENTS}
    with Rig(config_for(checkpoints.save(model, tmp_path / "base"), engine, lora={"rank": 4})) as rig:
        for version in (1, 2):
            policy = rig.trained(version)
            rig.run(rig.engine.load(tiny.published(policy.module, tmp_path / "weights", version)))
            assert_agree(rig, policy, many())


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_mistral_keeps_its_chat_template_beside_mistral_common(tmp_path, has_tokenizer_json):
    transformers.MistralConfig(vocab_size=2**17).save_pretrained(tmp_path)
    shutil.copyfile(resources.files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    if has_tokenizer_json:
        tiny.tokenizer().save_pretrained(tmp_path)
    tokenizer, _ = load_tokenizer(ModelConfig(path=str(tmp_path)))
    prompt = tokenizer.decode(tokenizer.encode_prompt(tokenizer.render([{"role": "user", "content": "12"}])))
    assert prompt == ("<s><|user|>12<|end|><|assistant|>" if has_tokenizer_json else "<s>[INST]12[/INST]")
