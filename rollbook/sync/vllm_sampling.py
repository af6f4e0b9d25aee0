"""Make vLLM's workers keep the same tokens under top-k and top-p as the trainer does (`policy/sampling.py`).

The trainer keeps every token that ties with the last one kept. vLLM breaks ties, and differently on each path:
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
    """Mask `logits` (rows, vocab_size) in place. A row disables top-k with `k = vocab_size`, and top-p with `p = 1`."""
    if (k is None and p is None) or not len(logits):
        return logits
    max_k = logits.shape[-1] if k is None else min(int(k.max()), logits.shape[-1])
    top_logits = logits.topk(max_k).values.float()
    is_kept = torch.ones_like(top_logits, dtype=torch.bool)
    if k is not None:
        is_kept = torch.arange(max_k, device=logits.device) < k[:, None]
    if p is not None:
        probabilities = top_logits.masked_fill(~is_kept, -math.inf).softmax(-1)
        is_kept &= (probabilities.cumsum(-1) - probabilities < p[:, None]) | (p[:, None] >= 1)
    threshold = top_logits.masked_fill_(~is_kept, math.inf).amin(-1, keepdim=True)
    return logits.masked_fill_(logits < threshold, -math.inf)


def install() -> None:
    """Replace vLLM's `apply_top_k_top_p` with the version that keeps tied tokens, as the trainer does.

    A custom logits processor cannot do this, since vLLM's two model runners have different interfaces for those.
    """
    original = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and getattr(module, "__dict__", {}).get("apply_top_k_top_p") is original:
            vars(module)["apply_top_k_top_p"] = apply_top_k_top_p
