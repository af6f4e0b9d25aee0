"""Tiny random vision-language models of real architectures, each with its real processor."""

import torch
import transformers

from rollbook.config.schema import ModelConfig
from rollbook.policy import LanguagePolicyConfig
from tests import tiny
from tests.explorer import stage

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'video' %}VIDEO{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOWER = tiny.SIZES | {"image_size": 16, "patch_size": 4, "initializer_range": 0.1}


def _template(image, video=""):
    return TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)


def _smol(kind):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = {
        "fake_image_token": "<fake_token_around_image>",
        "image_token": "<image>",
        "global_image_token": "<global-img>",
    }
    tokenizer = stage.tokenizer(*tiles, "<video>", "<end_of_utterance>", **marks)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}  # so that images are split in tiles
    parts = {"image_processor": getattr(transformers, f"{kind}ImageProcessor")(**sizes), "tokenizer": tokenizer}
    if kind == "SmolVLM":
        parts["video_processor"] = transformers.SmolVLMVideoProcessor(**sizes)
    processor = getattr(transformers, f"{kind}Processor")(**parts, image_seq_len=4)
    text = stage.text_config(tokenizer) | {"model_type": "llama"}
    options = {"image_token_id": tokenizer.image_token_id, "pad_token_id": 0, "scale_factor": 2}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=TOWER, **options)
    return config, processor, _template("<image>", "<video>")


def _gemma():
    tokenizer = stage.tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    config = transformers.Gemma3Config(
        text_config=stage.text_config(tokenizer), vision_config=TOWER, mm_tokens_per_image=4, **ids
    )
    return config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=4), _template("<boi>")


def _qwen(kind):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer = stage.tokenizer(*(f"<|{name}|>" for name in names.values()))
    ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 256}}
    videos = transformers.Qwen3VLVideoProcessor if kind == "Qwen3VL" else transformers.Qwen2VLVideoProcessor
    processor = getattr(transformers, f"{kind}Processor")(
        transformers.Qwen2VLImageProcessor(**sizes), tokenizer, videos(**sizes)
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    tower |= {"patch_size": 4, "initializer_range": 0.1}
    tower |= (
        {"deepstack_visual_indexes": [0]} if kind == "Qwen3VL" else {"fullatt_block_indexes": [1], "window_size": 16}
    )
    text = stage.text_config(tokenizer) | {"rope_parameters": rope}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=tower, **ids)
    return (
        config,
        processor,
        _template(*(f"<|vision_start|><|{media}_pad|><|vision_end|>" for media in ("image", "video"))),
    )


MAKERS = {
    "idefics3": lambda: _smol("Idefics3"),
    "gemma3": _gemma,
    "smolvlm2": lambda: _smol("SmolVLM"),
    "qwen2.5-vl": lambda: _qwen("Qwen2_5_VL"),
    "qwen3-vl": lambda: _qwen("Qwen3VL"),
}
# Gemma 3 attends bidirectionally within an image, and Qwen3-VL feeds images to later layers too.
OFF_THE_TREE = ("gemma3", "qwen3-vl")


def save(name, folder):
    torch.manual_seed(0)
    config, processor, template = MAKERS[name]()
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():  # Some start as zeros, which would hide the image.
        if parameter.dim() > 1 and not parameter.any():
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    processor.chat_template = template
    processor.save_pretrained(folder)
    return folder


def load(folder, **options):
    template = (folder / "chat_template.jinja").read_text()  # Or SmolVLM2's processor would use its own for video.
    return LanguagePolicyConfig(**options).load(
        ModelConfig(path=str(folder), chat_template=template), torch.device("cpu")
    )
