"""Training in bfloat16: rounded working weights, float32 masters and gradient sums, and the optimizer's offload."""

import pytest
import safetensors.torch
import torch

from rollbook.config.schema import ModelConfig, TrainerConfig
from rollbook.policy import LanguagePolicyConfig
from rollbook.trainer import optimizer
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.learner import Learner
from tests import tiny
from tests.trainer.test_learner import gradient, groups

CPU = torch.device("cpu")


def make_learner(algorithm=None, dtype=torch.bfloat16, **settings):
    return Learner(tiny.policy(dtype=dtype), algorithm or GRPO(), TrainerConfig(**settings))


def test_the_model_and_its_reference_are_rounded_and_the_masters_are_not():
    learner = make_learner(GRPO(kl_coef=0.1))
    models = learner.policy.module, learner._forward_backward._reference.module
    assert {parameter.dtype for model in models for parameter in model.parameters()} == {torch.bfloat16}
    assert len({parameter.untyped_storage().data_ptr() for parameter in models[0].parameters()}) == 1
    for name, stored in tiny.model().named_parameters():
        assert ((learner.parameters[name] == stored) | (stored == stored.bfloat16())).all()
        assert torch.equal(learner.parameters[name].bfloat16(), stored.bfloat16())


def test_dithering_changes_no_rounded_weight_and_leaves_zeros_alone():
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    stored = every_value[~every_value.isnan()].repeat(4)
    optimizer.dither({"weight": (master := stored.float())}, DistContext())
    assert torch.equal(master.bfloat16(), stored)
    assert not master[stored == 0].any()


def test_the_first_small_update_of_a_bfloat16_model_reaches_its_rounded_weights_on_average():
    model = tiny.model().bfloat16().float()
    policy = tiny.LanguagePolicy(model, tiny.ChatTokenizer(tiny.tokenizer()), dtype=torch.bfloat16)
    learner = Learner(policy, GRPO(), TrainerConfig(learning_rate=1e-5))

    def flattened():
        return [torch.cat([weight.detach().flatten().float() for weight in weights]) for weights in both]

    both = learner.parameters.values(), list(model.parameters())
    before = flattened()
    learner.step(groups(), 1)
    update, rounded_update = (new - old for new, old in zip(flattened(), before, strict=True))
    assert float(update @ rounded_update / (update @ update)) == pytest.approx(1, abs=0.1)


def test_the_gradient_is_that_of_float32_to_rounding():
    (_, rounded), (_, exact) = (
        gradient(make_learner(dtype=d, micro_batch_tokens=20), groups()) for d in (torch.bfloat16, torch.float32)
    )
    for name, expected in exact.items():
        assert rounded[name].dtype == torch.float32
        assert (rounded[name] - expected).norm() < 0.05 * expected.norm(), name


def test_a_gradient_that_ran_out_of_memory_on_its_way_to_the_master_is_not_counted_twice(monkeypatch):
    def fail_once(master, parameter):
        if failures.pop() if failures else False:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        move_gradient(master, parameter)

    expected = make_learner().step(groups(), 1).metrics["train/grad_norm"]
    failures, move_gradient = [True], optimizer._move_gradient
    monkeypatch.setattr(optimizer, "_move_gradient", fail_once)
    retried = make_learner()
    monkeypatch.setattr(
        retried._forward_backward, "shrink_micro_batches", lambda _: None
    )  # So that rounding stays the same.
    assert retried.step(groups(), 1).metrics["train/grad_norm"] == expected
    assert not failures


def test_many_micro_batches_add_up_without_rounding():
    weight = torch.nn.Parameter(torch.ones(3))
    [master] = optimizer.split_masters({"weight": weight}, torch.bfloat16).values()
    for _ in range(300):  # A sum in bfloat16 would stop growing at 256.
        weight.sum().backward()
    assert (master.grad.tolist(), weight.grad) == ([300] * 3, None)


def test_steps_too_small_for_bfloat16_add_up_in_the_masters():
    learner = make_learner(learning_rate=3e-4)
    name = "model.norm.weight"  # It starts at 1, where bfloat16's next values are 0.004 and 0.008 away.
    working = learner.policy.module.get_parameter(name)
    start = learner.parameters[name].detach().clone()
    for step in range(1, 13):
        learner.step(groups(), step)
    assert (learner.parameters[name] - start).abs().max() > 10 * 3e-4
    assert (working != 1).any()
    assert torch.equal(working, learner.parameters[name].bfloat16())


def test_an_offloaded_optimizer_takes_the_same_steps():
    learners = [
        make_learner(learning_rate=1e-2, weight_decay=0.1, offload_optimizer=offload) for offload in (False, True)
    ]
    for step in (1, 2, 3):
        for learner in learners:
            learner.step(groups(), step)
    torch.testing.assert_close(learners[0].parameters, learners[1].parameters, atol=0, rtol=0)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_a_frozen_base_is_held_in_bfloat16_and_still_takes_the_prefix_tree(stored, tmp_path):
    tiny.model().to(stored).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    policy = LanguagePolicyConfig().load(ModelConfig(path=str(tmp_path), dtype="bfloat16", lora={}), CPU)
    assert policy.shares_prefixes
    assert {p.dtype for p in policy.module.parameters() if not p.requires_grad} == {torch.bfloat16}


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_probe_decides_alike_on_rounded_weights(architecture):
    model = tiny.model(architecture)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    policy = tiny.LanguagePolicy(model, tiny.ChatTokenizer(tiny.tokenizer()), dtype=torch.bfloat16)
    assert policy.shares_prefixes == (architecture not in tiny.OFF_THE_TREE)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def test_a_run_in_bfloat16_resumes_exactly_from_the_masters_and_saves_what_it_sampled(project, tmp_path):
    def weights(run_dir):
        return safetensors.torch.load_file(run_dir / "checkpoints/step-000004/weights-0.safetensors")

    project.run("model.dtype=bfloat16", "trainer.steps=2")
    project.run("model.dtype=bfloat16", "trainer.steps=4", "trainer.offload_optimizer=true")
    project.run("model.dtype=bfloat16", "trainer.steps=4", f"run_dir={tmp_path / 'unbroken'}")
    assert "redoing" not in project.output()
    torch.testing.assert_close(resumed := weights(project.run_dir), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    assert all(not torch.equal(tensor, tensor.bfloat16().float()) for tensor in resumed.values())
    assert {tensor.dtype for tensor in project.weights().values()} == {torch.bfloat16}
