"""Carry the engines' metrics to the trainer, which logs them with its next step.

Each explorer adds to its own key of the run's state, and the trainer takes them all. Both delete what they read, so
neither needs the run's lock. Neither write needs to be durable.
"""

import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping

import sqlalchemy as sa

from rollbook.buffer import schema
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.coordinator.workers import Worker

_PREFIX = "engine_metrics/"  # An explorer's key holds the sums of `Engine.take_metrics` since the trainer took them.
_DELETE = schema.run_state.delete().returning(schema.run_state.c.value)
_TAKE_ONE = _DELETE.where(schema.run_state.c.key == sa.bindparam("explorer_key", ""))
_TAKE_ALL = _DELETE.where(schema.run_state.c.key.startswith(_PREFIX))
_REPORT_EVERY = 1.0  # seconds, while an explorer is busy


class Reporter:
    """Adds one explorer's engine metrics to the run's state."""

    def __init__(self, worker: Worker, take_metrics: Callable[[], Mapping[str, float]]) -> None:
        self._worker = worker
        self._take_metrics = take_metrics
        self._next_report = 0.0

    async def report(self, now: bool) -> None:
        """Store the engine's new metrics, if it has been busy. Unless `now` is set, do so at most once a second."""
        if not now and time.monotonic() < self._next_report:
            return
        metrics = self._take_metrics()
        if metrics.get("seconds"):
            self._next_report = time.monotonic() + _REPORT_EVERY
            await self._worker.write(add, self._worker.id, metrics, durable=False)

    @contextlib.asynccontextmanager
    async def leaving_out(self) -> AsyncIterator[None]:
        """Discard the metrics of what is generated in this block. A lone evaluation is no part of a step."""
        await self.report(now=True)
        yield
        self._take_metrics()


def add(db: Database, explorer_id: str, metrics: Mapping[str, float]) -> None:
    stored = db.fetch(_TAKE_ONE, explorer_key=_PREFIX + explorer_id)
    totals = json.loads(stored[0][0]) if stored else {}
    for name, value in metrics.items():
        previous = totals.get(name, 0)
        totals[name] = max(previous, value) if name == "peak_memory_bytes" else previous + value
    run_state.put(db, _PREFIX + explorer_id, totals)


def take(db: Database) -> dict[str, float]:
    """Return and clear the metrics that explorers have reported.

    Explorers work in parallel, so their rates are summed, while time and memory are the maximum over explorers.
    """
    explorers = [totals for totals in map(json.loads, db.execute(_TAKE_ALL).scalars()) if totals.get("seconds")]
    if not explorers:
        return {}
    metrics = {
        "time/generate": max(totals["seconds"] for totals in explorers),
        "rollout/tokens_per_second": sum(totals.get("tokens", 0) / totals["seconds"] for totals in explorers),
    }
    if preemptions := [totals["preemptions"] for totals in explorers if "preemptions" in totals]:
        metrics["rollout/preemptions"] = float(sum(preemptions))
    if peak := max(totals.get("peak_memory_bytes", 0) for totals in explorers):
        metrics["memory/explorer_peak_gb"] = peak / 1e9
    return metrics
