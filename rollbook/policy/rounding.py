"""Round merged LoRA weights to bfloat16 without losing the update."""

import torch


def round_without_bias(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert a float32 weight to `dtype`. For bfloat16, round up or down at random, so that the mean is exact.

    A base weight is a bfloat16 number already, so rounding to the nearest would remove every change below half a
    step, which is 0.2% to 0.4% of the weight. Most of an RL update is that small. The noise depends only on the
    weight's shape, so that all workers of an engine agree.
    """
    if dtype != torch.bfloat16:
        return weight.to(dtype)
    generator = torch.Generator(weight.device).manual_seed(0)
    bits = torch.randint(2**16, weight.shape, generator=generator, dtype=torch.int32, device=weight.device)
    bits += weight.view(torch.int32)  # A bfloat16 is the upper half of a float32, and the noise may carry into it.
    return bits.bitwise_and_(-(2**16)).view(torch.float32).to(dtype)
