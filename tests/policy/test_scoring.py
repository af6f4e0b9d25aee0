"""The trainer's logprobs and gradients agree with those of the model's own forward pass on a padded batch."""

import logging

import numpy as np
import pytest
import torch

from rollbook.policy import head, tree_attention
from tests import tiny
from tests.records import record


def batch(**fields):
    """Return records with shared prefixes, equal responses, a response that starts another, and a 3-turn episode."""
    rng = np.random.default_rng(0)

    def random_tokens(count):
        return rng.integers(1, len(tiny.TOKENS), size=count).tolist()

    system, records = random_tokens(6), []
    for prompt in (system + random_tokens(3), system + random_tokens(9), random_tokens(2)):
        response = random_tokens(7)
        responses = (response, response, response[:3], response[:2] + random_tokens(4), random_tokens(1))
        records += [record(prompt, tokens, **fields) for tokens in responses]
    history = system
    for _ in range(3):
        records.append(record(history + random_tokens(4), random_tokens(5), **fields))
        history = records[-1].tokens.tolist()
    whole = record(random_tokens(1), random_tokens(15), **fields)
    records.append(whole.replace(action_mask=whole.action_mask & (np.arange(16) % 5 < 3)))
    return [records[index] for index in rng.permutation(len(records))]


def reference(model, records):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(r.tokens).long() for r in records], batch_first=True)
    real = torch.arange(tokens.shape[1]) < torch.tensor([len(r.tokens) for r in records])[:, None]
    logits = model(input_ids=tokens, attention_mask=real.long()).logits
    return torch.stack(
        [
            (logits[row, position - 1] / r.temperature).log_softmax(-1)[r.tokens[position]]
            for row, r in enumerate(records)
            for position in np.flatnonzero(r.action_mask)
        ]
    )


def gradients(module, logprobs):
    (logprobs * torch.linspace(-1, 2, len(logprobs), device=logprobs.device)).sum().backward()
    return {name: weight.grad.cpu() for name, weight in module.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("small_blocks", [False, True])
@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "qwen3_moe"])
def test_logprobs_and_gradients_equal_the_padded_reference(architecture, small_blocks, monkeypatch):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    monkeypatch.setitem(tiny.ARCHITECTURES, "qwen3_moe", ("qwen3_moe", tiny.GROUPED | experts))
    if small_blocks:
        monkeypatch.setattr(tree_attention, "MAX_BLOCK_QUERIES", 4)
        monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * len(tiny.TOKENS))
    policy, plain = tiny.policy(architecture), tiny.model(architecture)
    records = batch()[:12] + batch(temperature=0.6)[12:]
    actual, expected = policy.score(records).logprobs, reference(plain, records)
    assert policy.shares_prefixes == (architecture not in tiny.OFF_THE_TREE)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(policy.module, actual), gradients(plain, expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("architecture", tiny.OFF_THE_TREE)
def test_the_log_says_when_a_model_runs_on_padded_batches(architecture, caplog):
    with caplog.at_level(logging.INFO, "rollbook"):
        tiny.policy(architecture)
    assert "runs on padded batches" in caplog.text


def test_each_prefix_runs_once_and_logits_come_in_chunks_at_trained_positions(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * len(tiny.TOKENS))
    policy, records, embedded, projected = tiny.policy(), batch(), [], []
    policy.module.get_input_embeddings().register_forward_hook(lambda _, x, __: embedded.append(x[0].numel()))
    policy.module.get_output_embeddings().register_forward_hook(lambda _, x, __: projected.append(len(x[0])))
    policy.score(records)
    predicting = {tuple(r.tokens[:end]) for r in records for end in np.flatnonzero(r.action_mask)}
    assert embedded == [len({prefix[:end] for prefix in predicting for end in range(1, len(prefix) + 1)})]
    assert (sum(projected), max(projected)) == (len(predicting), 10)


def test_autograd_keeps_only_a_few_chunks_of_logits(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * len(tiny.TOKENS))
    policy, kept = tiny.policy(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        policy.score(batch())
    heights = [shape[0] for shape in kept if len(shape) == 2 and shape[1] == len(tiny.TOKENS)]
    assert heights == [policy.hidden_size, 10] * head.KEPT_CHUNKS  # a view of the head's weight, and a chunk


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_micro_batches_keep_to_the_budget_and_hold_each_record_once(share_prefixes):
    policy, records, embedded = tiny.policy(share_prefixes=share_prefixes), batch(), []
    policy.module.get_input_embeddings().register_forward_hook(lambda _, x, __: embedded.append(x[0].numel()))
    parts = policy.micro_batches(records, 40)
    for part in parts:
        policy.score([records[position] for position in part])
    assert sorted(position for part in parts for position in part) == list(range(len(records)))
    assert len(parts) > 1
    assert max(embedded) <= 40


def test_records_that_the_model_cannot_score_are_named():
    policy = tiny.policy(max_model_len=8)
    reasons = [policy.validate_record(case) for case in (record(), record([99]), record([1] * 7), record([]))]
    assert reasons == [None, "token_outside_vocabulary", "max_model_len", "first_token_on_mask"]
