"""Tiny random models of real architectures, and a tokenizer of 21 tokens so that responses often end by chance."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.state_dict import trainable_state_dict, write_tensors
from rollbook.policy.tokenizer import ChatTokenizer
from rollbook.sync.weights import WeightsRef

SPECIAL = ["<unk>", "<s>", "<|end|>", "</s>", "<|user|>", "<|assistant|>"]
TOKENS = [*SPECIAL, *"0123456789+ go", "go"]
BOS, END, OTHER_END = 1, 2, 3
TEMPLATE = (
    "<s>{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ON_THE_TREE = {
    "llama": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", GROUPED),
    "olmo_in_place": ("olmo", SIZES | {"clip_qkv": 0.3}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "mistral_sliding": ("mistral", GROUPED | {"sliding_window": 5}),
    "gemma3_mixed": ("gemma3_text", WINDOWED),
}
WITHOUT_PAGING = {"gemma2_softcap": ("gemma2", GROUPED)}  # on the tree, but never with paged or packed attention
OFF_THE_TREE = {
    "cohere_logit_scale": ("cohere", SIZES),
    "bloom_alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "lfm2_convolution": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}),
}
ARCHITECTURES = ON_THE_TREE | WITHOUT_PAGING | OFF_THE_TREE

HYBRID = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 24}
# A test asks for these by name. They are kept out of `ARCHITECTURES`, over which many tests are repeated.
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", HYBRID | SHARED_EXPERT),
    "qwen3_moe": ("qwen3_moe", GROUPED | EXPERTS),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt_oss": ("gpt_oss", WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "glm4_moe": ("glm4_moe", GROUPED | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
    "gemma4": (
        "gemma4_text",
        WINDOWED
        | {"global_head_dim": 16, "final_logit_softcapping": 3.0}
        | {"vocab_size_per_layer_input": len(TOKENS), "hidden_size_per_layer_input": 8},
    ),
}


def tokenizer(template=TEMPLATE):
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(TOKENS)}, [("g", "o")], unk_token="<unk>"))
    backend.add_special_tokens(SPECIAL)
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    names = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<|end|>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def config(architecture="llama"):
    kind, options = (FAMILIES | ARCHITECTURES)[architecture]
    shared = {"vocab_size": len(TOKENS), "max_position_embeddings": 1024, "initializer_range": 0.1}
    return transformers.AutoConfig.for_model(
        kind, bos_token_id=BOS, eos_token_id=END, pad_token_id=None, **shared, **options
    )


def model(architecture="llama", seed=0):
    torch.manual_seed(seed)
    hf_model = transformers.AutoModelForCausalLM.from_config(config(architecture)).eval()
    for parameter in hf_model.parameters() if architecture.startswith("qwen") else ():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)  # Make biases and norms matter.
    hf_model.generation_config.update(eos_token_id=[END, OTHER_END], do_sample=True, top_k=1, temperature=0.1)
    return hf_model


def policy(architecture="llama", seed=0, template=TEMPLATE, **options):
    hf_model = model(architecture, seed)
    return LanguagePolicy(hf_model, ChatTokenizer(tokenizer(template), hf_model.generation_config), **options)


def published(module, path, version):
    return WeightsRef(version, {str(path): write_tensors(trainable_state_dict(module), path)})


def save(folder):
    model().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
