"""An algorithm of the user's that extends a built-in one."""

import pytest

from rollbook.config.schema import TrainerConfig
from rollbook.trainer.algorithms.grpo_variants import GSPO
from rollbook.trainer.learner import Learner
from tests import tiny
from tests.trainer.algorithms.test_formulas import groups
from tests.trainer.test_learner import backward


class SequenceWeighted(GSPO):
    def loss(self, tokens):
        weights = tokens.episode_sums(tokens.old_logprobs - tokens.sampled).exp().clamp(max=2)[tokens.episodes]
        loss, metrics = super().loss(tokens)
        return weights * loss, metrics


def test_a_subclass_of_gspo_sees_whole_episodes_however_small_the_micro_batches():
    learners = (
        Learner(tiny.policy(), SequenceWeighted(), TrainerConfig(micro_batch_tokens=size)) for size in (1, 4096)
    )
    split, whole = (backward(learner, groups()[:1])["loss"] for learner in learners)
    assert split == pytest.approx(whole, abs=1e-5)
