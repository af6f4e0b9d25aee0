"""Beside the trainer, follow the buffer's metrics and hand the new ones to each monitor."""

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

EVERY = 2.0  # seconds between looks
TIMEOUT = 120.0  # for one call of a monitor
TRIES = 3
PAGE = 20_000  # rows

Steps = list[tuple[int, dict[str, float]]]
_monitor: Any = None  # in a monitor's process


@contextmanager
def run_monitors(config: Config, storage: Storage) -> Iterator[None]:
    """If the block finishes the run, the last evaluation is waited for, as long as an explorer is there to make it."""
    done = threading.Event()
    threads = [
        threading.Thread(target=_forward, args=(config, storage, each, done), daemon=True) for each in config.monitors
    ]
    for thread in threads:
        thread.start()
    try:
        yield
        wait = Poller()
        while threads and config.eval_sets() and storage.write(_evaluation_is_coming, durable=False):
            wait.sleep("the last evaluation, to show it on the monitors")
    finally:
        done.set()
        for thread in threads:
            thread.join(TIMEOUT)


def _forward(config: Config, storage: Storage, spec: plugins.Spec, done: threading.Event) -> None:
    """How far a monitor has got is kept in the buffer, so after a failure or a resume it carries on from there."""
    name, host = plugins.label("monitor", spec), SubprocessWorker()
    key = f"monitor:{json.dumps(canonical_spec('monitor', spec), sort_keys=True)}"
    settings = hide_passwords_in(config.model_dump(mode="json", exclude={"buffer": {"url"}}))
    for tries in range(1, TRIES + 1):
        try:
            host.run(TIMEOUT, _start, spec, config.run_dir, settings)
            while True:
                last = done.is_set()
                steps, cursors = storage.read(_unseen, key)
                if steps:
                    host.run(TIMEOUT, _log, steps)
                    storage.write(run_state.put, key, cursors, durable=False)
                elif last:
                    host.run(TIMEOUT, _close)
                    return
                done.wait(EVERY)
        except Exception as error:
            then = "It is started again" if tries < TRIES else "Training goes on without it"
            log.warning("the monitor %s failed: %s. %s", name, error, then)
        finally:
            host.close()
        done.wait(EVERY * 5**tries)


def _unseen(db: Database, key: str) -> tuple[Steps, list[int]]:
    """Training and evaluation each write a step's metrics at once and in order, so each has a cursor."""
    cursors: list[int] = run_state.get(db, key) or [-1, -1]
    evaluation = measurements.c.name.like("eval/%")
    found: Steps = []
    for side, condition in enumerate((~evaluation, evaluation)):
        query = sa.select(measurements).where(condition, measurements.c.step > cursors[side])
        rows = db.execute(query.order_by(measurements.c.step).limit(PAGE)).all()
        steps = [(step, {r.name: r.value for r in own}) for step, own in itertools.groupby(rows, lambda row: row.step)]
        if len(rows) == PAGE and len(steps) > 1:  # the last may be cut
            steps.pop()
        if steps:
            found += steps
            cursors[side] = steps[-1][0]
    return sorted(found, key=lambda each: each[0]), cursors


def _evaluation_is_coming(db: Database) -> bool:
    db.serialize()
    finished, evaluated = run_state.get_many(db, run_state.FINISHED, run_state.EVALUATED)
    return (
        bool(finished)
        and evaluated != finished["step"]
        and any(row.role == "explorer" for row in workers.remove_dead(db))
    )


def _start(spec: plugins.Spec, run_dir: Path, settings: dict[str, Any]) -> None:
    global _monitor
    _monitor = plugins.build("monitor", spec)
    _monitor.start(run_dir, settings)


def _log(steps: Steps) -> None:
    for step, metrics in steps:
        _monitor.log(step, metrics)


def _close() -> None:
    _monitor.close()
