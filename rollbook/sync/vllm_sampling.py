"""Make vLLM's workers keep the same tokens under top-k and top-p as the trainer does (`policy/sampling.py`).

The trainer keeps every token that ties with the last one kept. vLLM cuts through ties, and differently on each path:
its Triton kernel keeps the lowest token ids, and its PyTorch code whichever an unstable sort puts last. In bfloat16
logits tie often, and the recorded logprobs would be those of another distribution than the one that is trained.
"""

import importlib
import math
import sys

import torch


def apply_top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None, **_hints: object
) -> torch.Tensor:
    """Mask `logits` (rows, vocabulary) in place. A row's `k` is off at the vocabulary's size, and its `p` at 1."""
    if (k is None and p is None) or not len(logits):
        return logits
    width = logits.shape[-1] if k is None else min(int(k.max()), logits.shape[-1])
    best = logits.topk(width).values.float()
    inside = torch.ones_like(best, dtype=torch.bool)
    if k is not None:
        inside = torch.arange(width, device=logits.device) < k[:, None]
    if p is not None:
        probabilities = best.masked_fill(~inside, -math.inf).softmax(-1)
        inside &= (probabilities.cumsum(-1) - probabilities < p[:, None]) | (p[:, None] >= 1)
    threshold = best.masked_fill_(~inside, math.inf).amin(-1, keepdim=True)
    return logits.masked_fill_(logits < threshold, -math.inf)


def install() -> None:
    """Replace the function that all of vLLM's samplers call when they report processed logprobs.

    A custom logits processor cannot do this, since vLLM's two model runners have different interfaces for those.
    """
    original = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and getattr(module, "__dict__", {}).get("apply_top_k_top_p") is original:
            vars(module)["apply_top_k_top_p"] = apply_top_k_top_p
