"""A run's folder and its buffer belong together. Refuse a command that would pair either with another."""

import logging
from pathlib import Path

from rollbook import run_folder
from rollbook.buffer.control import roster, state
from rollbook.buffer.storages.base import Storage
from rollbook.cli import copies, runs
from rollbook.config import Config
from rollbook.config.pinning import SECTIONS, identify, pinned_settings
from rollbook.errors import ConfigError
from rollbook.run_folder import CONFIG, Move

log = logging.getLogger("rollbook")


def check(config: Config, storage: Storage) -> None:
    """Either may move: a folder keeps its config.yaml, and a buffer keeps the name of its folder."""
    owner = storage.read(state.get, state.RUN_DIR)
    if owner and not Move(Path(owner), config.run_dir).happened:
        return
    if (settings := run_folder.settings_in(config.run_dir)) is None:
        if owner and config.buffer.url and storage.read(state.last_step):
            raise ConfigError(f"{storage.name} holds the run in {owner}. A new run_dir needs a buffer.url of its own.")
        return
    if owner:
        copies.refuse_shared_buffer(config.run_dir, config.buffer.storage, runs.url_of(config), Path(owner))
    move = run_folder.move_of(config.run_dir)
    if move and owner == str(move.origin):  # the buffer was copied or moved too, wherever it now is
        return
    before, now = settings["buffer"], config.buffer
    if (identify("storage", before["storage"]), before["url"]) != (identify("storage", now.storage), now.url):
        raise ConfigError(
            f"The run in {config.run_dir} began in another buffer than {storage.name}. Set buffer.storage and "
            f"buffer.url as its {CONFIG} has them, or use a new run_dir."
        )


def follow_move(config: Config, storage: Storage) -> None:
    """Before a moved or copied run starts, update what its buffer remembers of the old place."""
    if move := run_folder.move_of(config.run_dir):
        for role in SECTIONS:  # a model that lies in the project has moved with it, and is no other model for that
            before, now = move.apply(storage.read(state.get, f"{role}_settings") or {}), pinned_settings(config, role)
            storage.write(roster.amend_settings, role, {key: now[key] for key in now if before.get(key) == now[key]})
    owner = storage.read(state.get, state.RUN_DIR)
    if owner and run_folder.holds_run(config.run_dir) and Move(Path(owner), config.run_dir).happened:
        is_copy = run_folder.holds_run(Path(owner))
        if storage.write(roster.change_folder, owner, str(config.run_dir), is_copy):
            log.info("This run was %s from %s, and continues here.", "copied" if is_copy else "moved", owner)
            if is_copy:  # or the copy would log into the original's W&B run
                (config.run_dir / ".wandb-id").unlink(missing_ok=True)


def record(config: Config, storage: Storage) -> None:
    storage.write(state.put, state.RUN_DIR, str(config.run_dir))
