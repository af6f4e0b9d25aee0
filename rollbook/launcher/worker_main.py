"""Run the explorer or the trainer in this process: logs, signals and joining the run."""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from rollbook.config import Config, load_config
from rollbook.config.resume import SECTIONS, resume_invariants
from rollbook.coordinator import base_weights
from rollbook.coordinator.workers import Worker
from rollbook.data.task_sampler import read_datasets_for
from rollbook.errors import ConfigError, RollbookError
from rollbook.launcher import run_dir, run_length, summary, user_code
from rollbook.launcher.process_setup import start_logging, stop_on_signals
from rollbook.monitors.runner import run_monitors

log = logging.getLogger("rollbook")


def run_worker(role: str, path: Path, overrides: Sequence[str], launched: bool) -> int:
    """Return the exit code: 0, or 128 plus the signal that stopped it."""
    worker_id = None
    if launched:
        worker_id, config = (
            sys.stdin.buffer.readline().decode().strip(),
            Config.model_validate_json(sys.stdin.buffer.readline()),
        )
        threading.Thread(target=_die_with_launcher, daemon=True).start()
    else:
        config = run_length.with_schedule_end(load_config(path, overrides))
    if role == "trainer" and int(os.environ.get("RANK", 0)):
        from rollbook.trainer.distributed import worker_loop

        worker_loop(config)
        return 0
    if role == "trainer" and config.launcher.ranks > 1 and "RANK" not in os.environ:
        from rollbook.launcher.supervisor import launch

        return launch(config, [role])
    return _join(role, config, worker_id)


def _join(role: str, config: Config, worker_id: str | None) -> int:
    launched = worker_id is not None
    if role == "explorer" and config.purpose != "rollouts":
        raise ConfigError(
            "This algorithm learns from the dataset in tasks.path, and needs no explorer. Use `rollbook train`."
        )
    tasks = read_datasets_for(role, config)
    run_dir.make_folder(config)
    start_logging(config, role)
    for each in tasks or ():
        log.info("%s", each.report)
    speaks_for = SECTIONS if config.train_sets() else [role]
    settings = {each: resume_invariants(config, each) for each in speaks_for}
    if role == "trainer" and config.purpose != "rollouts":  # it reads the tasks itself
        settings[role] |= {key: each for key, each in settings.get("explorer", {}).items() if key.startswith("tasks.")}
    settings[role] |= tasks.pinned() if tasks else {}
    settings[role] |= base_weights.fingerprints_for(config, role)
    try:
        with run_dir.open_for_run(config) as storage:
            run_dir.check_buffer_owner(config, storage)
            run_dir.follow_move(config, storage)
            plan = run_length.run_limits(config, storage.limits(config.buffer.capacity, None)[0], tasks)
            with Worker(storage, role, plan, settings, worker_id) as worker:
                run_dir.record_buffer_owner(config, storage)
                run_dir.write_config(config)
                user_code.record_edits(config, role, tasks, storage)
                if tasks and (role == "explorer" or plan.examples):
                    run_length.warn_if_steps_end_first(plan, len(tasks.train))
                received = stop_on_signals(worker.stopping)
                if role == "explorer" and tasks:
                    from rollbook.explorer.loop import explore

                    asyncio.run(_until_stopped(explore(config, worker, tasks, expect_trainer=launched), worker))
                else:
                    from rollbook.trainer.loop import train

                    with run_monitors(config, storage):
                        train(config, worker, tasks.train if tasks else None, tasks.eval if tasks else ())
            if role == "trainer" and not received:
                run_length.warn_if_steps_ended_first(config, plan, storage)
            if not launched and not received:
                summary.show(config, storage)
    except Exception as error:
        log.debug("%s", error, exc_info=not isinstance(error, RollbookError) or error.__cause__)
        raise
    return 128 + received[0] if received else 0


async def _until_stopped(work: Coroutine[Any, Any, None], worker: Worker) -> None:
    task = asyncio.create_task(work)
    while not task.done() and not worker.stopping.is_set():
        await asyncio.wait([task], timeout=0.2)
    if not task.cancel():
        task.result()


def _die_with_launcher() -> None:
    """The launcher holds the other end of standard input, so it closes however the launcher ends."""
    while os.read(0, 1):
        pass
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # this worker, and whatever the user's code has started
    os._exit(1)
