"""Start the sides, restart one that crashes, and end them together."""

import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from rollbook import plugins
from rollbook.config import Config
from rollbook.coordinator import workers
from rollbook.data.task_sampler import read_datasets_for
from rollbook.errors import USER_ERROR, ConfigError, StorageError, require_extra
from rollbook.launcher import run_dir, run_length, summary
from rollbook.launcher.local import LaunchBackend, LocalBackend, ProcessHandle
from rollbook.launcher.process_setup import start_logging, stop_on_signals
from rollbook.trainer.baselines import check_group_size

log = logging.getLogger("rollbook")

GRACE = {"trainer": 600.0, "explorer": 10.0}  # seconds to stop in; the trainer finishes its step and saves
RANKS_GRACE = 3.0  # for the other ranks to say why they end, once one has
DELIBERATE = (USER_ERROR, 128 + signal.SIGTERM, 128 + signal.SIGINT)


class ManagedWorker:
    """One explorer, or the trainer with all its ranks."""

    def __init__(self, config: Config, place: LaunchBackend, role: str, number: int) -> None:
        self.role, self._config, self._place, self._number = role, config, place, number
        self.name = f"explorer {number}" if role == "explorer" and config.launcher.explorers > 1 else role
        self.restarts = 0
        self.start()

    def start(self) -> None:
        self._id = uuid.uuid4().hex
        self._processes: Sequence[ProcessHandle] = self._place.start(self.role, self._number, self._id)

    def poll(self) -> int | None:
        """Its exit code, once every process has finished or one has failed."""
        codes = [each.poll() for each in self._processes]
        if not any(codes):
            return None if None in codes else 0
        self.wait(RANKS_GRACE)
        codes += [each.poll() for each in self._processes]
        return next((code for code in codes if code in DELIBERATE), next(filter(None, codes)))

    def terminate(self) -> None:
        self._processes[0].terminate()  # rank 0 stops the others

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while None in (codes := [each.poll() for each in self._processes]) and time.monotonic() < deadline:
            deadline = min(deadline, time.monotonic() + RANKS_GRACE) if codes[0] else deadline
            time.sleep(0.05)

    def kill(self) -> None:
        """On another machine the run would take a minute to notice, so what the side held is freed here."""
        for process in self._processes:
            process.kill()
        try:
            with run_dir.open_for_run(self._config) as storage:
                storage.write(workers.unregister, self._id)
        except StorageError as error:
            log.warning("%s", error)


def launch(config: Config, roles: Sequence[str] = ("explorer", "trainer")) -> int:
    """Return the exit code: 0, that of the side that failed, or 128 plus the signal that stopped the run."""
    counts = {"explorer": config.launcher.explorers if config.purpose == "rollouts" else 0, "trainer": 1}
    counts = {role: counts[role] for role in roles if counts[role]}
    if counts.get("explorer", 0) > 1 and plugins.split("engine", config.explorer.engine)[1].get("url"):
        raise ConfigError("Explorers cannot share a vLLM server. Start others with `rollbook explore` and another url.")
    for role in counts:  # so that a bad file is reported once, before anything starts
        read_datasets_for(role, config)
    if "trainer" in counts:  # before an explorer stores a group, which would pin the setting
        check_group_size(config)
    config = run_length.with_schedule_end(config)
    run_dir.make_folder(config)
    start_logging(config, "launcher")
    with _place(config, counts) as place, run_dir.hold_queue(config):
        with run_dir.open_for_run(config) as storage:  # likewise a buffer that cannot be reached, or is another run's
            run_dir.check_buffer_owner(config, storage)
        log.info("run folder %s", config.run_dir)
        received = stop_on_signals(stopping := threading.Event())
        sides = [
            ManagedWorker(config, place, role, number) for role, count in counts.items() for number in range(count)
        ]
        try:
            code = _supervise(config, sides, stopping)
        finally:
            _stop(sides, announce=bool(received))
        if received:
            log.info("stopped by %s. The same command resumes the run.", signal.Signals(received[0]).name)
            return 128 + received[0]
        if not code:
            with run_dir.open_for_run(config) as storage:
                summary.show(config, storage)
    return code


def _place(config: Config, counts: dict[str, int]) -> AbstractContextManager[LaunchBackend]:
    if config.launcher.name == "local":
        return nullcontext(LocalBackend(config))
    require_extra("ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if config.launcher.address is None:  # else it would listen on the machine's own address; it reads this on import
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from rollbook.launcher.ray import ray_backend

    return ray_backend(config, counts)


def _supervise(config: Config, sides: list[ManagedWorker], stopping: threading.Event) -> int:
    """Wait until the trainer and an explorer have finished, a side has failed for good, or `stopping` is set."""
    unfinished = {side.role for side in sides}
    while unfinished and not stopping.wait(0.1):
        for side in list(sides):
            if (code := side.poll()) is None:
                continue
            side.kill()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
            if code and code not in DELIBERATE and side.restarts < config.max_restarts and not stopping.is_set():
                side.restarts += 1
                log.warning("the %s %s; restart %d of %d", side.name, how, side.restarts, config.max_restarts)
                side.start()
                continue
            sides.remove(side)
            unfinished.discard(side.role)
            if code and not stopping.is_set():
                path = config.run_dir / "logs" / f"{side.role}.log"
                log.error("the %s %s, so the run stops. Its log is %s", side.name, how, path)
                return code if code in DELIBERATE else 1
    return 0


def _stop(sides: list[ManagedWorker], announce: bool) -> None:
    if announce and any(side.role == "trainer" for side in sides):
        log.info("stopping once the trainer has finished its step and saved; Ctrl-C twice ends it at once")
    began = time.monotonic()
    for side in sides:
        side.terminate()
    for side in sides:
        side.wait(began + GRACE[side.role] - time.monotonic())
        side.kill()
