"""Folders of tiny models, laid out like the checkpoints that users bring."""

import json

import peft
import safetensors.torch
import torch
import transformers

from tests import tiny

REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM


class CustomConfig(LlamaConfig):
    model_type = "custom"


class CustomModel(LlamaForCausalLM):
    config_class = CustomConfig
"""


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def load_as_a_user(base, folder):
    if (folder / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_untrained_end(model):
    """Give the closing token the output row of an unused token, as pre-training leaves it."""
    head = model.get_output_embeddings().weight.data
    head[tiny.END] = head[0]
    return model


def save_quantized(folder, method):
    """Save a model whose quantized weights all stand for 0.125: gpt-oss's experts in MXFP4, or Qwen3's MLPs in FP8."""
    model = tiny.model("gpt_oss" if method == "mxfp4" else "qwen3")
    model.config.quantization_config = {"quant_method": method}
    if method == "fp8":
        model.config.quantization_config["weight_block_size"] = [32, 32]
    save(model, folder)
    tensors = {}
    for name, weight in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks = (len(weight), weight.shape[2], weight.shape[1] // 32)
            tensors[f"{name}_blocks"] = torch.full((*blocks, 16), 0x22, dtype=torch.uint8)  # two ones in a byte
            tensors[f"{name}_scales"] = torch.full(blocks, 127 - 3, dtype=torch.uint8)
        elif name.endswith("mlp.down_proj.weight"):
            tensors[name] = torch.ones_like(weight).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in weight.shape], 0.125)
        else:
            tensors[name] = weight
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_with_remote_code(folder, model=None):
    config_file = save(model or tiny.model(), folder) / "config.json"
    classes = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}
    config = json.loads(config_file.read_text()) | {"model_type": "custom", "auto_map": classes}
    config_file.write_text(json.dumps(config))
    (folder / "custom.py").write_text(REMOTE_CODE)
    return folder


def save_qwen3_5(folder, **text_sizes):
    """Save a Qwen3.5 with its vision tower, and with the files of a processor that needs torchvision."""
    text = tiny.config("qwen3_5").to_dict() | text_sizes
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
    tower |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower)
    save(transformers.Qwen3_5ForConditionalGeneration(config), folder)
    for name, settings in {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / name).write_text(json.dumps(settings | {"processor_class": "Qwen3VLProcessor"}))
    return folder
