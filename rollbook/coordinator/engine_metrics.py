"""Carry the engines' metrics to the trainer, which logs them with its next step.

Explorers add to one key of the run's state, and the trainer empties it. Neither write needs to be durable.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping

from rollbook.buffer.storages.database import Database
from rollbook.coordinator import run_state
from rollbook.coordinator.workers import Worker

_KEY = "engine_metrics"  # by explorer id: what `Engine.take_metrics` has returned since the trainer last looked
_REPORT_EVERY = 1.0  # seconds, while an explorer is busy


class Reporter:
    """An explorer's end."""

    def __init__(self, worker: Worker, take_metrics: Callable[[], Mapping[str, float]]) -> None:
        self._worker, self._take_metrics, self._due = worker, take_metrics, 0.0

    async def report(self, now: bool) -> None:
        """Nothing is written if the engine has been idle since the last report."""
        if (now or time.monotonic() >= self._due) and (metrics := self._take_metrics()).get("seconds"):
            self._due = time.monotonic() + _REPORT_EVERY
            await self._worker.write(add, self._worker.id, metrics, durable=False)

    @contextlib.asynccontextmanager
    async def leaving_out(self) -> AsyncIterator[None]:
        """For an evaluation, whose generation is no part of a step."""
        await self.report(now=True)
        yield
        self._take_metrics()


def add(db: Database, explorer_id: str, metrics: Mapping[str, float]) -> None:
    db.serialize()
    by_explorer = run_state.get(db, _KEY) or {}
    totals = by_explorer.setdefault(explorer_id, {})
    for name, value in metrics.items():
        before = totals.get(name, 0)
        totals[name] = max(before, value) if name == "peak_memory_bytes" else before + value
    run_state.put(db, _KEY, by_explorer)


def take(db: Database) -> dict[str, float]:
    """Explorers work side by side, so their rates add up, and the time and the memory are the largest of any."""
    db.serialize()
    explorers = [totals for totals in (run_state.get(db, _KEY) or {}).values() if totals.get("seconds")]
    if not explorers:
        return {}
    run_state.put(db, _KEY, None)
    metrics = {
        "time/generate": max(totals["seconds"] for totals in explorers),
        "rollout/tokens_per_second": sum(totals.get("tokens", 0) / totals["seconds"] for totals in explorers),
    }
    if preemptions := [totals["preemptions"] for totals in explorers if "preemptions" in totals]:
        metrics["rollout/preemptions"] = float(sum(preemptions))
    if peak := max(totals.get("peak_memory_bytes", 0) for totals in explorers):
        metrics["memory/explorer_peak_gb"] = peak / 1e9
    return metrics
