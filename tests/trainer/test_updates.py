"""A step's updates: their old logprobs, their use of the device, and what happens when memory runs out."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from rollbook import Group, plugins
from rollbook.config.schema import TrainerConfig
from rollbook.trainer.algorithms import GRPO, Tokens
from rollbook.trainer.dist_context import DistContext
from rollbook.trainer.forward_backward import ForwardBackward, OutOfMemory
from rollbook.trainer.learner import Learner
from tests import tiny
from tests.policy.test_scoring import reference
from tests.records import record
from tests.trainer.algorithms.test_formulas import groups


def sgd_learner(spec="grpo", policy=None, **settings):
    """Return a learner that uses plain SGD, since AdamW would hide a wrong scale."""
    settings = TrainerConfig(**{"learning_rate": 0.2, "max_grad_norm": 1e9} | settings)
    learner = Learner(policy or tiny.policy(), plugins.build("algorithm", spec), settings)
    learner.optimizer = torch.optim.SGD([{"params": group["params"]} for group in learner.optimizer.param_groups])
    return learner


def single_turns():
    return [Group(id=group.id, experiences=group.experiences[-5:]) for group in groups()[:2]]


def count_scored(policy):
    """Return a list that gets the number of records in each forward pass."""
    counts, score = [], policy.score
    policy.score = lambda records, **options: (counts.append(len(records)), score(records, **options))[1]
    return counts


@pytest.mark.parametrize(("mini_batches", "epochs"), [(2, 1), (1, 3)])
def test_several_updates_equal_ppo_written_out(mini_batches, epochs):
    batch, model = single_turns(), tiny.model()
    old = {id(r): reference(model, [r]).detach() for group in batch for r in group.experiences}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for mini_batch in [batch[:1], batch[1:]] if mini_batches == 2 else [batch] * epochs:
        losses = []
        for group in mini_batch:
            for r, advantage in zip(group.experiences, GRPO().advantages(group), strict=True):
                ratio = (reference(model, [r]) - old[id(r)]).exp()
                weight = (old[id(r)] - torch.tensor(r.logprobs[r.action_mask])).exp().clamp(max=2)
                capped = ratio * (2 / ratio.detach()).clamp(max=1)
                surrogate = torch.minimum(capped * advantage, ratio.clamp(0.8, 1.2) * advantage)
                losses.append(-(weight * surrogate).mean())
        torch.stack(losses).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    learner = sgd_learner(mini_batches=mini_batches, epochs=epochs)
    assert learner.step(batch, 1).metrics["train/clipped"] > 0
    torch.testing.assert_close(learner.policy.module.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "passes"),
    [
        *((name, {}, 1) for name in ("grpo", "gspo", "cispo")),
        ("grpo", {"epochs": 2}, 2),
        ("grpo", {"mini_batches": 2}, 1.5),
        ("sft", {"mini_batches": 2}, 1),
        ("ppo", {"mini_batches": 2}, 2),
    ],
)
def test_old_logprobs_cost_a_forward_pass_only_for_later_mini_batches(name, settings, passes):
    learner = sgd_learner(name, micro_batch_tokens=30, **settings)
    counts = count_scored(learner.policy)
    learner.step(single_turns(), 1)
    assert sum(counts) == 10 * passes


@pytest.mark.parametrize("settings", [{}, {"mini_batches": 3, "epochs": 2}])
def test_a_sampler_that_rounds_differently_clips_no_gspo_episode(settings):
    metrics = sgd_learner("gspo", learning_rate=0, **settings).step(groups(drift=0.02), 1).metrics
    assert metrics["train/clipped"] == 0
    assert metrics["train/logprob_gap"] == pytest.approx(0.02 * np.sqrt(2 / np.pi), rel=0.2)
    assert 0.04 < metrics["train/logprob_gap_max"] < 0.1


@pytest.mark.parametrize("name", ["grpo", "cispo", "pairwise_opmd"])
def test_equal_rewards_give_no_gradient_whatever_the_sampler_reported(name):
    rewards = [0.3, 0.1 + 0.2, float(np.float32(0.3))]
    batch = [Group(id="g", experiences=[record([5], [6 + n], reward=reward) for n, reward in enumerate(rewards)])]
    metrics = sgd_learner(name).step(batch, 1).metrics
    assert (metrics["train/grad_norm"], metrics["train/zero_advantage"]) == (0, 1)


def test_k3_is_exact_near_the_reference_and_bounded_far_below_it():
    logprobs = torch.tensor([-1.0, -3.0, -300.0], requires_grad=True)
    tokens = Tokens(logprobs, logprobs.detach(), torch.zeros(3), reference=torch.tensor([-9.0, -1.0, -1.0]))
    total, metrics = GRPO(kl_coef=1).total(tokens, torch.ones(3))
    total.backward()
    exponents = np.array([-8.0, 2.0, 5.0])
    assert metrics["kl"].tolist() == pytest.approx(np.exp(exponents) - exponents - 1)
    assert logprobs.grad.tolist() == pytest.approx(1 - np.exp(exponents))


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__", "nonzero")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["grpo", "ppo", "pairwise_opmd"])
def test_an_update_reads_from_the_device_once_however_many_micro_batches_it_has(name):
    learner = sgd_learner({"name": name, "kl_coef": 0.1, "entropy_coef": 0.01}, micro_batch_tokens=30)
    terms, _ = learner._loss_terms(groups())
    counts = count_scored(learner.policy)
    with HostReads() as reads:
        learner._forward_backward.run(terms)
    assert len(counts) > 3 and reads.count == 1


def with_memory_for(most_records, in_backward):
    """Return a policy that runs out of memory on a larger micro-batch, with `in_backward` midway through backward."""
    policy = tiny.policy()
    score = policy.score

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def limited(records, **options):
        if len(records) <= most_records:
            return score(records, **options)
        if not (in_backward and torch.is_grad_enabled()):
            fail()

        def fail_on_the_way_back(module, inputs, output):
            output.register_hook(fail)

        with policy.module.get_input_embeddings().register_forward_hook(fail_on_the_way_back):
            return score(records, **options)

    policy.score = limited
    return policy


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(("name", "settings"), [("grpo", {}), ("ppo", {}), ("gspo", {"mini_batches": 2, "epochs": 2})])
def test_out_of_memory_retries_with_smaller_micro_batches_and_changes_nothing(name, settings, in_backward, caplog):
    spec = {"name": name, "clip_low": 0.2, "clip_high": 0.2}
    roomy, tight = sgd_learner(spec, **settings), sgd_learner(spec, with_memory_for(4, in_backward), **settings)
    for step in (1, 2):
        caplog.clear()
        expected, result = roomy.step(groups(), step), tight.step(groups(), step)
        assert result.metrics["train/loss"] == pytest.approx(expected.metrics["train/loss"], abs=1e-5)
        assert ("ran out of memory" in caplog.text) == (step == 1)
    torch.testing.assert_close(tight.parameters, roomy.parameters, atol=1e-5, rtol=1e-4)


def test_a_sequence_that_does_not_fit_is_an_error_that_says_what_to_change():
    learner = sgd_learner(policy=with_memory_for(0, in_backward=True))
    with pytest.raises(OutOfMemory, match=r"single sequence of \d+ tokens.*trainer.gradient_checkpointing"):
        learner.step(groups(), 1)
    assert all(parameter.grad is None for parameter in learner.parameters.values())
    torch.testing.assert_close(learner.policy.module.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def test_one_of_several_ranks_names_the_size_to_restart_with(monkeypatch):
    monkeypatch.setattr(DistContext, "scatter_objects", lambda _, shares: shares[0])  # No other rank is running.
    forward_backward = ForwardBackward(
        with_memory_for(1, in_backward=False), None, None, 2048, DistContext(rank=0, world_size=2)
    )
    with pytest.raises(torch.OutOfMemoryError):
        forward_backward.score(dict(enumerate(groups())))
    with pytest.raises(OutOfMemory, match=r"rank 0 .* trainer.micro_batch_tokens=\d+"):
        forward_backward.shrink_micro_batches("CUDA out of memory.")
