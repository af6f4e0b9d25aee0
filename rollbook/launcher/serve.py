"""`rollbook serve`: check that the config can be served, and launch a serving explorer with the trainer."""

import logging

from rollbook.buffer import liveness, served
from rollbook.buffer.storages.database import Database
from rollbook.config import Config
from rollbook.launcher.supervisor import launch
from rollbook.launcher.watching import try_read
from rollbook.serving.servable import check_servable, open_listener

log = logging.getLogger("rollbook")


def serve(config: Config, record_only: bool) -> int:
    """Serve until a signal or a failure, and return the exit code. `config.serve.enabled` must be set."""
    check_servable(config)
    if config.tasks.path or config.tasks.sources:
        log.warning("The training tasks are not used. A server trains on the episodes that agents bring.")
    if not config.serve.api_key_env:
        log.warning("serve.api_key_env is not set, so any program on this machine can call the model and give rewards.")
    with open_listener(config) as probe:  # A taken port is reported now, and not after the model has loaded.
        port = probe.getsockname()[1]
    # The port is fixed here, so that a restarted explorer listens where its clients expect it.
    config = config.model_copy(update={"serve": config.serve.model_copy(update={"port": port})})
    return launch(config, ["explorer"] if record_only else ["explorer", "trainer"])


def implied_for_trainer(config: Config) -> list[str]:
    """Return the overrides that `rollbook train` needs on a served run, since `rollbook serve` adds them to the file's.

    Without them, the default of lockstep would drop every recorded group as stale after the first step.
    """
    if config.serve.enabled or config.train_sets() or not try_read(config.run_dir, served.has_episodes):
        return []
    if try_read(config.run_dir, _has_live_explorer):
        return ["serve.enabled=true"]
    return [] if "max_staleness" in config.sync.model_fields_set else ["sync.max_staleness=null"]


def _has_live_explorer(db: Database) -> bool:
    return any(worker.role == "explorer" for worker in liveness.live_workers(db.connection))
