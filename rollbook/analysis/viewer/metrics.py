"""Metrics over steps, thinned to what a chart can show."""

from typing import Any

import sqlalchemy as sa

from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.utils.text import sanitize_text

POINTS = 300
USUAL = (
    "rollout/reward",
    "eval/reward",
    "eval/loss",
    "eval/win_rate",
    "train/loss",
    "rollout/truncated",
    "rollout/response_tokens",
    "rollout/entropy",
    "train/logprob_gap",
    "train/grad_norm",
    "time/step",
)


def curves(db: Database, others: list[str]) -> dict[str, Any]:
    """Each point is a stretch of steps: its last step, and its mean, least and greatest value, so no spike is lost."""
    step, name, value = measurements.c.step, measurements.c.name, measurements.c.value
    wanted = dict.fromkeys([*USUAL, *map(sanitize_text, others)])
    stretch = sa.literal_column(f"step / {run_state.last_step(db) // POINTS + 1}", sa.BigInteger)
    query = sa.select(name, sa.func.max(step), sa.func.avg(value), sa.func.min(value), sa.func.max(value))
    series: dict[str, list[Any]] = {each: [] for each in wanted}
    for own, *point in db.execute(query.where(name.in_(wanted), value.is_not(None)).group_by(name, stretch)):
        series[own].append(point)
    return {
        "curves": {own: sorted(points) for own, points in series.items() if points},
        "metrics": sorted(db.execute(sa.select(name).distinct()).scalars()),
    }
