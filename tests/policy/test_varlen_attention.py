"""What is handed to the variable-length kernel. That has no CPU form, so here its definition is written out."""

import pytest
import torch
from torch.nn.attention import varlen

from rollbook.engines.torch.engine import TorchEngine
from rollbook.policy import tree_attention
from tests import tiny
from tests.engines.test_torch_engine import as_records, generate, many, sampled
from tests.policy.test_scoring import batch, gradients, reference


def defined(queries, keys, values, query_starts, key_starts, _, __, *, scale=None, window_size=(-1, -1)):
    """Each sequence's last query lines up with its last key."""
    outputs, repeats = [], queries.shape[1] // keys.shape[1]
    sequences = (
        each.split(starts.diff().tolist())
        for each, starts in ((queries, query_starts), (keys, key_starts), (values, key_starts))
    )
    for q, k, v in zip(*sequences, strict=True):
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        hidden = (behind < -window_size[1]) | (behind > (window_size[0] if window_size[0] >= 0 else len(k)))
        scores = torch.einsum("qhw,khw->hqk", q, k.repeat_interleave(repeats, 1)) * (scale or q.shape[-1] ** -0.5)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khw->qhw", weights, v.repeat_interleave(repeats, 1)))
    return torch.cat(outputs)


@pytest.mark.parametrize("architecture", tiny.ON_THE_TREE)
def test_packed_branches_give_the_plain_models_logprobs_and_gradients(architecture, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", defined)
    monkeypatch.setattr(tree_attention, "_masked_backend", tree_attention.VarlenAttention)
    policy, plain, requests = tiny.policy(architecture), tiny.model(architecture), many()
    assert policy.shares_prefixes
    generations = generate(TorchEngine(tiny.policy(architecture)), requests)
    torch.testing.assert_close(sampled(generations), reference(plain, as_records(requests, generations)))
    ours, expected = policy.score(batch()).logprobs, reference(plain, batch())
    torch.testing.assert_close(gradients(policy.module, ours), gradients(plain, expected), atol=1e-3, rtol=1e-3)


def test_the_trial_passes_a_true_kernel_and_turns_down_one_that_fails(monkeypatch, caplog):
    arguments = torch.device("cpu"), torch.bfloat16, 8, 8
    assert not tree_attention.varlen_supported.__wrapped__(*arguments)  # torch's own, which has no CPU form
    assert "Attention uses masked blocks" in caplog.text
    monkeypatch.setattr(varlen, "varlen_attn", defined)
    with torch.inference_mode():
        assert tree_attention.varlen_supported.__wrapped__(*arguments)
