"""Tiny random models with recurrent layers, soft caps or attention sinks, in which each of those matters."""

import torch
import transformers

from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.tokenizer import ChatTokenizer
from tests import tiny

HYBRID = tiny.HYBRID | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_value_head_dim": 6,
}
FAMILIES = {
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID | tiny.SHARED_EXPERT,
    "gemma2": tiny.WINDOWED
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 2},
    "gpt_oss": tiny.WINDOWED | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "gemma4_text": tiny.GROUPED
    | {
        "num_hidden_layers": 4,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": len(tiny.TOKENS),
        "final_logit_softcapping": 2.0,
    },
}


def model(family, seed=0, **changes):
    shared = {"vocab_size": len(tiny.TOKENS), "initializer_range": 0.1, "pad_token_id": None, "eos_token_id": tiny.END}
    config = transformers.AutoConfig.for_model(family, **shared | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(seed)
    attention = {"attn_implementation": "eager"} if family == "gemma2" else {}
    hf_model = transformers.AutoModelForCausalLM.from_config(config, **attention).eval()
    for name, parameter in hf_model.named_parameters():
        if name.endswith("A_log"):  # With the initial decay, a state would be forgotten within a few tokens.
            parameter.data.uniform_(-6, -2)
        elif name.endswith(("sinks", "conv1d.weight")):
            parameter.data.normal_()
    return hf_model


def policy(family, changes=None, **options):
    hf_model = model(family, **changes or {})
    return LanguagePolicy(hf_model, ChatTokenizer(tiny.tokenizer(), hf_model.generation_config), **options)
