"""Refuse groups of one episode under an algorithm that compares episodes: their gradient would always be zero."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollbook import plugins
from rollbook.config import Config
from rollbook.errors import ConfigError
from rollbook.experience import Experience, Group
from rollbook.trainer.algorithms.base import Algorithm

NO_BASELINE = "A group of one episode has no baseline under {}, so every advantage and the gradient would be 0."
ALTERNATIVE = "or set trainer.algorithm to ppo, which learns its baseline"


def check_group_size(config: Config) -> None:
    """Refuse the config before anything is generated, where the config alone decides.

    It does not for a game, which has an episode for each seat, nor for a custom algorithm, which may need real records.
    The trainer checks those on their first batch.
    """
    name, _ = plugins.split("algorithm", config.trainer.algorithm)
    is_language_model = plugins.split("policy", config.model.policy)[0] == "language"
    generates = config.purpose == "rollouts" and config.train_sets()
    if config.explorer.group_size > 1 or not generates or not is_language_model or ":" in name:
        return
    tokens, mask, step_rewards = np.zeros(3, np.int32), np.array([False, True, True]), np.array([0.0, 1.0, 0.0])
    record = Experience(tokens=tokens, action_mask=mask, step_rewards=step_rewards, finish_reason="stop")
    if needs_larger_groups(plugins.build("algorithm", config.trainer.algorithm), [Group(id="1", experiences=[record])]):
        raise ConfigError(
            f"explorer.group_size is 1. {NO_BASELINE.format(name)} Set explorer.group_size to 2 or more, {ALTERNATIVE}."
        )


def needs_larger_groups(algorithm: Algorithm, singles: Sequence[Group]) -> bool:
    """Whether the algorithm gives these groups of one episode no advantage, however their rewards differ."""
    if algorithm.needs_values or not algorithm.needs_reward:
        return False
    groups = [
        replace(group, experiences=[record.replace(reward=reward) for record in group.experiences])
        for group in singles
        for reward in (-1.0, 1.0)
    ]
    credit = copy.deepcopy(algorithm).credit(groups, [])  # a copy, since it may keep a running baseline
    return not any(np.any(advantages) for of_group in credit for advantages in of_group["advantages"])
