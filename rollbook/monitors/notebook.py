"""A run's progress and its reward curve as HTML, which a Jupyter cell shows and keeps up to date."""

import html
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import sqlalchemy as sa

from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.database import Database
from rollbook.monitors.progress import Progress

Curves = Mapping[str, Sequence[tuple[int, float]]]  # the steps and the values of each metric

MAX_POINTS = 200  # A longer curve is averaged down to this many.
_WIDTH, _HEIGHT, _MARGIN = 560, 200, 50
_COLORS = ("#3b82f6", "#f59e0b")


class NotebookDisplay:
    def __init__(self, read_curves: Callable[[], Curves]) -> None:
        from IPython.display import DisplayHandle

        self._read_curves = read_curves
        self._shown: Progress | None = None
        self._handle = DisplayHandle()
        self._handle.display({"text/plain": "The run is starting."}, raw=True)

    def update(self, progress: Progress) -> None:
        if progress != self._shown:
            self._shown = progress
            content = {"text/html": render(progress, self._read_curves()), "text/plain": progress.steps_text()}
            self._handle.update(content, raw=True)

    def write(self, line: str) -> None:
        print(line, flush=True)


def read_curves(db: Database) -> Curves:
    """Return the training and held-out rewards, or the losses of a run that has no rewards."""
    for names in (("rollout/reward", "eval/reward"), ("train/loss", "eval/loss")):
        query = sa.select(measurements).where(measurements.c.name.in_(names), measurements.c.value.is_not(None))
        if rows := db.execute(query.order_by(measurements.c.step)).all():
            return {name: [(row.step, row.value) for row in rows if row.name == name] for name in names}
    return {}


def render(progress: Progress, curves: Curves) -> str:
    amount = f' value="{progress.step}" max="{progress.total_steps}"' if progress.total_steps else ""
    parts = [f'<progress{amount} style="width:20em"></progress> {progress.steps_text()}', progress.metrics_text()]
    parts += [f"<b>{label}:</b> {html.escape(status)}" for label, status in progress.activities()]
    parts.append(_chart(curves))
    for label, text in progress.sample.parts() if progress.sample else ():
        parts.append(f"<b>{label}:</b> <code>{html.escape(text)}</code>")  # MathJax leaves code as it is.
    return "".join(f"<div>{part}</div>" for part in parts if part)


def _chart(curves: Curves) -> str:
    """Draw the curves as SVG, which needs neither a plotting library nor a notebook extension."""
    points_by_name = {name: _averaged(points) for name, points in curves.items() if points}
    if not points_by_name:
        return ""
    last_step = max(1, *(points[-1][0] for points in curves.values() if points))
    values = np.concatenate(list(points_by_name.values()))[:, 1]
    low, high = values.min(), values.max()
    top, bottom, right = 25, _HEIGHT - 25, _WIDTH - 10
    shapes = [
        f'<path d="M{_MARGIN} {top}V{bottom}H{right}" fill="none" stroke="gray"/>',
        f'<text x="{_MARGIN - 5}" y="{top + 4}" text-anchor="end">{high:.3g}</text>',
        f'<text x="{_MARGIN - 5}" y="{bottom}" text-anchor="end">{low:.3g}</text>',
        f'<text x="{_MARGIN}" y="{bottom + 16}">0</text>',
        f'<text x="{right}" y="{bottom + 16}" text-anchor="end">step {last_step}</text>',
    ]
    for index, (name, color) in enumerate(zip(curves, _COLORS, strict=True)):
        if (points := points_by_name.get(name)) is None:
            continue
        xs = _MARGIN + points[:, 0] / last_step * (right - _MARGIN)
        ys = bottom - (points[:, 1] - low) / (high - low or 1) * (bottom - top)
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
        shapes += [
            f'<polyline points="{line}" fill="none" stroke="{color}" stroke-width="2"/>',
            f'<circle cx="{xs[-1]:.1f}" cy="{ys[-1]:.1f}" r="3" fill="{color}"/>',
            f'<text x="{_MARGIN + 130 * index}" y="14" fill="{color}">{name}</text>',
        ]
    return f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="12" fill="currentColor">{"".join(shapes)}</svg>'


def _averaged(points: Sequence[tuple[int, float]]) -> np.ndarray:
    return np.array([bucket.mean(0) for bucket in np.array_split(np.array(points), min(len(points), MAX_POINTS))])
