"""The built-in task sampler, which prefers tasks that the model solves some of the time, and a sampler's history."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, pvariance

import numpy as np
from pydantic import Field

from rollbook.experience import Task
from rollbook.plugins import Options
from rollbook.utils.rounding import at_least

# A few visits can make a cohort look wholly uniform or wholly split. These bounds keep its prior from being certain.
MIN_CORRELATION, MAX_CORRELATION = 0.02, 0.9

Visits = Sequence[Sequence[float]]  # the rewards of each visit's episodes, from the oldest visit to the newest


class NoReward(float):
    """Stands in for the reward of an episode that got none. It never counts as a pass, whatever its value is."""


def fill_missing(rewards: Sequence[float | None]) -> list[float]:
    """Count an episode without a reward as the visit's lowest reward, and at most as 0, as evaluation does."""
    lowest = NoReward(min([0.0, *(reward for reward in rewards if reward is not None)]))
    return [lowest if reward is None else reward for reward in rewards]


def mean_reward(rewards: Sequence[float | None]) -> float | None:
    """Return the mean of a visit's rewards, with the missing ones filled in."""
    return math.fsum(reward / len(rewards) for reward in fill_missing(rewards)) if rewards else None


class History(list[list[float]]):
    """The rewards of a task's earlier visits. `peers` has the latest visits of the other tasks in its cohort."""

    def __init__(self, visits: Iterable[list[float]] = (), peers: Visits = ()) -> None:
        super().__init__(visits)
        self.peers = peers


class Curriculum(Options):
    """Draws a pass rate from the task's Beta posterior, and scores its nearness to `target`, as MoPPS does."""

    target: float = Field(0.5, ge=0, le=1)  # the preferred pass rate
    decay: float = Field(1.0, ge=0, le=1)  # Each visit multiplies the weight of the earlier ones by this.
    pass_reward: float = 1.0  # the lowest reward that counts as a pass
    by: str | None = Field(None, min_length=1)  # Tasks with the same value in this column are a cohort.

    def __call__(self, task: Task, history: Visits, rng: np.random.Generator) -> float:
        return -abs(rng.beta(*self.posterior(history)) - self.target)

    def posterior(self, history: Visits) -> tuple[float, float]:
        """Return the two parameters of the Beta distribution of a task's pass rate."""
        alpha, beta = self._prior(history.peers if isinstance(history, History) else ())
        passes, misses = self._decayed_counts(history)
        return alpha + passes, beta + misses

    def _prior(self, peers: Visits) -> tuple[float, float]:
        """Fit a Beta distribution to the cohort's pass rates by their moments. Without peers, it is uniform.

        The more the tasks of a cohort differ, the weaker the prior is. A level whose tasks are each either always or
        never solved has a mean of one half too, and must not be taken for one that gives signal.
        """
        passes, misses = self._decayed_counts(peers)
        evidence = passes + misses + 2
        strength = min(evidence, 1 / self._correlation(peers) - 1)
        return strength * (passes + 1) / evidence, strength * (misses + 1) / evidence

    def _correlation(self, visits: Visits) -> float:
        """Estimate the correlation between the outcomes of two episodes of one task, from the spread of the visits."""
        rates = [self._passes(rewards) / len(rewards) for rewards in visits if len(rewards) > 1]
        if len(set(rates)) < 2:
            return MIN_CORRELATION
        mean = fmean(rates)
        spread = pvariance(rates) / (mean * (1 - mean))
        by_chance = fmean(1 / len(rewards) for rewards in visits if len(rewards) > 1)  # the spread of identical tasks
        return min(max((spread - by_chance) / (1 - by_chance), MIN_CORRELATION), MAX_CORRELATION)

    def _decayed_counts(self, visits: Visits) -> tuple[float, float]:
        passes = misses = 0.0
        for rewards in visits:
            passed = self._passes(rewards)
            passes, misses = self.decay * passes + passed, self.decay * misses + len(rewards) - passed
        return passes, misses

    def _passes(self, rewards: Sequence[float]) -> int:
        return sum(not isinstance(reward, NoReward) and at_least(reward, self.pass_reward) for reward in rewards)
