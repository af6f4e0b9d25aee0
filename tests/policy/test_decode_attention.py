"""A decoding pass's blocks in one call, against each query's attention written out."""

import numpy as np
import pytest
import torch

from rollbook.policy import tree_attention


def decoding(prompts, rng):
    """Groups of 8 that share a prompt, less 3 that have ended, with their slots scattered."""
    free, branches = iter(rng.permutation(999)), []
    for length in prompts:
        prompt = [next(free) for _ in range(length)]
        own = ([next(free) for _ in range(rng.integers(1, 4))] for _ in range(8))
        branches += [tree_attention.Branch(np.array(prompt + each), np.zeros(1)) for each in own]
    return branches[:-3]


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("shared_heads", [1, 2, 6])
@pytest.mark.parametrize(
    ("prompts", "way"),
    [((20, 26, 31), tree_attention.BatchedDecodeAttention), ((3, 200, 5), tree_attention.BlockMaskAttention)],
)
def test_each_query_sees_its_own_path(prompts, way, shared_heads, window):
    torch.manual_seed(0)
    branches = decoding(prompts, np.random.default_rng(0))
    queries, states = torch.randn(6, len(branches), 4), torch.full((2, shared_heads, 999, 4), torch.nan)
    used = np.unique(np.concatenate([branch.path for branch in branches]))
    states[:, :, used] = torch.randn(2, shared_heads, len(used), 4)  # a free slot may hold anything
    chosen = tree_attention._masked(branches, torch.device("cpu"))
    assert type(chosen) is way
    for at, found in enumerate(chosen(queries, *states, window, 0.3)):
        keys, values = states[:, :, branches[at].path[-(window or 999) :]].repeat_interleave(6 // shared_heads, 1)
        weights = (torch.einsum("hw,hkw->hk", queries[:, at], keys) * 0.3).softmax(-1)
        torch.testing.assert_close(found, torch.einsum("hk,hkw->hw", weights, values))
    assert at == len(branches) - 1
