"""Which evaluated version is the best, and whether training should stop early.

Both follow from the stored metrics alone, so they survive any crash, and hold however far evaluation lags behind.
"""

import itertools
import math
from typing import NamedTuple

import sqlalchemy as sa

from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.database import Database
from rollbook.config.schema import EvaluationConfig
from rollbook.coordinator import setting_changes
from rollbook.errors import ConfigError, suggest

_IS_EVALUATION = measurements.c.name.like("eval/%")


class Best(NamedTuple):
    """The best of a series of evaluations that can be compared. On a tie, it is the earliest."""

    step: int
    metric: str
    value: float
    longest_wait: int  # the most evaluations in a row that did not improve on those before them

    def __str__(self) -> str:
        return f"step {self.step}, with {self.metric} {self.value:.4g}"


def best_of_each_series(db: Database, settings: EvaluationConfig) -> list[Best]:
    """Return the best evaluations, oldest first. A new series starts when a change alters what is measured."""
    names = set(db.execute(sa.select(measurements.c.name).where(_IS_EVALUATION).distinct()).scalars())
    metric = settings.best_metric or ("eval/loss" if "eval/loss" in names else "eval/reward")
    # An evaluation in which no episode got a reward lacks most metrics, so it does not show that the name is wrong.
    if metric not in names and ("eval/loss" in names or {"eval/reward", "eval/reward_finished"} <= names):
        raise ConfigError(
            f"evaluation.best_metric is '{metric}', which no evaluation reports. {suggest(metric, names)}"
        )
    greater_is_better = settings.greater_is_better
    if greater_is_better is None:
        greater_is_better = not metric.endswith("loss")
    value = sa.func.max(sa.case((measurements.c.name == metric, measurements.c.value)))
    query = sa.select(measurements.c.step, value).where(_IS_EVALUATION).group_by(measurements.c.step)
    values = dict(db.execute(query.order_by(measurements.c.step)).all())
    bests = (
        _best({step: value for step, value in values.items() if start <= step < end}, metric, greater_is_better)
        for start, end in itertools.pairwise([*setting_changes.comparable_starts(db), math.inf])
    )
    return [best for best in bests if best]


def best(db: Database, settings: EvaluationConfig) -> Best | None:
    """Return the best evaluation of the newest series."""
    return next(reversed(best_of_each_series(db, settings)), None)


def is_out_of_patience(db: Database, settings: EvaluationConfig) -> bool:
    """Return whether `patience` evaluations in a row did not improve. A later, better one does not take that back."""
    if not settings.patience or not (newest := best(db, settings)):
        return False
    return newest.step >= setting_changes.comparable_since(db) and newest.longest_wait >= settings.patience


def _best(values: dict[int, float | None], metric: str, greater_is_better: bool) -> Best | None:
    sign = 1 if greater_is_better else -1
    best_step, best_score, wait, longest_wait = None, -math.inf, 0, 0
    for step, value in values.items():
        if value is not None and sign * value > best_score:
            best_step, best_score, wait = step, sign * value, 0
        elif best_step is not None:
            wait += 1
            longest_wait = max(longest_wait, wait)
    return None if best_step is None else Best(best_step, metric, sign * best_score, longest_wait)
