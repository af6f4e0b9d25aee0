"""The trainer's GPU fast paths, compiled for a CPU, agree with the unoptimised model."""

import logging

import pytest
import torch

from rollbook.config.schema import TrainerConfig
from rollbook.engines.torch.engine import TorchEngine
from rollbook.engines.torch.scheduler import Sizing
from rollbook.policy import tree_attention
from rollbook.policy.cuda import training
from rollbook.policy.cuda.training import FastTraining
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.learner import Learner
from rollbook.trainer.memory import Budget
from tests import tiny
from tests.engines.test_bursts import with_adapters
from tests.policy import without_gpu
from tests.policy.test_scoring import batch, gradients, reference
from tests.trainer.test_learner import gradient, groups

BOTH = ["a fused output head", "compiled layers"]


def whole_gradient(learner):
    return torch.cat([tensor.flatten().cpu() for tensor in gradient(learner, groups())[1].values()])


def with_fused_head(policy):
    policy.fused_head = training.FusedHead(policy.module.get_output_embeddings(), policy.vocab_size)
    return policy


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_fused_head_gives_the_plain_heads_logprobs_entropies_and_gradients(checkpointing, monkeypatch):
    monkeypatch.setattr(training, "CHUNK_LOGITS", 12 * len(tiny.TOKENS))
    kinds = [{}, {"temperature": 0.6}, {"top_k": 4}, {"top_p": 0.7, "temperature": 1.4}, {"temperature": 0}]
    records, results = [batch(**kinds[number % 5])[number] for number in range(19)], []
    with without_gpu.gpu_paths(backend="eager"):
        for policy in (with_fused_head(tiny.policy()), tiny.policy()):
            if checkpointing:
                policy.enable_gradient_checkpointing()
            scores = policy.score(records, entropy=True)
            results.append([scores[:2], gradients(policy.module, scores.logprobs + 0.3 * scores.entropy)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_fused_head_stores_no_float32_logits_and_with_checkpointing_none():
    def stored_logits(policy):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
            count = len(policy.score(batch(), entropy=True).logprobs)
        return {(t.data_ptr(), t.dtype) for t in kept if t.shape == (count, policy.vocab_size)}

    with without_gpu.gpu_paths():
        policy = with_fused_head(tiny.policy(dtype=torch.bfloat16))
        policy.cast_weights()
        assert [dtype for _, dtype in stored_logits(policy)] == [torch.bfloat16]
        policy.enable_gradient_checkpointing()
        assert not stored_logits(policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_policy", "backend", "tolerance"),
    [(lambda: tiny.policy("qwen3"), "inductor", 1e-5), (with_adapters, "aot_eager", 0.05)],
    ids=["qwen3_inductor", "qwen2_lora_bfloat16"],
)
def test_a_learner_on_the_fast_paths_has_the_plain_gradient_and_never_recompiles(
    make_policy, backend, tolerance, caplog
):
    expected = whole_gradient(Learner(make_policy(), GRPO(), TrainerConfig()))
    with without_gpu.gpu_paths(backend=backend), caplog.at_level(logging.INFO, "rollbook"):
        learner = Learner(make_policy(), GRPO(), TrainerConfig(), budget=Budget(10**10, 10**10, 512))
        assert "Training uses a fused output head and compiled layers." in caplog.text
        assert not any(parameter.grad is not None for parameter in learner.parameters.values())
        with torch._dynamo.config.patch(error_on_recompile=True):
            for tokens, checkpoint_above in [(4096, 4096), (32, 4096), (50, 0)]:
                learner._forward_backward.micro_batch_tokens, learner.policy.checkpoint_above = tokens, checkpoint_above
                learner.evaluate(groups())
                computed = whole_gradient(learner)
                assert (computed - expected).norm() <= tolerance * expected.norm()
                learner.optimizer.zero_grad()


@pytest.mark.slow
def test_more_layers_need_no_more_compilations(monkeypatch):
    counts = []
    for layers in (2, 5):
        monkeypatch.setitem(tiny.ARCHITECTURES, "deep", ("qwen3", tiny.GROUPED | {"num_hidden_layers": layers}))
        with without_gpu.gpu_paths(backend="eager"):
            torch._dynamo.utils.counters.clear()
            assert FastTraining(tiny.policy("deep")).enable() == BOTH
            counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda result: result * 1.05, "its logprobs are"), (lambda result: 2 * result - result.detach(), "its gradient")],
    ids=["logprobs", "gradient"],
)
def test_a_wrong_fast_path_is_turned_off_and_the_log_says_why(spoil, cause, monkeypatch, caplog):
    monkeypatch.setattr(training, "compiled", lambda function: lambda *arguments: spoil(function(*arguments)))
    monkeypatch.setattr(training, "compiled_forward", lambda layer_class, _: layer_class.forward)
    assert FastTraining(policy := tiny.policy()).enable() == ["compiled layers"]
    assert policy.fused_head is None
    assert f"Training with a fused output head is off: {cause}" in caplog.text


@pytest.mark.parametrize("process", ["trainer", "explorer"])
@pytest.mark.parametrize("is_packed", [True, False], ids=["packed", "in_blocks"])
def test_attention_that_is_wrong_on_the_real_weights_is_replaced(process, is_packed, monkeypatch, caplog):
    class Wrong(tree_attention.BlockMaskAttention):
        def __call__(self, queries, *arguments):
            return super().__call__(0 * queries, *arguments)

    policy = tiny.policy()
    monkeypatch.setattr(tree_attention, "_suits_varlen", lambda *_: is_packed)
    monkeypatch.setattr(tree_attention, "VarlenAttention" if is_packed else "_masked_backend", Wrong)
    monkeypatch.setattr(training, "compiled", lambda function: function)
    monkeypatch.setattr(training, "compiled_forward", lambda layer_class, _: layer_class.forward)
    with without_gpu.gpu_paths():
        FastTraining(policy).enable() if process == "trainer" else TorchEngine(policy, Sizing(8), use_bursts=True)
    assert "Packed attention is off: its logprobs" in caplog.text
    assert policy.shares_prefixes == is_packed
    assert " with " not in caplog.text  # No other fast path takes the blame.
    torch.testing.assert_close(policy.score(batch()).logprobs, reference(tiny.model(), batch()))
