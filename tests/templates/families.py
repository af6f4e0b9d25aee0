"""Every real chat template that the `trl` package ships, on a byte-level tokenizer with the family's special tokens."""

# ruff: noqa: RUF001  (DeepSeek writes its markers with full-width bars.)

import functools
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollbook.policy.tokenizer import ChatTokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

# A family's stop tokens, by the beginning of its name. The first is the tokenizer's EOS token.
STOP_TOKENS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma4|diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    "phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
_SPECIAL_TOKEN = re.compile(
    r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|(?:start|end)_of_\w+)>"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def stop_tokens(name):
    return next(tokens for prefix, tokens in STOP_TOKENS.items() if re.match(prefix, name))


@functools.cache
def chat_tokenizer(name, **chat_template_kwargs):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    stops = stop_tokens(name)
    backend.add_special_tokens(sorted({"<s>", *stops, *_SPECIAL_TOKEN.findall(source(name))}))
    hf_tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source(name), bos_token="<s>", eos_token=stops[0]
    )
    generation_config = SimpleNamespace(eos_token_id=hf_tokenizer.convert_tokens_to_ids(stops))
    return ChatTokenizer(hf_tokenizer, generation_config, chat_template_kwargs=chat_template_kwargs)
