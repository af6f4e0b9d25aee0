"""The trainer on a GPU, against the plain model on a CPU."""

import logging

import pytest
import torch
from torch.nn.utils import get_total_norm

from rollbook.config.schema import TrainerConfig
from rollbook.policy import prefix_tree, tree_attention
from rollbook.policy.cuda import training
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.learner import Learner
from rollbook.trainer.memory import Budget
from tests import tiny
from tests.gpu.test_decoding import CUDA, on_cuda
from tests.policy.test_scoring import batch
from tests.records import record
from tests.trainer.test_learner import gradient, groups

pytestmark = pytest.mark.gpu

BUDGET = Budget(10**10, 10**10, 512)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)], ids=str)
@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_mixed"])
def test_the_fast_paths_have_the_cpus_gradient_and_neither_recompile_nor_wait(architecture, dtype, tolerance, caplog):
    _, expected = gradient(Learner(tiny.policy(architecture), GRPO(), TrainerConfig()), groups())
    with caplog.at_level(logging.INFO, "rollbook"):
        learner = Learner(
            on_cuda(architecture, dtype=dtype), GRPO(), TrainerConfig(micro_batch_tokens=50), budget=BUDGET
        )
    assert "Training uses a fused output head and compiled layers." in caplog.text
    with torch._dynamo.config.patch(error_on_recompile=True):
        _, computed = gradient(learner, groups())
    errors = {name: computed[name].cpu() - tensor for name, tensor in expected.items()}
    assert get_total_norm(errors.values()) <= tolerance * get_total_norm(expected.values())
    for name, error in errors.items():  # Half of the tensors are too small to matter in the total norm.
        assert error.norm() <= 2 * tolerance * expected[name].norm(), name
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.policy.score(batch()).logprobs.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_layers_of_a_real_width_do_not_recompile_as_micro_batches_grow(monkeypatch):
    """Inductor chooses some fusions by a tensor's size, and a tiny model reaches none of the thresholds."""
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    monkeypatch.setitem(tiny.ARCHITECTURES, "wide", ("qwen2", shape | {"num_hidden_layers": 2}))
    policy = Learner(on_cuda("wide", dtype=torch.bfloat16), GRPO(), TrainerConfig(), budget=BUDGET).policy
    assert prefix_tree.decoder_of(policy.module).config._attn_implementation == training.IMPLEMENTATION
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (1, 4, 9, 18):
            records = [record([7], policy.random_tokens(900, seed).tolist()) for seed in range(count)]
            policy.score(records).logprobs.sum().backward()


@pytest.mark.parametrize("head_dim", [8, 64, 128])
def test_attention_is_packed_in_bfloat16(head_dim):
    assert tree_attention.varlen_supported(CUDA, torch.bfloat16, head_dim, head_dim)


def test_an_offloaded_optimizer_keeps_its_moments_on_the_host_and_takes_the_same_steps():
    configs = [TrainerConfig(learning_rate=1e-3, offload_optimizer=offload) for offload in (False, True)]
    on_device, offloaded = (Learner(on_cuda(), GRPO(), config) for config in configs)
    for step in range(3):
        for learner in (on_device, offloaded):
            torch.manual_seed(step)
            for parameter in learner.parameters.values():
                parameter.grad = torch.randn_like(parameter)
            learner.optimizer.step()
    assert all(state["exp_avg"].is_pinned() for state in offloaded.optimizer.state.values())
    torch.testing.assert_close(offloaded.parameters, on_device.parameters, atol=0, rtol=0)
