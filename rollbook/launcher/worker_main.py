"""Run an explorer or the trainer in this process: set up logs and signals, join the run, and enter the loop."""

import asyncio
import contextlib
import logging
import os
import sys
import threading
import uuid
from collections.abc import Coroutine, Iterator, Sequence
from pathlib import Path

from rollbook.config import Config, load_config, run_folder
from rollbook.coordinator import run_state, workers
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import DatasetLoader, RunDatasets, read_datasets_for
from rollbook.errors import ConfigError, RollbookError
from rollbook.launcher import (
    preloading,
    resuming,
    run_dir,
    run_length,
    starting_model,
    summary,
    supervisor,
    user_code,
    watching,
)
from rollbook.launcher.process_setup import start_logging, stop_on_signals
from rollbook.launcher.serve import implied_for_trainer
from rollbook.monitors.loading import report_weight_loading
from rollbook.monitors.runner import run_monitors
from rollbook.utils.subprocess_worker import exit_with_parent

log = logging.getLogger("rollbook")


def run_worker(role: str, config_path: Path, overrides: Sequence[str], launched: bool) -> int:
    """Run a worker to the end, and return its exit code: 0, or 128 plus the signal that stopped it.

    A worker that `rollbook run` has launched reads its id and its config from standard input instead of the file.
    """
    if launched:
        worker_id = sys.stdin.buffer.readline().decode().strip()
        config = Config.model_validate_json(sys.stdin.buffer.readline())
        exit_with_parent()
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # The launcher may relay it by a pipe.
    else:
        config = load_config(config_path, overrides)
        if role == "trainer" and (implied := implied_for_trainer(config)):
            config = load_config(config_path, [*implied, *overrides])
        worker_id, config = uuid.uuid4().hex, starting_model.pinned(config)
    if role == "explorer" and config.purpose != "rollouts":
        raise ConfigError("This algorithm trains on the dataset in tasks.path, with no explorer. Use `rollbook train`.")
    if role == "trainer" and config.launcher.ranks > 1 and "RANK" not in os.environ:
        return supervisor.launch(config, [role])
    loader = DatasetLoader(config.run_dir / supervisor.CHECKED_TASKS if launched else None)
    if role == "trainer" and int(os.environ.get("RANK", 0)):
        from rollbook.trainer.distributed import worker_loop

        worker_loop(run_length.with_schedule_end(config, loader))
        return 0
    with _announced(config, worker_id) if role == "explorer" else contextlib.nullcontext():
        config = run_length.with_schedule_end(config, loader)
        datasets = read_datasets_for(role, config, loader)
    run_dir.make_folder(config)
    start_logging(config, role)
    # An explorer without a terminal does not poll, because a run may have hundreds of them.
    is_watched = not launched and (role == "trainer" or watching.on_terminal())
    with (
        watching.watch(config.run_dir, config.model.path, threading.Event()) if is_watched else contextlib.nullcontext()
    ):
        return _join_run(role, config, datasets, worker_id, launched)


@contextlib.contextmanager
def _announced(config: Config, worker_id: str) -> Iterator[None]:
    """Tell a waiting trainer about this explorer while it checks its tasks. It can join the run only after that."""
    done = threading.Event()

    def announce() -> None:
        while not done.wait(workers.HEARTBEAT_INTERVAL):
            if not run_folder.holds_run(config.run_dir):
                continue
            with contextlib.suppress(RollbookError), run_dir.open_for_run(config) as storage:  # Joining reports it.
                run_dir.check_buffer_owner(config, storage)
                storage.write(workers.announce_explorer, worker_id, workers.CHECKING_TASKS, durable=False)

    thread = threading.Thread(target=announce, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _join_run(role: str, config: Config, datasets: RunDatasets | None, worker_id: str, launched: bool) -> int:
    for dataset in datasets or ():
        log.info("%s", dataset.report)
    settings = resuming.settings_by_role(config, role, datasets)
    try:
        with run_dir.open_for_run(config) as storage:
            run_dir.check_buffer_owner(config, storage)
            run_dir.follow_move(config, storage)
            capacity, _ = storage.limits(config.buffer.capacity, None)
            limits = run_length.run_limits(config, capacity, datasets)
            worker = Worker(storage, role, limits, settings, worker_id, resuming.max_outdated_groups(config))
            with resuming.suggesting_new_run(config), worker:
                storage.write(run_state.put, run_state.RUN_DIR, str(config.run_dir))
                run_dir.write_config(config)
                user_code.record_edits(config, role, datasets, storage)
                if datasets and (role == "explorer" or limits.examples):
                    run_length.warn_if_steps_end_first(limits, len(datasets.train))
                signals = stop_on_signals(worker.stopping)
                _prepare_to_load(config, worker)
                if role == "explorer" and datasets and config.serve.enabled:
                    from rollbook.explorer.server import serve

                    asyncio.run(_until_stopped(serve(config, worker, datasets.eval), worker))
                elif role == "explorer" and datasets:
                    from rollbook.explorer.loop import explore

                    asyncio.run(_until_stopped(explore(config, worker, datasets, expect_trainer=launched), worker))
                else:
                    from rollbook.trainer.loop import train

                    with run_monitors(config, storage):
                        train(config, worker, datasets.train if datasets else None, datasets.eval if datasets else ())
                if role == "explorer":
                    storage.write(watching.mark_as_left, worker_id, durable=False)
            if signals and role == "trainer" and not launched:
                log.info("%s", summary.how_to_save(config))
            if signals:
                return 128 + signals[0]
            if role == "explorer":
                summary.update_model_card(config, storage)
            else:
                run_length.warn_if_steps_ended_first(config, limits, storage)
            if not launched:
                summary.print_summary(config, storage)
    except Exception as error:
        log.debug("%s", error, exc_info=not isinstance(error, RollbookError) or error.__cause__)
        raise
    return 0


def _prepare_to_load(config: Config, worker: Worker) -> None:
    if preloading.uses_transformers(config):
        worker.status = "importing torch and transformers"
        preloading.import_libraries()
        report_weight_loading(worker)


async def _until_stopped(coroutine: Coroutine[object, object, None], worker: Worker) -> None:
    """Run `coroutine`, and cancel it if the worker is asked to stop."""
    task = asyncio.create_task(coroutine)
    while not task.done() and not worker.stopping.is_set():
        await asyncio.wait([task], timeout=0.2)
    if not task.cancel():
        task.result()
