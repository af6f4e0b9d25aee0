"""The data of the overview's charts: downsampled metrics, and where each step's time goes."""

from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.utils.text import sanitize_text

CURVE_POINTS = 300
DEFAULT_METRICS = (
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
_TIME_PARTS = ("time/train", "time/publish", "time/generate", "time/load_weights")


class Point(NamedTuple):
    """A metric over a range of steps. The minimum and maximum keep a spike visible."""

    step: int  # the last in the range that has a value
    mean: float
    minimum: float
    maximum: float
    values: int


def read_curves(db: Database, extra_metrics: list[str]) -> dict[str, object]:
    """Return the curves of the default and the extra metrics, the timeline, and the names of all metrics."""
    step, name, value = measurements.c["step", "name", "value"]
    shown = [sanitize_text(metric) for metric in (*DEFAULT_METRICS, *extra_metrics)]
    last_step = run_state.last_step(db)
    stride = last_step // CURVE_POINTS + 1
    curves: dict[str, dict[int, Point]] = {metric: {} for metric in (*shown, *_TIME_PARTS)}
    aggregates = (sa.func.max(step), sa.func.avg(value), sa.func.min(value), sa.func.max(value), sa.func.count())
    query = sa.select(name, *aggregates).where(name.in_(list(curves)), value.is_not(None))
    for metric, *point in db.execute(query.group_by(name, sa.literal_column(f"step / {stride}", sa.BigInteger))):
        curves[metric][point[0] // stride] = Point(*point)
    return {
        "curves": {metric: sorted(curves[metric].values()) for metric in shown if curves[metric]},
        "stride": stride,
        "timeline": _timeline(curves),
        "metrics": sorted(db.execute(sa.select(name).distinct()).scalars()),
    }


def _timeline(curves: Mapping[str, Mapping[int, Point]]) -> list[dict[str, float]]:
    """Return the mean seconds per step of each part. A part that only some steps have is spread over all of them."""
    timeline = []
    for bucket, whole in sorted(curves["time/step"].items()):
        parts = {metric.removeprefix("time/"): curves[metric].get(bucket) for metric in _TIME_PARTS}
        seconds = {part: point.mean * point.values / whole.values if point else 0.0 for part, point in parts.items()}
        timeline.append({"step": whole.step, "total": whole.mean, **seconds})
    return timeline
