"""`rollbook run`: start the explorers and the trainer, restart any that crashes, and stop them together."""

import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext

from rollbook import plugins
from rollbook.config import Config
from rollbook.coordinator.workers import unregister
from rollbook.data.task_sampler import DatasetLoader, read_datasets_for
from rollbook.errors import USER_ERROR, ConfigError, StorageError, require_extra
from rollbook.launcher import resuming, run_dir, run_length, starting_model, summary, watching
from rollbook.launcher.fork_server import ForkServer
from rollbook.launcher.local import LaunchBackend, LocalBackend, ProcessHandle
from rollbook.launcher.process_setup import start_logging, stop_on_signals
from rollbook.trainer import early_stopping
from rollbook.trainer.guards import check_group_size

log = logging.getLogger("rollbook")

CHECKED_TASKS = ".checked-tasks"  # the folder in run_dir that holds the checked datasets while a launcher runs
STOP_SECONDS = {"trainer": 600.0, "explorer": 10.0}  # The trainer needs time to finish its step and save.
RANK_EXIT_SECONDS = 3.0  # Once one rank has failed, the others get this long to report why they are exiting.
NO_RESTART_CODES = (USER_ERROR, 128 + signal.SIGTERM, 128 + signal.SIGINT)


class ManagedWorker:
    """One explorer, or the trainer with all its ranks."""

    def __init__(self, config: Config, backend: LaunchBackend, role: str, index: int) -> None:
        self._config = config
        self._backend = backend
        self._index = index
        self.role = role
        self.name = f"explorer {index}" if role == "explorer" and config.launcher.explorers > 1 else role
        self.restarts = 0
        self.start()

    def start(self) -> None:
        self._id = uuid.uuid4().hex
        self._processes: Sequence[ProcessHandle] = self._backend.start(self.role, self._index, self._id)

    def poll(self) -> int | None:
        """Return the worker's exit code once all of its processes have finished or one has failed, and else None."""
        codes = self._exit_codes()
        if not any(codes):
            return None if None in codes else 0
        self.wait(RANK_EXIT_SECONDS)
        failures = [code for code in codes + self._exit_codes() if code]
        return next((code for code in failures if code in NO_RESTART_CODES), failures[0])

    def terminate(self) -> None:
        self._processes[0].terminate()  # Rank 0 stops the other ranks.

    def wait(self, seconds: float) -> None:
        """Wait for all processes to exit. If rank 0 fails, the others get only `RANK_EXIT_SECONDS` more."""
        deadline = time.monotonic() + seconds
        while None in (codes := self._exit_codes()) and time.monotonic() < deadline:
            if codes[0]:
                deadline = min(deadline, time.monotonic() + RANK_EXIT_SECONDS)
            time.sleep(0.05)

    def kill(self) -> None:
        """Kill the worker and release its tasks and leases. From another machine, its death takes a minute to show."""
        for process in self._processes:
            process.kill()
        try:
            with run_dir.open_for_run(self._config) as storage:
                storage.write(unregister, self._id)
        except StorageError as error:
            log.warning("%s", error)

    def _exit_codes(self) -> list[int | None]:
        return [process.poll() for process in self._processes]


def launch(config: Config, roles: Sequence[str] = ("explorer", "trainer")) -> int:
    """Run the workers to the end. Return 0, a nonzero code if a worker failed, or 128 plus the stopping signal."""
    counts = {"explorer": config.launcher.explorers if config.purpose == "rollouts" else 0, "trainer": 1}
    counts = {role: counts[role] for role in roles if counts[role]}
    if counts.get("explorer", 0) > 1 and plugins.split("engine", config.explorer.engine)[1].get("url"):
        raise ConfigError("Explorers cannot share a vLLM server. Start others with `rollbook explore` and another url.")
    # Checking here reports a mistake once, before anything starts. The workers then get the checked datasets.
    loader = DatasetLoader()
    datasets = {role: read_datasets_for(role, config, loader) for role in counts}
    if "trainer" in counts:
        check_group_size(config)
        early_stopping.check_settings(config)
    config = starting_model.pinned(run_length.with_schedule_end(config, loader))
    run_dir.make_folder(config)
    start_logging(config, "launcher")
    with (
        closing(ForkServer(config, counts)) as fork_server,
        _open_backend(config, counts, fork_server) as backend,
        run_dir.host_queue(config),
        loader.hand_over(config.run_dir / CHECKED_TASKS),
    ):
        with run_dir.open_for_run(config) as storage:
            run_dir.check_buffer_owner(config, storage)
            resuming.apply_settings(config, storage, datasets)
        del datasets  # This frees their temporary files, which would otherwise last as long as the run.
        log.info("The run directory is %s", config.run_dir)
        stopping = threading.Event()
        signals = stop_on_signals(stopping)
        with watching.watch(config.run_dir, config.model.path, stopping, has_children=True):
            workers = [ManagedWorker(config, backend, role, index) for role in counts for index in range(counts[role])]
            fork_server.close()
            exit_code = _run_workers(config, workers, stopping)
        if signals:
            log.info("The run was stopped by %s. The same command resumes it.", signal.Signals(signals[0]).name)
            log.info("%s", summary.how_to_save(config))
            return 128 + signals[0]
        if not exit_code:
            with run_dir.open_for_run(config) as storage:
                summary.print_summary(config, storage)
    return exit_code


def _open_backend(
    config: Config, counts: dict[str, int], fork_server: ForkServer
) -> AbstractContextManager[LaunchBackend]:
    if config.launcher.name == "local":
        return nullcontext(LocalBackend(config, fork_server.start_process))
    require_extra("ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if config.launcher.address is None:  # This keeps a local Ray on loopback. Ray reads the variable on import.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from rollbook.launcher.ray import ray_backend

    return ray_backend(config, counts)


def _run_workers(config: Config, workers: list[ManagedWorker], stopping: threading.Event) -> int:
    try:
        return _supervise(config, workers, stopping)
    finally:
        if stopping.is_set() and any(worker.role == "trainer" for worker in workers):
            log.info("The run stops once the trainer has finished its step and saved. Ctrl-C twice stops it now.")
        stopping.set()  # The workers that leave from here on are not announced.
        _stop(workers)


def _supervise(config: Config, workers: list[ManagedWorker], stopping: threading.Event) -> int:
    """Restart crashed workers, and remove finished ones from `workers`. Return the run's exit code.

    This returns when the trainer and one explorer have finished, a worker has failed for good, or `stopping` is set.
    """
    unfinished_roles = {worker.role for worker in workers}
    while unfinished_roles and not stopping.wait(0.1):
        for worker in list(workers):
            if (code := worker.poll()) is None:
                continue
            worker.kill()
            failed = code != 0 and not stopping.is_set()
            ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
            if failed and code not in NO_RESTART_CODES and worker.restarts < config.max_restarts:
                worker.restarts += 1
                log.warning("The %s %s; restart %d of %d.", worker.name, ending, worker.restarts, config.max_restarts)
                worker.start()
                continue
            workers.remove(worker)
            unfinished_roles.discard(worker.role)
            if failed:
                log_file = config.run_dir / "logs" / f"{worker.role}.log"
                log.error("The %s %s, so the run stops. Its log is %s", worker.name, ending, log_file)
                return code if code in NO_RESTART_CODES else 1
    return 0


def _stop(workers: list[ManagedWorker]) -> None:
    start_time = time.monotonic()
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.wait(start_time + STOP_SECONDS[worker.role] - time.monotonic())
        worker.kill()
