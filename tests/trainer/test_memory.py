"""What the trainer plans for real models' shapes on real GPUs' sizes. The models are built without weights."""

from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks.shapes import SHAPES
from rollbook.config import Config
from rollbook.errors import ConfigError
from rollbook.policy.pretrained import load_skeleton
from rollbook.sync import colocation
from rollbook.trainer import memory
from tests import tiny
from tests.policy import checkpoints
from tests.policy.test_loading import load
from tests.policy.test_scoring import batch

H100, SIXTEEN_GB = 81_559 * 2**20, 15_360 * 2**20


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr(colocation, "share_a_gpu", lambda _: True)

    def make(shape, total, dtype=torch.bfloat16, lora=None, response=512, host=128e9, **sections):
        monkeypatch.setattr("rollbook.utils.host_memory.total_bytes", lambda: host)
        (text := transformers.AutoConfig.for_model(**SHAPES[shape])).save_pretrained(tmp_path)
        model = {"path": str(tmp_path), "lora": lora, "max_response_tokens": response}
        config = Config(run_dir="unused", model=model, **sections)
        budget = memory.budget_within(config, dtype, total)
        layer = (4 * text.intermediate_size + 14 * text.hidden_size) * dtype.itemsize  # See the last test.
        footprint = replace(
            memory.Footprint.of(load_skeleton(config.model), dtype, budget.reference_size),
            activations=text.num_hidden_layers * layer + text.vocab_size * dtype.itemsize,
            checkpointed_activations=2 * layer + text.num_hidden_layers * text.hidden_size * dtype.itemsize,
        )
        return memory.plan_memory(footprint, budget, config.trainer)

    return make


@pytest.mark.parametrize("engine", ["torch", "vllm"])
def test_the_trainer_does_not_load_while_vllm_measures_the_gpus_memory(tmp_path, engine):
    transformers.AutoConfig.for_model(**SHAPES["qwen2.5-1.5b"]).save_pretrained(tmp_path)
    config = Config(run_dir="unused", model={"path": str(tmp_path)}, explorer={"engine": engine})
    assert memory.budget_within(config, torch.bfloat16, H100).starts_beside_explorer == (engine == "torch")


def test_the_trainer_leaves_vllm_its_share_of_the_gpu(plan):
    def beside_vllm(share, **sections):
        engine = {"name": "vllm", "gpu_memory_utilization": share}
        return plan("qwen2.5-1.5b", H100, explorer={"engine": engine}, **sections)

    assert [beside_vllm(share).offload_optimizer for share in (None, 0.8)] == [False, True]
    assert beside_vllm(None, sync={"max_staleness": 1}).checkpoint_above < beside_vllm(None).checkpoint_above
    with pytest.raises(ConfigError, match="more on the GPU than vLLM leaves it"):
        beside_vllm(0.9)


def test_a_small_model_on_a_large_gpu_gives_up_nothing(plan):
    memory_plan = plan("qwen2.5-1.5b", H100)
    assert (memory_plan.micro_batch_tokens, memory_plan.offload_optimizer) == (8192, False)
    assert memory_plan.checkpoint_above >= memory_plan.micro_batch_tokens


@pytest.mark.parametrize(
    ("shape", "total", "options", "offloads"),
    [
        ("qwen3-4b", H100, {}, True),
        ("qwen3-14b", H100, {"lora": {}}, False),
        ("qwen2.5-7b", H100, {"lora": {}, "sync": {"max_staleness": 2}}, False),
        ("qwen2.5-1.5b", SIXTEEN_GB, {"lora": {}}, False),
    ],
)
def test_the_jobs_that_the_docs_promise_fit(plan, shape, total, options, offloads):
    memory_plan = plan(shape, total, **options)
    assert memory_plan.offload_optimizer == offloads
    assert memory_plan.micro_batch_tokens >= 2048


def test_a_job_that_cannot_fit_is_refused_from_its_config_with_the_numbers_and_the_fix(plan):
    with pytest.raises(ConfigError, match=r"needs \d+\.\d GB: 76\.2 GB for weights.* 85\.5 GB.*model\.lora"):
        plan("qwen2.5-7b", H100)
    with pytest.raises(ConfigError, match=r"state takes 32\.2 GB.*has 16\.0 GB"):
        plan("qwen3-4b", H100, host=16e9)
    with pytest.raises(ConfigError, match=r"remove trainer\.offload_optimizer"):
        plan("qwen3-4b", H100, trainer={"offload_optimizer": False})
    with pytest.raises(ConfigError, match=r"remove trainer\.gradient_checkpointing, lower model\.max_response_tokens"):
        plan("qwen3-14b", H100, lora={}, response=8192, trainer={"gradient_checkpointing": False})


def test_what_the_user_sets_stands(plan):
    settings = {"micro_batch_tokens": 300, "gradient_checkpointing": True, "offload_optimizer": True}
    assert plan("qwen2.5-1.5b", H100, trainer=settings) == memory.MemoryPlan(300, 0, True)


def test_only_a_micro_batch_above_the_plans_size_is_checkpointed():
    policy, calls = tiny.policy(), []
    policy.enable_gradient_checkpointing(above=30)
    policy.layers()[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    for records, expected in [(batch()[:1], 1), (batch(), 2)]:
        calls.clear()
        policy.score(records).logprobs.sum().backward()
        assert len(calls) == expected


def test_activations_are_measured_as_a_real_layer_keeps_them(monkeypatch):
    shape = {"hidden_size": 192, "intermediate_size": 1120, "num_attention_heads": 12, "num_key_value_heads": 2}
    monkeypatch.setitem(tiny.ARCHITECTURES, "narrow", ("qwen2", shape | {"num_hidden_layers": 4}))  # An eighth of 1.5B.
    policy = tiny.policy("narrow", dtype=torch.bfloat16)
    policy.cast_weights()
    footprint = memory.with_activations(memory.Footprint.of(policy.module, policy.dtype, 0), policy)
    assert footprint.activations == pytest.approx(4 * (4 * 1120 + 14 * 192) * 2, rel=0.15)


def test_the_merged_experts_that_lora_keeps_are_not_counted_for_every_token(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "wide", ("qwen3_moe", tiny.GROUPED | tiny.EXPERTS | {"num_experts": 256}))
    policy = load(checkpoints.save(tiny.model("wide"), tmp_path), lora={"rank": 1})
    expert_bytes = sum(weight.nbytes for weight in policy.module.parameters() if weight.dim() == 3)
    footprint = memory.with_activations(memory.Footprint.of(policy.module, policy.dtype, 0), policy)
    assert footprint.fixed_activations == pytest.approx(expert_bytes, rel=0.1)
    assert 256 * footprint.activations < expert_bytes


def test_every_micro_batch_is_checkpointed_if_the_merged_experts_would_not_fit():
    footprint = memory.Footprint(400_000_000, 30_500_000_000, 4_000_000, 2, 6e6, 4e5, 58e9, 2.4e9)
    budget = memory.Budget(total=H100, available=H100, longest_response=4096)
    assert (
        memory.plan_memory(
            footprint, budget, Config(run_dir="unused", model={"path": "unused"}).trainer
        ).checkpoint_above
        == 0
    )
