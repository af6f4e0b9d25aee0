"""Mixtures of experts: the router loss against transformers' own, and the logprob gap in bfloat16."""

import numpy as np
import pytest
import torch

from rollbook.config.schema import TrainerConfig
from rollbook.errors import ConfigError
from rollbook.trainer.algorithms.grpo import GRPO
from rollbook.trainer.algorithms.sft_dpo import DPO
from rollbook.trainer.guards import HALF_PRECISION_GAP, is_beyond_noise
from rollbook.trainer.learner import Learner
from tests import tiny
from tests.trainer import routing
from tests.trainer.test_learner import gradient, groups


def auxiliary_loss(model, records):
    """Return transformers' loss on one padded batch of the tokens that come before each record's last trained one."""
    contexts = [torch.tensor(record.tokens[: np.flatnonzero(record.action_mask)[-1]]).long() for record in records]
    tokens = torch.nn.utils.rnn.pad_sequence(contexts, batch_first=True)
    mask = torch.arange(tokens.shape[1]) < torch.tensor(list(map(len, contexts)))[:, None]
    return model(input_ids=tokens, attention_mask=mask.long(), output_router_logits=True).aux_loss


@pytest.mark.parametrize(
    ("architecture", "algorithm", "share_prefixes", "settings"),
    [
        ("qwen3_moe", GRPO(), True, {}),
        ("qwen3_moe", GRPO(), False, {"micro_batch_tokens": 100}),
        ("mixtral", DPO(), True, {"micro_batch_tokens": 40}),
        ("gpt_oss", GRPO(), True, {"micro_batch_tokens": 40, "gradient_checkpointing": True}),
        ("qwen3_5_moe", GRPO(), True, {}),
    ],
)
def test_the_router_loss_is_that_of_transformers_on_the_whole_update(architecture, algorithm, share_prefixes, settings):
    def update(coef):
        policy = tiny.policy(architecture, share_prefixes=share_prefixes)
        return gradient(Learner(policy, algorithm, TrainerConfig(router_loss_coef=coef, **settings)), groups())

    model = tiny.model(architecture)
    expected = auxiliary_loss(model, [record for group in groups() for record in group.experiences])
    (0.5 * expected).backward()
    (metrics, with_loss), (plain_metrics, without_loss) = update(0.5), update(0)
    assert metrics == pytest.approx(plain_metrics | {"router_loss": expected.item()}, abs=1e-5)
    for name, parameter in model.named_parameters():
        added = 0 if parameter.grad is None else parameter.grad
        torch.testing.assert_close(with_loss[name], without_loss[name] + added, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "glm4_moe"])
def test_the_router_loss_is_refused_for_a_model_that_has_none(architecture):
    with pytest.raises(ConfigError, match="no load-balancing loss"):
        Learner(tiny.policy(architecture), GRPO(), TrainerConfig(router_loss_coef=0.01))


def test_the_default_guard_allows_routing_flips_in_bfloat16_and_catches_faults():
    flips, gaps = routing.measure(routing.expert_model(layers=4, experts=8, top_k=2), responses=16, length=12)
    assert flips > 0
    stopped = [name for name, gap in gaps.items() if is_beyond_noise(gap, HALF_PRECISION_GAP, outliers=4)]
    assert stopped == ["experts in the wrong order", "the wrong temperature"]
