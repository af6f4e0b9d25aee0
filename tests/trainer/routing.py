"""Compare rounding with real faults on a random mixture of experts: `python -m tests.trainer.routing`."""

import copy

import numpy as np
import torch
import transformers

from rollbook.engines.torch.engine import TorchEngine
from rollbook.policy.causal_lm import LanguagePolicy
from rollbook.policy.tokenizer import ChatTokenizer
from tests import tiny
from tests.engines.test_torch_engine import as_records, endless, generate, many, sampled


def expert_model(layers, experts, top_k):
    """Return a Qwen3-MoE whose weights are exact in bfloat16, with widely spread logits."""
    config = tiny.config("qwen3_moe")
    config.update({"num_hidden_layers": layers, "num_experts": experts, "num_experts_per_tok": top_k})
    config.update({"norm_topk_prob": True, "initializer_range": 0.15})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data *= 3
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def policy_of(model, dtype):
    policy = LanguagePolicy(copy.deepcopy(model), ChatTokenizer(tiny.tokenizer()), dtype=dtype)
    policy.cast_weights()
    return endless(policy)


@torch.no_grad()
def score(model, dtype, records):
    """Return the trainer's logprobs, and the experts that each layer chose for each token: [layers, tokens, top_k]."""
    policy, chosen = policy_of(model, dtype), []
    for layer in policy.layers():
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2].sort().values))
    return policy.score(records).logprobs, torch.stack(chosen)


def measure(model, responses, length):
    """Return the share of routings that rounding flips, and each token's logprob gap in sound and in faulty runs."""
    requests = many(responses, max_tokens=length)
    generations = generate(TorchEngine(policy_of(model, torch.bfloat16)), requests)
    records = as_records(requests, generations)
    rounded, rounded_routing = score(model, torch.bfloat16, records)
    exact, exact_routing = score(model, torch.float32, records)
    swapped = copy.deepcopy(model)
    for layer in swapped.model.layers:
        layer.mlp.experts.down_proj.data = layer.mlp.experts.down_proj.data.roll(1, 0)
    logprobs = {
        "both in bfloat16": rounded,
        "the trainer in float32": exact,
        "experts in the wrong order": score(swapped, torch.float32, records)[0],
        "the wrong temperature": score(model, torch.float32, [r.replace(temperature=0.6) for r in records])[0],
    }
    flips = (rounded_routing != exact_routing).any(-1).float().mean().item()
    return flips, {name: (values - sampled(generations)).abs().numpy() for name, values in logprobs.items()}


if __name__ == "__main__":
    for shape in [(4, 8, 2), (24, 32, 4), (48, 128, 8)]:
        flips, gaps = measure(expert_model(*shape), responses=16, length=24)
        print("{} layers, {} experts, top {}:".format(*shape), f"{flips:.1%} of the routings flip")
        for name, gap in gaps.items():
            print(f"  {name}: mean gap {np.minimum(gap, 1).mean():.3f}, largest {gap.max():.2f}")
