"""The attention backends for a decoding step agree with naive attention, computed one query index a time."""

import numpy as np
import pytest
import torch

from rollbook.policy import tree_attention


def decoding_branches(prompts, rng):
    """Return branches with scattered slots, in groups of 8 that share a prompt. The last 3 have finished."""
    free, branches = iter(rng.permutation(999)), []
    for length in prompts:
        prompt = [next(free) for _ in range(length)]
        responses = ([next(free) for _ in range(rng.integers(1, 4))] for _ in range(8))
        branches += [tree_attention.Branch(np.array(prompt + response), np.zeros(1)) for response in responses]
    return branches[:-3]


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
@pytest.mark.parametrize(
    ("prompts", "backend_class"),
    [((20, 26, 31), tree_attention.BatchedDecodeAttention), ((3, 200, 5), tree_attention.BlockMaskAttention)],
)
def test_each_query_sees_its_own_path(prompts, backend_class, kv_heads, window):
    torch.manual_seed(0)
    branches = decoding_branches(prompts, np.random.default_rng(0))
    queries, states = torch.randn(6, len(branches), 4), torch.full((2, kv_heads, 999, 4), torch.nan)
    used = np.unique(np.concatenate([branch.path for branch in branches]))
    states[:, :, used] = torch.randn(2, kv_heads, len(used), 4)  # A free slot may hold anything.
    backend = tree_attention._masked_backend(branches, torch.device("cpu"))
    assert type(backend) is backend_class
    for index, output in enumerate(backend(queries, *states, window, 0.3)):
        keys, values = states[:, :, branches[index].path[-(window or 999) :]].repeat_interleave(6 // kv_heads, 1)
        weights = (torch.einsum("hw,hkw->hk", queries[:, index], keys) * 0.3).softmax(-1)
        torch.testing.assert_close(output, torch.einsum("hk,hkw->hw", weights, values))
    assert index == len(branches) - 1
