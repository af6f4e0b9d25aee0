"""A learner's step under GRPO: advantages, gradients, the learning rate and non-finite losses."""

import statistics

import numpy as np
import pytest
import torch

from rollbook import Group
from rollbook.config.schema import TrainerConfig
from rollbook.trainer.algorithms import Tokens
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.learner import Learner, NonFiniteError
from tests import tiny
from tests.plugins import PoisonedGRPO
from tests.policy.test_scoring import batch, reference
from tests.records import group, record


def groups():
    """Off-policy groups of uneven size. The first has an episode of two turns."""
    rng = np.random.default_rng(1)
    records = [
        r.replace(reward=rng.normal(), logprobs=r.action_mask * rng.uniform(-4, -2, len(r.tokens))) for r in batch()
    ]
    records[:2] = [r.replace(episode_id="e", turn=turn, reward=2.0) for turn, r in enumerate(records[:2])]
    return [Group(id=str(n), experiences=records[a:b]) for n, (a, b) in enumerate([(0, 9), (9, 15), (15, 19)])]


def backward(learner, batch_groups):
    """Accumulate the gradient of one update on the whole batch, without an optimizer step, and return its metrics."""
    terms, _ = learner._loss_terms(batch_groups)
    return learner._forward_backward.run(terms).metrics


def gradient(learner, batch_groups):
    metrics = backward(learner, batch_groups)
    return metrics, {name: parameter.grad for name, parameter in learner.parameters.items()}


@pytest.mark.parametrize("rewards", [[0, 1, 1, 4], [2, -1, 0.5]])
def test_each_group_has_its_own_baseline(rewards):
    expected = [(r - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) for r in rewards]
    assert GRPO().advantages(group("a", rewards)) == pytest.approx(expected)


@pytest.mark.parametrize("rewards", [[3], [0.1, 0.1, 0.1], [-1, -1, None], [None]])
def test_constant_single_and_unscored_groups_get_zero(rewards):
    assert GRPO().advantages(group("a", rewards)) == [0] * len(rewards)


def test_an_episode_counts_once_in_the_baseline_however_many_turns_it_has():
    turns = [record(reward=1, episode_id="long", turn=turn) for turn in range(3)]
    high, *_, low = advantages = GRPO().advantages(Group(id="a", experiences=[*turns, record(reward=0)]))
    assert advantages == [high, high, high, low]
    assert high == -low == pytest.approx(0.5**0.5, abs=1e-3)


def test_the_gradient_is_that_of_the_papers_objective_with_kl():
    learner = Learner(tiny.policy(seed=1), GRPO(kl_coef=0.1, clip_high=0.3, importance_cap=1e9), TrainerConfig())
    model = tiny.model()
    learner.policy.module.load_state_dict(model.state_dict())
    metrics, ours = gradient(learner, groups())

    objectives = {}
    for batch_group in groups():
        for position, (r, advantage) in enumerate(
            zip(batch_group.experiences, GRPO().advantages(batch_group), strict=True)
        ):
            new, base = reference(model, [r]), reference(tiny.model(seed=1), [r]).detach()
            ratio = (new - torch.tensor(r.logprobs[r.action_mask])).exp()
            surrogate = ratio * advantage  # a step's first update clips nothing, however far off the sampler was
            kl = (base - new).exp() - (base - new) - 1
            objectives.setdefault((batch_group.id, r.episode_id or position), []).append(surrogate - 0.1 * kl)
    loss = -torch.stack([torch.cat(turns).mean() for turns in objectives.values()]).mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["clipped"] == 0
    torch.testing.assert_close(ours, {name: p.grad for name, p in model.named_parameters()}, atol=1e-5, rtol=1e-3)


def test_importance_weights_are_truncated_and_never_overflow():
    logprobs = torch.tensor([-1.0, -1.0, -1.0], requires_grad=True)
    tokens = Tokens(logprobs, torch.tensor([-1.5, -3.0, -200.0]), -torch.ones(3))
    loss, metrics = GRPO().loss(tokens)
    loss.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([np.exp(0.5), 2, 2])
    assert metrics["importance_capped"].tolist() == [False, True, True]


@pytest.mark.parametrize(("tokens", "share_prefixes"), [(1, True), (40, True), (40, False), (4096, False)])
def test_gradients_do_not_depend_on_micro_batches_or_packing(tokens, share_prefixes):
    whole, expected = gradient(Learner(tiny.policy(), GRPO(), TrainerConfig()), groups())
    policy = tiny.policy(share_prefixes=share_prefixes)
    split, ours = gradient(Learner(policy, GRPO(), TrainerConfig(micro_batch_tokens=tokens)), groups())
    assert split == pytest.approx(whole, rel=1e-4)
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=1e-3)


def test_a_masked_episode_moves_the_baseline_but_its_tokens_do_not_matter():
    def gradient_with(reward, tokens):
        masked = record(response_tokens=tokens, reward=reward).replace(action_mask=[False] * 5)
        return gradient(
            Learner(tiny.policy(), GRPO(), TrainerConfig()),
            [Group(id="a", experiences=[record(logprobs=None), masked])],
        )[1]

    torch.testing.assert_close(gradient_with(0, (1, 1)), gradient_with(0, (9, 9)))
    assert gradient_with(0, (1, 1))["model.norm.weight"].any()
    assert not gradient_with(1, (1, 1))["model.norm.weight"].any()


def test_a_non_finite_loss_never_reaches_the_weights_or_the_optimizer():
    learner = Learner(tiny.policy(), PoisonedGRPO(), TrainerConfig())
    with pytest.raises(NonFiniteError):
        learner.step(groups(), 1)
    torch.testing.assert_close(learner.policy.module.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)
    assert not learner.optimizer.state
    assert all(parameter.grad is None for parameter in learner.parameters.values())


def test_the_learning_rate_warms_up():
    learner = Learner(tiny.policy(), GRPO(), TrainerConfig(learning_rate=1e-3, warmup_steps=2))
    assert [learner.step(groups(), step).metrics["train/learning_rate"] for step in (1, 2, 3)] == [5e-4, 1e-3, 1e-3]


def test_a_later_update_that_is_not_finite_is_left_out_and_counted():
    learner = Learner(tiny.policy(), PoisonedGRPO(poisoned=["1"]), TrainerConfig(mini_batches=3, learning_rate=1e-3))
    metrics = learner.step(groups(), 1).metrics
    assert metrics["train/skipped_updates"] == 1
    assert {int(state["step"]) for state in learner.optimizer.state.values()} == {2}
    assert all(parameter.isfinite().all() for parameter in learner.parameters.values())
