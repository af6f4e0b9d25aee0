"""Forward a run's new metrics from the buffer to each monitor. Threads of the trainer's process do this."""

import itertools
import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rollbook import plugins
from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.config import Config
from rollbook.config.resume import canonical_spec
from rollbook.coordinator import run_state, workers
from rollbook.errors import hide_passwords_in
from rollbook.utils.polling import Poller
from rollbook.utils.subprocess_worker import SubprocessWorker

log = logging.getLogger(__name__)

POLL_INTERVAL = 2.0  # seconds
CALL_TIMEOUT = 120.0  # seconds for one call of a monitor
MAX_ATTEMPTS = 3
PAGE_ROWS = 20_000

StepMetrics = list[tuple[int, dict[str, float]]]
_monitor: Any = None  # the user's or built-in monitor, set only in its own process


@contextmanager
def run_monitors(config: Config, storage: Storage) -> Iterator[None]:
    """Forward metrics during the block. If it finishes the run, also wait for a running explorer's last evaluation."""
    done = threading.Event()
    threads = [
        threading.Thread(target=_forward, args=(config, storage, spec, done), daemon=True) for spec in config.monitors
    ]
    for thread in threads:
        thread.start()
    try:
        yield
        poller = Poller()
        while threads and config.eval_sets() and storage.write(_evaluation_is_coming, durable=False):
            poller.sleep("the last evaluation, to show it on the monitors")
    finally:
        done.set()
        for thread in threads:
            thread.join(CALL_TIMEOUT)


def _forward(config: Config, storage: Storage, spec: plugins.Spec, done: threading.Event) -> None:
    """Feed one monitor until `done` is set. Its position is kept in the buffer, so it survives failures and resumes."""
    process = SubprocessWorker()
    cursors_key = f"monitor:{json.dumps(canonical_spec('monitor', spec), sort_keys=True)}"
    settings = hide_passwords_in(config.model_dump(mode="json", exclude={"buffer": {"url"}}))
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            process.run(CALL_TIMEOUT, _start, spec, config.run_dir, settings)
            while True:
                was_done = done.is_set()
                steps, cursors = storage.read(_new_metrics, cursors_key)
                if steps:
                    process.run(CALL_TIMEOUT, _log, steps)
                    storage.write(run_state.put, cursors_key, cursors, durable=False)
                elif was_done:
                    process.run(CALL_TIMEOUT, _close)
                    return
                done.wait(POLL_INTERVAL)
        except Exception as error:
            outlook = "It will be restarted" if attempt < MAX_ATTEMPTS else "Training continues without it"
            log.warning("The monitor %s failed: %s. %s.", plugins.label("monitor", spec), error, outlook)
        finally:
            process.close()
        done.wait(POLL_INTERVAL * 5**attempt)


def _new_metrics(db: Database, cursors_key: str) -> tuple[StepMetrics, list[int]]:
    """Return a page of the metrics that a monitor has not seen, and the cursors to store once it has.

    Training and evaluation each write whole steps in order, but at their own pace, so each has a cursor.
    """
    cursors: list[int] = run_state.get(db, cursors_key) or [-1, -1]
    is_evaluation = measurements.c.name.like("eval/%")
    new_steps: StepMetrics = []
    for index, condition in enumerate((~is_evaluation, is_evaluation)):
        query = sa.select(measurements).where(condition, measurements.c.step > cursors[index])
        rows = db.execute(query.order_by(measurements.c.step).limit(PAGE_ROWS)).all()
        by_step = itertools.groupby(rows, lambda row: row.step)
        steps = [(step, {row.name: row.value for row in step_rows}) for step, step_rows in by_step]
        if len(rows) == PAGE_ROWS and len(steps) > 1:  # The page may end in the middle of its last step.
            steps.pop()
        if steps:
            new_steps += steps
            cursors[index] = steps[-1][0]
    return sorted(new_steps, key=lambda step_metrics: step_metrics[0]), cursors


def _evaluation_is_coming(db: Database) -> bool:
    db.lock_exclusively()
    finished, evaluated = run_state.get_many(db, run_state.FINISHED, run_state.EVALUATED)
    if not finished or evaluated == finished["step"]:
        return False
    return any(row.role == "explorer" for row in workers.remove_dead(db))


def _start(spec: plugins.Spec, run_dir: Path, settings: dict[str, object]) -> None:
    global _monitor
    _monitor = plugins.build("monitor", spec)
    _monitor.start(run_dir, settings)


def _log(steps: StepMetrics) -> None:
    for step, metrics in steps:
        _monitor.log(step, metrics)


def _close() -> None:
    _monitor.close()
