"""Each loss and its gradient, in micro-batches on the prefix tree, must equal the formula on a padded batch."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch

from rollbook import Group, plugins
from rollbook.config.schema import TrainerConfig
from rollbook.experience import WrittenGroup
from rollbook.trainer.algorithms.ppo import PPO
from rollbook.trainer.learner import Learner
from tests import tiny
from tests.policy.test_scoring import batch, reference
from tests.records import record
from tests.trainer.test_learner import backward

SIZES = (6, 6, 6)  # episodes in each group; the first has two turns


@functools.cache
def exact_logprobs():
    model = tiny.model()
    return [reference(model, [sample]).detach().numpy() for sample in batch()]


def groups(drift=0.3):
    rng, records = np.random.default_rng(1), []
    for sample, exact in zip(batch(), exact_logprobs(), strict=True):
        logprobs = np.zeros(len(sample.tokens))
        logprobs[sample.action_mask] = exact + rng.normal(0, drift, len(exact))
        records.append(sample.replace(reward=rng.normal(), logprobs=logprobs))
    records[:2] = [r.replace(episode_id="e", turn=turn, reward=2.0) for turn, r in enumerate(records[:2])]
    return [Group(id=str(n), experiences=records[a:b]) for n, (a, b) in enumerate([(0, 7), (7, 13), (13, 19)])]


class Plain:
    """Each episode's logprobs now, at the start of the step, at sampling and under another model, and its reward."""

    def __init__(self, batch_groups, moved=0.0):
        self.model, other = tiny.model(), tiny.model(seed=1)
        records = [turn for group in batch_groups for turn in group.experiences]
        self.episodes = [records[:2], *([turn] for turn in records[2:])]
        self.new = [reference(self.model, episode) for episode in self.episodes]
        self.other = [reference(other, episode).detach() for episode in self.episodes]
        self.sampled = [torch.tensor(np.concatenate([r.logprobs[r.action_mask] for r in e])) for e in self.episodes]
        self.old = [new.detach() + moved * torch.randn_like(new) for new in self.new]
        self.rewards = torch.tensor([episode[0].reward for episode in self.episodes]).view(3, 6)
        self.centred = (self.rewards - self.rewards.mean(1, keepdim=True)).flatten()
        self.scaled = self.centred / (self.rewards.std(1) + 1e-4).repeat_interleave(6)
        self.tokens = sum(map(len, self.new))

    def per_episode(self, function, advantages):
        return [function(new, old, a) for new, old, a in zip(self.new, self.old, advantages, strict=True)]

    def weighted(self, function, advantages, cap=1e9):
        """Return `per_episode`, times the truncated importance weights."""
        terms = zip(self.per_episode(function, advantages), self.old, self.sampled, strict=True)
        return [loss * (old - sampled).exp().clamp(max=cap) for loss, old, sampled in terms]


def clipped(ratio, advantage, low=0.2, high=0.2):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def per_token(new, old, advantage):
    return clipped((new - old).exp(), advantage)


def rloo(p):
    others = [(row.sum() - row[i]) / 5 for row in p.rewards for i in range(6)]
    return sum(losses.sum() for losses in p.weighted(per_token, p.rewards.flatten() - torch.stack(others))) / 18


def opmd(p, baseline):
    return -sum(p.per_episode(lambda new, _, a: a * new.sum(), (p.rewards - baseline).flatten())) / 18 / 1.5


def pairwise(p):
    log_ratios = p.weighted(lambda new, old, _: new - old, p.scaled, cap=2)
    d = p.rewards - 0.5 * torch.stack([episode.sum() for episode in log_ratios]).view(3, 6)
    return sum((a - b) ** 2 for row in d for a, b in itertools.combinations(row, 2)) / 3 / 1.5**2


def gspo(p):
    """The paper's GSPO-token form, in which each token carries its own gradient and so can have its own weight."""

    def episode(new, old, advantage):
        return clipped((new - old).mean().exp().detach() * (new - new.detach()).exp(), advantage, 0.1, 0.15)

    return sum(losses.mean() for losses in p.weighted(episode, p.scaled, cap=2)) / 18


def dpo(p):
    gains = torch.stack([(new - other).sum() for new, other in zip(p.new, p.other, strict=True)]).view(3, 6)
    margins = [row[r.argmax()] - row[r.argmin()] for row, r in zip(gains, p.rewards, strict=True)]
    return sum(torch.log(1 + torch.exp(-0.3 * margin)) for margin in margins) / 3


def with_kl(estimate):
    def loss(p):
        pairs = zip(p.weighted(per_token, p.scaled), p.new, p.other, strict=True)
        return sum((losses + 0.1 * estimate(new - other)).mean() for losses, new, other in pairs) / 18

    return loss


LOOSE = {"importance_cap": 1e9}
FORMULAS = {
    "dr_grpo": (
        {"name": "grpo", "normalize_std": False, "aggregate": "episode_sum", **LOOSE},
        lambda p: sum(losses.sum() for losses in p.weighted(per_token, p.centred)) / 18,
    ),
    "rloo": ({"name": "rloo", **LOOSE}, rloo),
    "dapo": (
        {"name": "dapo", **LOOSE},
        lambda p: torch.cat(p.weighted(lambda n, o, a: clipped((n - o).exp(), a, high=0.28), p.scaled)).mean(),
    ),
    "gspo": (
        {"name": "gspo", "clip_low": 0.1, "clip_high": 0.15},
        gspo,
    ),
    "cispo": (
        {"name": "cispo", "importance_cap": 1.2},
        lambda p: (
            -torch.cat(p.weighted(lambda n, o, a: (n - o).exp().clamp(max=1.2).detach() * a * n, p.scaled, 1.2)).mean()
        ),
    ),
    "opmd": ({"name": "opmd", "tau": 0.5}, lambda p: opmd(p, p.rewards.mean(1, keepdim=True))),
    "opmd_logavgexp": (
        {"name": "opmd", "tau": 0.5, "baseline": "logavgexp"},
        lambda p: opmd(p, 0.5 * ((p.rewards / 0.5).logsumexp(1, keepdim=True) - math.log(6))),
    ),
    "pairwise_opmd": ({"name": "pairwise_opmd", "tau": 0.5}, pairwise),
    "opd": (
        {"name": "opd", "teacher": "given", **LOOSE},
        lambda p: torch.cat(p.weighted(lambda n, o, teacher: per_token(n, o, teacher - n.detach()), p.other)).mean(),
    ),
    "sft": ("sft", lambda p: -torch.cat(p.new).mean()),
    "dpo": ({"name": "dpo", "beta": 0.3}, dpo),
    "k2": ({"name": "grpo", "kl_coef": 0.1, "kl_estimator": "k2", **LOOSE}, with_kl(lambda d: d**2 / 2)),
    "k1": (  # its value, with the score-function gradient of the KL
        {"name": "grpo", "kl_coef": 0.1, "kl_estimator": "k1", **LOOSE},
        with_kl(lambda d: d.detach() * (1 + d - d.detach())),
    ),
}


def learner_of(spec, micro_batch_tokens=30, architecture="llama", **settings):
    settings = TrainerConfig(micro_batch_tokens=micro_batch_tokens, **settings)
    return Learner(
        tiny.policy(architecture), plugins.build("algorithm", spec), settings, teacher=tiny.policy(architecture, 1)
    )


def gradient(parameters):
    return torch.cat([parameter.grad.flatten() for parameter in parameters])


def later_update(learner, batch_groups, old_logprobs):
    """Run backward as in an update after a step's first. `old_logprobs` are those of all the trained tokens."""
    terms, _ = learner._loss_terms(batch_groups)
    by_position, start = {}, 0
    for position, group in enumerate(batch_groups):
        ends = start + np.cumsum([r.action_mask.sum() for r in group.experiences])
        by_position[position] = [old_logprobs[a:b].numpy() for a, b in itertools.pairwise([start, *ends])]
        start = ends[-1]
    return learner._forward_backward.run(terms, by_position).metrics


def assert_agrees(learner, metrics, model, loss):
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
    ours, expected = gradient(learner.policy.module.parameters()), gradient(model.parameters())
    assert (ours - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("micro_batch_tokens", [30, 9999])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_loss_and_its_gradient_equal_the_formula(name, micro_batch_tokens):
    (spec, formula), plain = FORMULAS[name], Plain(groups())
    learner = learner_of(spec, micro_batch_tokens)
    assert_agrees(learner, backward(learner, groups()), plain.model, formula(plain))


@pytest.mark.parametrize("name", ["dr_grpo", "dapo", "gspo", "cispo", "pairwise_opmd", "opd"])
def test_a_later_update_is_clipped_against_the_start_of_the_step(name):
    (spec, formula), plain = FORMULAS[name], Plain(groups(), moved=0.3)
    learner = learner_of(spec)
    metrics = later_update(learner, groups(), torch.cat(plain.old))
    assert 0 < metrics.get("clipped", 0.5) < 1
    assert_agrees(learner, metrics, plain.model, formula(plain))


def test_on_policy_the_pairwise_gradient_is_parallel_to_opmds():
    gradients = []
    for name in ("opmd", "pairwise_opmd"):
        learner = learner_of(name)
        backward(learner, groups(drift=0))
        gradients.append(gradient(learner.parameters.values()))
    assert torch.cosine_similarity(*gradients, dim=0) > 1 - 1e-5


@pytest.mark.parametrize("architecture", ["llama", "cohere_logit_scale"])
def test_the_entropy_bonus_is_that_of_the_whole_distribution(architecture):
    records, model = batch(), tiny.model(architecture)
    logits = torch.cat(
        [model(torch.tensor(r.tokens[None]).long()).logits[0, :-1][r.action_mask[1:].tolist()] for r in records]
    )
    loss = -reference(model, records).mean() - 0.5 * torch.distributions.Categorical(logits=logits).entropy().mean()
    learner = learner_of({"name": "sft", "entropy_coef": 0.5}, architecture=architecture)
    assert_agrees(learner, backward(learner, [Group(id="g", experiences=records)]), model, loss)


@pytest.mark.parametrize("between", [0, 9])
def test_gae_runs_across_turns_and_observation_tokens_do_not_change_it(between):
    first = record([5], [6, 7], step_rewards=[0, 0, 0.5], reward=2.5, episode_id="e")
    second = record([5, 6, 7, *[8] * between], [9, 9], reward=2.5, episode_id="e", turn=1)
    values, rewards = [0.1, -0.2, 0.4, 0.3, 0], [0, 0.5, 0, 2]
    deltas = [rewards[t] + 0.9 * values[t + 1] - values[t] for t in range(4)]
    expected = [sum((0.9 * 0.8) ** (later - t) * deltas[later] for later in range(t, 4)) for t in range(4)]
    algorithm, group = PPO(gamma=0.9, lam=0.8, whiten=False), Group(id="g", experiences=[second, first])
    [credit] = algorithm.credit([group], [[np.array(values[2:4]), np.array(values[:2])]])
    np.testing.assert_allclose(np.concatenate(credit["advantages"][::-1]), expected)
    np.testing.assert_allclose(np.concatenate(credit["returns"][::-1]), np.add(expected, values[:4]))


def test_ppos_loss_has_whitened_advantages_and_a_clipped_value_term():
    learner, plain = learner_of({"name": "ppo", "lam": 1, "value_coef": 0.5, **LOOSE}), Plain(groups())
    weight, bias = learner.value_parameters.values()
    weight.data.normal_(std=0.1)
    terms, _ = learner._loss_terms(groups())
    bias.data += 0.3  # as an earlier update on this batch would have, past the clip

    def values(r):
        hidden = plain.model.model(torch.tensor(r.tokens[None]).long()).last_hidden_state[0, :-1][
            r.action_mask[1:].tolist()
        ]
        return torch.nn.functional.layer_norm(hidden, [32]) @ weight.detach()[0] + 0.3

    now = torch.cat([values(r) for episode in plain.episodes for r in episode])
    returns = torch.cat(
        [torch.full([len(new)], r.item()) for new, r in zip(plain.new, plain.rewards.flatten(), strict=True)]
    )
    before = now.detach() - 0.3
    whitened = (returns - before - (returns - before).mean()) / (returns - before).std(correction=0)
    value_loss = torch.maximum((now - returns) ** 2, (before + 0.2 - returns) ** 2) / 2
    surrogate = -(torch.cat(plain.new) - torch.cat(plain.sampled)).exp() * whitened
    loss = (surrogate + 0.5 * value_loss).mean()
    assert_agrees(learner, learner._forward_backward.run(terms).metrics, plain.model, loss)


def test_distillation_logs_each_records_mean_advantage_and_masked_tokens_give_none():
    plain, batch_groups = Plain(groups()), groups()
    advantages = learner_of({"name": "opd", "teacher": "given"}).step(batch_groups, 1).advantages
    assert advantages[2:] == pytest.approx(
        [(t - s).mean().item() for s, t in zip(plain.new, plain.other, strict=True)][1:], abs=1e-4
    )
    truncated = record(finish_reason="length").replace(action_mask=[0] * 5)
    with_truncated = [*batch_groups[:2], Group(id="2", experiences=[*batch_groups[2].experiences, truncated])]
    assert learner_of({"name": "opd", "teacher": "given"}).step(with_truncated, 1).advantages == [*advantages, 0]


@pytest.mark.parametrize(("expert", "weight"), [({"path": "unused", "weight": 0.25}, 0.25), (None, 1.0)])
def test_written_examples_add_their_sft_loss(expert, weight):
    examples = [
        WrittenGroup(id=f"written:{n}", experiences=[r.replace(reward=None, logprobs=None)])
        for n, r in enumerate(batch()[:3])
    ]
    learner, plain = learner_of({"name": "dapo", **LOOSE}, expert=expert), Plain(groups())
    loss = FORMULAS["dapo"][1](plain) - weight * reference(plain.model, batch()[:3]).mean()
    assert_agrees(learner, backward(learner, groups() + examples), plain.model, loss)
