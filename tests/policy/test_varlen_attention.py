"""The arguments for torch's `varlen_attn` meet its documented contract, and the start-up trial rejects a wrong kernel.

torch's own `varlen_attn` runs here, with its signature and its checks. Only the CUDA operator inside it is replaced.
"""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import varlen  # noqa: F401  # This registers the operator.
from torch.nn.attention.bias import causal_lower_right

from rollbook.engines.torch.engine import TorchEngine
from rollbook.policy import tree_attention
from tests import tiny
from tests.engines.test_torch_engine import as_records, generate, many, sampled
from tests.policy.test_scoring import batch, gradients, reference


def cpu_kernel(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, is_causal, scale, window_size, *_):
    """Assert what FlashAttention requires of its arguments, and compute what it documents, with torch's SDPA."""
    assert query.dtype == key.dtype == value.dtype
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert key.shape == value.shape and query.shape[2] == key.shape[2]
    for cu_seq, max_length, tensor in ((cu_seq_q, max_q, query), (cu_seq_k, max_k, key)):
        assert cu_seq.dtype == torch.int32 and cu_seq.shape == cu_seq_q.shape
        assert (cu_seq[0], cu_seq[-1]) == (0, len(tensor))
        assert type(max_length) is int and max_length == cu_seq.diff().max()
    query_lengths, key_lengths = cu_seq_q.diff().tolist(), cu_seq_k.diff().tolist()
    outputs = []
    for q, k, v in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        if is_causal:
            mask = causal_lower_right(len(q), len(k))
        else:  # Query i sees the keys from i + len(k) - len(q) - left to i + len(k) - len(q) + right, inclusive.
            left, right = (size if size >= 0 else len(k) for size in window_size)
            mask = (
                torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) - left).tril(len(k) - len(q) + right)
            )
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
        heads_first = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
        outputs.append(functional.scaled_dot_product_attention(*heads_first, mask, scale=scale)[0].transpose(0, 1))
    return torch.cat(outputs)


def install(kernel, monkeypatch):
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", lambda *args: (kernel(*args), None, None))


def passes_trial(head_dim=8):
    return tree_attention.varlen_supported.__wrapped__(torch.device("cpu"), torch.bfloat16, head_dim, head_dim)


@pytest.mark.parametrize("architecture", tiny.ON_THE_TREE)
def test_packed_branches_give_the_plain_models_logprobs_and_gradients(architecture, monkeypatch):
    install(cpu_kernel, monkeypatch)
    monkeypatch.setattr(tree_attention, "_suits_varlen", lambda *_: True)
    policy, plain, requests = tiny.policy(architecture), tiny.model(architecture), many()
    assert policy.shares_prefixes
    generations = generate(TorchEngine(tiny.policy(architecture)), requests)
    torch.testing.assert_close(sampled(generations), reference(plain, as_records(requests, generations)))
    actual, expected = policy.score(batch()).logprobs, reference(plain, batch())
    torch.testing.assert_close(gradients(policy.module, actual), gradients(plain, expected), atol=1e-3, rtol=1e-3)


def test_the_trial_rejects_a_kernel_that_cannot_run(caplog):
    assert not passes_trial()  # torch's own operator has no CPU kernel.
    assert "Attention uses masked blocks" in caplog.text


@pytest.mark.parametrize("head_dim", [8, 64, 128])
def test_the_trial_passes_a_correct_kernel_with_a_threefold_margin(head_dim, monkeypatch):
    install(cpu_kernel, monkeypatch)
    monkeypatch.setattr(tree_attention, "VARLEN_TOLERANCE", tree_attention.VARLEN_TOLERANCE / 3)
    with torch.inference_mode():
        assert passes_trial(head_dim)


def ignores_the_scale(*args):
    return cpu_kernel(*args[:8], None, *args[9:])


def has_a_wider_window(*args):
    return cpu_kernel(*args[:9], [args[9][0] + 1, 0])


def has_gradients_5_percent_too_large(*args):
    output = cpu_kernel(*args)
    return output + 0.05 * (output - output.detach())


def is_wrong_after_128_tokens(*args):
    output = cpu_kernel(*args)
    return torch.cat([output[:128], 0 * output[128:]])


@pytest.mark.parametrize(
    "kernel", [ignores_the_scale, has_a_wider_window, has_gradients_5_percent_too_large, is_wrong_after_128_tokens]
)
def test_the_trial_rejects_a_wrong_kernel(kernel, monkeypatch, caplog):
    install(kernel, monkeypatch)
    assert not passes_trial()
    assert "its outputs or gradients are wrong" in caplog.text
