"""The top-k and top-p mask that Rollbook gives vLLM. tests/engines/test_contract.py runs it in the real one."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from rollbook.sync.vllm_sampling import apply_top_k_top_p

SIZE = 12
ROWS = st.tuples(
    st.lists(st.integers(-2, 2), min_size=SIZE, max_size=SIZE),
    st.sampled_from([1, 2, 5, SIZE]),
    st.sampled_from([0.013, 0.47, 0.93, 1.0]),
)


def kept(logits, k, p):
    best = sorted(logits, reverse=True)[:k]
    total, mass = sum(map(math.exp, best)), 0.0
    for threshold in best:
        if (mass := mass + math.exp(threshold) / total) >= p:
            break
    return [logit >= threshold for logit in logits]


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_every_token_that_ties_with_the_last_one_kept_is_kept(rows):
    logits, k, p = map(torch.tensor, zip(*rows, strict=True))
    k, p = None if (k == SIZE).all() else k, None if (p == 1).all() else p  # as vLLM passes them
    assert apply_top_k_top_p(logits.float(), k, p).isfinite().tolist() == [kept(*row) for row in rows]
