"""Open the buffer of a run, given its config or the RUN argument of a command, and prepare the run's folder.

A folder and its buffer belong together. The checks here reject a command that would pair either of them with another,
so that a copy of a run never writes into the original.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from rollbook import plugins
from rollbook.buffer.storages import SCHEMES, QueueStorageConfig, SqliteStorage, connect, database_file, scheme_of
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config, run_folder
from rollbook.config.resume import SECTIONS_BY_ROLE, canonical_spec, resume_invariants
from rollbook.config.run_folder import CONFIG_FILE, Move
from rollbook.coordinator import batches, run_state, setting_changes, workers
from rollbook.errors import ConfigError, RollbookError, StorageError, hide_passwords
from rollbook.utils import atomic_io, yaml12

log = logging.getLogger("rollbook")

BUFFER_FILE = "book.db"  # the SQLite buffer, or the last snapshot of a queue
_WRITTEN_IN_PLACE = (BUFFER_FILE, "book", "checkpoints", "weights", "logs", "evals", "tensorboard")
_QUEUE_IS_NOT_DURABLE = "A queue lives in memory, and would lose what this command writes. Use sql or file storage."


class _StorageConfig(Protocol):
    def open(self, url: str, read_only: bool) -> Storage: ...


@contextmanager
def open_for_run(config: Config) -> Iterator[Storage]:
    """Open a run's buffer for an explorer, the trainer or the launcher."""
    component, url = _locate(config.buffer.storage, config.buffer.url, config.run_dir)
    storage = _hosted_queue(url, config.run_dir) if _is_local_queue(component) else component.open(url, False)
    if not storage:
        raise ConfigError(
            "A queue lives in memory, so separate processes need something to hold it. Use `rollbook run`, "
            "or set buffer.storage to {name: queue, ray_address: auto} with Ray running."
        )
    with closing(storage):
        storage.restore(config.run_dir / BUFFER_FILE)
        _check_log_covers_checkpoints(config, storage)
        try:
            yield storage
        finally:
            storage.save(config.run_dir / BUFFER_FILE)


@contextmanager
def host_queue(config: Config) -> Iterator[None]:
    """Serve the run's buffer from this process, if it is an in-memory queue that is not on Ray."""
    from rollbook.buffer.storages import queue

    component, url = _locate(config.buffer.storage, config.buffer.url, config.run_dir)
    if not _is_local_queue(component):
        yield
        return
    if _hosted_queue(url, config.run_dir):
        raise RollbookError(f"The run in {config.run_dir} already has a trainer, under another `rollbook run`.")
    with queue.serve_queue(url.removeprefix("queue://"), _queue_link(config.run_dir)) as storage:
        storage.restore(config.run_dir / BUFFER_FILE)
        yield


def open_readonly(run: str) -> closing[Storage]:
    """Open the buffer behind a URL, an SQLite file or a run's folder for reading."""
    path = Path(run).resolve()
    if "://" in run:
        return closing(connect(run, read_only=True))
    if path.is_file():
        return closing(SqliteStorage(path, read_only=True))
    settings = saved_settings(run)
    if settings is None and not (path / BUFFER_FILE).exists():
        raise ConfigError(f"{run} holds no run. Name a run's folder (its run_dir), or a buffer's URL.")
    buffer = (settings or {}).get("buffer", {})
    component, url = _locate(buffer.get("storage", "sql"), buffer.get("url"), path)
    if not isinstance(component, QueueStorageConfig):
        return _checked_for_sharing(component.open(url, True), buffer, path)
    try:
        live_queue = _hosted_queue(url, path) if _is_local_queue(component) else component.open(url, True)
    except RollbookError:
        live_queue = None
    return closing(live_queue or SqliteStorage(path / BUFFER_FILE, read_only=True))


def open_for_import(run: str) -> closing[Storage]:
    """Open the buffer behind a URL, an SQLite file or a folder for writing, and create it if it does not exist."""
    path = Path(run).resolve()
    buffer = (saved_settings(run) or {}).get("buffer", {})
    if run.startswith("queue://"):
        raise ConfigError(_QUEUE_IS_NOT_DURABLE)
    if "://" in run:
        return closing(connect(run))
    if path.is_file():
        return closing(SqliteStorage(path))
    if not path.exists() and (hide_passwords(run) != run or scheme_of(run) in SCHEMES):
        raise ConfigError(f"'{run}' is neither a folder nor a URL. A buffer's URL has :// after its scheme.")
    return _checked_for_sharing(_open_durable(buffer.get("storage", "sql"), buffer.get("url"), path), buffer, path)


@contextmanager
def open_empty(config: Config) -> Iterator[Storage]:
    """Open the buffer for a new run, and reject one that already holds groups or steps."""
    with closing(_open_durable(config.buffer.storage, config.buffer.url, config.run_dir)) as storage:
        if storage.read(batches.newest_group_pk) or storage.read(run_state.last_step):
            raise ConfigError(f"{storage.name} is in use already. Set buffer.url to an empty buffer.")
        yield storage


def saved_settings(run: str) -> dict[str, Any] | None:
    """Return the settings saved in a run's folder, or None if RUN names only a buffer."""
    return None if "://" in run else run_folder.read_run_settings(Path(run))


def without_password(run: str) -> str:
    """Return RUN in a form that is safe to print."""
    if not scheme_of(run).startswith("postgres"):
        return run
    return hide_passwords(re.sub(r"(?<=://)([^:/]*):.*@", r"\1@", run).partition("?")[0])


def make_folder(config: Config) -> None:
    """Create `run_dir`, unless the run would overwrite files there that are not its own."""
    folder = config.run_dir
    for name in (CONFIG_FILE, "model", "weights"):
        if (folder / name).exists() and not run_folder.is_written_by_rollbook(folder / CONFIG_FILE):
            raise ConfigError(f"{folder} holds a '{name}' that is not from a run. Use another run_dir.")
    move = run_folder.detect_move(folder)
    if move and run_folder.read_run_settings(move.origin) is not None:
        for name in _WRITTEN_IN_PLACE:  # `cp -r` keeps symbolic links, and `cp -al` makes hard links.
            if run_folder.same_file(folder / name, move.origin / name):
                raise ConfigError(
                    f"{folder / name} is a link to the same data as {move.origin / name}, so this run would write "
                    "into that one. Copy the run with `cp -rL`."
                )
    try:
        atomic_io.make_folder(folder / "logs")
    except OSError as error:
        raise ConfigError(f"Cannot make run_dir {folder}: {error.strerror}.") from error


def write_config(config: Config) -> None:
    """Save the config in the run's folder. If it may hold a password, only its owner can read the file."""
    from filelock import FileLock

    text = run_folder.HEADER + yaml12.dump(config.model_dump(mode="json"))
    is_secret = "@" in (config.buffer.url or "") or hide_passwords(text) != text
    with (
        FileLock(config.run_dir / f".{CONFIG_FILE}.lock"),
        atomic_io.atomic_path(config.run_dir / CONFIG_FILE) as partial,
    ):
        partial.touch(0o600 if is_secret else 0o666)
        partial.write_text(text, encoding="utf-8")


def check_buffer_owner(config: Config, storage: Storage) -> None:
    """Reject a buffer that belongs to another run's folder, and a folder whose run began in another buffer.

    Either may have moved, so the check compares the folder's config.yaml with the folder that the buffer remembers.
    """
    owner = storage.read(run_state.get, run_state.RUN_DIR)
    if owner and not Move(Path(owner), config.run_dir).happened:
        return
    if (settings := run_folder.read_run_settings(config.run_dir)) is None:
        if owner and config.buffer.url and storage.read(run_state.last_step):
            raise ConfigError(f"{storage.name} holds the run in {owner}. A new run_dir needs a buffer.url of its own.")
        return
    if owner:
        component, url = _locate(config.buffer.storage, config.buffer.url, config.run_dir)
        _reject_shared_buffer(config.run_dir, component, url, Path(owner))
    move = run_folder.detect_move(config.run_dir)
    if move and owner == str(move.origin):  # The buffer was copied or moved too, so its URL may be a new one.
        return
    saved = settings["buffer"]
    same_storage = canonical_spec("storage", saved["storage"]) == canonical_spec("storage", config.buffer.storage)
    if not same_storage or saved["url"] != config.buffer.url:
        raise ConfigError(
            f"The run in {config.run_dir} began in another buffer, not in {storage.name}. Set buffer.storage and "
            f"buffer.url to the values in its {CONFIG_FILE}, or use a new run_dir."
        )


def follow_move(config: Config, storage: Storage) -> None:
    """Update the paths that the buffer of a moved or copied run remembers. This must happen before the run starts."""
    if move := run_folder.detect_move(config.run_dir):
        for role in SECTIONS_BY_ROLE:  # A model inside the project has a new path, but it is still the same model.
            stored = move.apply(storage.read(setting_changes.stored_settings, role))
            moved = {key: value for key, value in resume_invariants(config, role).items() if stored.get(key) == value}
            storage.write(setting_changes.amend, role, moved)
    owner = storage.read(run_state.get, run_state.RUN_DIR)
    if owner and run_folder.holds_run(config.run_dir) and Move(Path(owner), config.run_dir).happened:
        is_copy = run_folder.holds_run(Path(owner))
        if storage.write(workers.change_folder, owner, str(config.run_dir), is_copy):
            log.info("This run was %s from %s, and continues here.", "copied" if is_copy else "moved", owner)
            if is_copy:  # Otherwise the copy would log into the original's W&B run.
                (config.run_dir / ".wandb-id").unlink(missing_ok=True)


def _locate(storage: plugins.Spec, url: str | None, folder: Path) -> tuple[_StorageConfig, str]:
    """Return a run's storage and buffer URL. A copy that names the original's buffer is rejected before it opens it."""
    component = plugins.build("storage", storage)
    url = url or component.default_url(folder)
    if move := run_folder.detect_move(folder):
        _reject_shared_buffer(folder, component, url, move.origin)
    return component, url


def _open_durable(storage: plugins.Spec, url: str | None, folder: Path) -> Storage:
    component, url = _locate(storage, url, folder)
    if isinstance(component, QueueStorageConfig):
        raise ConfigError(_QUEUE_IS_NOT_DURABLE)
    return component.open(url, False)


def _is_local_queue(component: _StorageConfig) -> bool:
    return isinstance(component, QueueStorageConfig) and component.ray_address is None


def _hosted_queue(url: str, folder: Path) -> Storage | None:
    """Connect to the queue that the run's launcher serves, or return None if no launcher does."""
    from rollbook.buffer.storages import queue  # Importing it at the top would slow down `rollbook status`.

    return queue.connect_to_served_queue(url.removeprefix("queue://"), _queue_link(folder))


def _queue_link(folder: Path) -> Path:
    """Return the link to the queue's socket. Its name depends on `folder`, so a copied run ignores the original's."""
    return folder / f".queue-{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]}"


def _check_log_covers_checkpoints(config: Config, storage: Storage) -> None:
    """Reject a buffer whose training log ends before the newest checkpoint, which a run's own log never does."""
    saved_steps = run_folder.checkpoint_steps(config.run_dir)
    if saved_steps and saved_steps[-1] > (logged_step := storage.read(run_state.last_step)):
        newest = run_folder.checkpoint_path(config.run_dir, saved_steps[-1])
        raise ConfigError(
            f"{newest} is ahead of the log in {storage.name}, which ends at step {logged_step}. "
            "Set buffer.storage and buffer.url to this run's buffer, or use a new run_dir."
        )


def _checked_for_sharing(storage: Storage, buffer: dict[str, Any], folder: Path) -> closing[Storage]:
    """Return the open buffer of a run, unless the run is a copy and the buffer is still the original's.

    `_locate` misses this if the original has moved since it was copied. Only the buffer knows where it is now.
    """
    try:
        if buffer.get("url") and run_folder.detect_move(folder):
            owner = storage.read(run_state.get, run_state.RUN_DIR)
            if owner:
                _reject_shared_buffer(folder, plugins.build("storage", buffer["storage"]), buffer["url"], Path(owner))
    except BaseException:
        storage.close()
        raise
    return closing(storage)


def _reject_shared_buffer(folder: Path, component: _StorageConfig, url: str, other_folder: Path) -> None:
    """Raise if the run in `other_folder` uses the buffer at `url`, which the run in `folder` is about to open."""
    other_settings = None if run_folder.same_file(folder, other_folder) else run_folder.read_run_settings(other_folder)
    if other_settings is None or _is_local_queue(component):  # Each launcher serves a queue of its own.
        return
    buffer = other_settings.get("buffer", {})
    other_url = buffer.get("url") or plugins.build("storage", buffer.get("storage", "sql")).default_url(other_folder)
    if _same_buffer(url, other_url):
        raise ConfigError(
            f"{folder} has no buffer of its own: the one that it names belongs to the run in {other_folder}. Use that "
            f"folder. Or copy the buffer too, and start the copy with: rollbook run {folder / CONFIG_FILE} "
            "buffer.url=URL_OF_THE_COPY"
        )


def _same_buffer(url: str, other_url: str) -> bool:
    if url == other_url:
        return True
    if (file := database_file(url)) and (other_file := database_file(other_url)):
        return run_folder.same_file(file, other_file)
    if not (scheme_of(url).startswith("postgres") and scheme_of(other_url).startswith("postgres")):
        return False
    try:
        return _database_identity(url) == _database_identity(other_url)
    except StorageError:  # One of the two databases holds no buffer, or is gone.
        return False


def _database_identity(url: str) -> tuple[object, ...]:
    """Identify a PostgreSQL database, which two different URLs can both lead to."""
    query = "SELECT extract(epoch FROM pg_postmaster_start_time()), current_database(), current_schema()"
    with closing(connect(url, read_only=True)) as storage, storage.query(query) as (_, rows):
        return tuple(next(iter(rows)))
