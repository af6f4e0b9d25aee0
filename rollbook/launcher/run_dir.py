"""A run's folder and its buffer belong together. Refuse a command that would pair either with another.

From a config, or from the RUN that a command names, to the run's folder and its open buffer.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook import plugins
from rollbook.buffer.storages import SCHEMES, QueueStorageConfig, SqliteStorage, connect, scheme_of
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config, run_folder
from rollbook.config.resume import SECTIONS, canonical_spec, resume_invariants
from rollbook.config.run_folder import CONFIG, Move, is_written_by_rollbook
from rollbook.coordinator import batches, run_state, workers
from rollbook.errors import ConfigError, RollbookError, hide_passwords
from rollbook.launcher import copied_runs
from rollbook.utils import atomic_io, yaml12

if TYPE_CHECKING:
    from rollbook.config import Config

BUFFER_FILE = "book.db"  # the SQLite buffer, or a queue's last saved image


@contextmanager
def open_for_run(config: "Config") -> Iterator[Storage]:
    """The buffer of a run, for one of its sides."""
    from rollbook.buffer.storages import queue  # here and below: `status` starts sooner without it

    component, url = _locate(config.buffer.storage, config.buffer.url, config.run_dir)
    storage: Storage | None
    if not _needs_host(component):
        storage = component.open(url, False)
    elif not (storage := queue.hosted(url.removeprefix("queue://"), _queue_link(config.run_dir))):
        raise ConfigError(
            "A queue lives in memory, so separate processes need something to hold it. Use `rollbook run`, "
            "or set buffer.storage to {name: queue, ray_address: auto} with Ray running."
        )
    assert storage
    with closing(storage):
        storage.restore(config.run_dir / BUFFER_FILE)
        _check_log_is_there(config, storage)
        try:
            yield storage
        finally:
            storage.save(config.run_dir / BUFFER_FILE)


@contextmanager
def hold_queue(config: "Config") -> Iterator[None]:
    """Hold the run's queue in this process, if it has one that is not on Ray."""
    from rollbook.buffer.storages import queue

    component, url = _locate(config.buffer.storage, config.buffer.url, config.run_dir)
    name, link = url.removeprefix("queue://"), _queue_link(config.run_dir)
    if not _needs_host(component):
        yield
        return
    if queue.hosted(name, link):
        raise RollbookError(f"The run in {config.run_dir} already has a trainer, under another `rollbook run`.")
    with queue.host(name, link) as storage:
        storage.restore(config.run_dir / BUFFER_FILE)
        yield


def open_readonly(run: str) -> closing[Storage]:
    """The buffer behind a URL, an SQLite file or a run's folder, read-only."""
    folder = Path(run).resolve()
    if "://" in run:
        return closing(connect(run, read_only=True))
    if folder.is_file():
        return closing(SqliteStorage(folder, read_only=True))
    settings = settings_of(run)
    if settings is None and not (folder / BUFFER_FILE).exists():
        raise ConfigError(f"{run} holds no run. Name a run's folder (its run_dir), or a buffer's URL.")
    buffer = (settings or {}).get("buffer", {})
    component, url = _locate(buffer.get("storage", "sql"), buffer.get("url"), folder)
    if not isinstance(component, QueueStorageConfig):
        return _unless_another_runs(component.open(url, True), buffer, folder)
    from rollbook.buffer.storages import queue

    live: Storage | None
    try:
        live = queue.hosted(url, _queue_link(folder)) if _needs_host(component) else component.open(url, True)
    except RollbookError:
        live = None
    return closing(live or SqliteStorage(folder / BUFFER_FILE, read_only=True))


def open_for_import(run: str) -> closing[Storage]:
    """The buffer behind a URL, an SQLite file or a folder, for writing. It is made if there is none."""
    path, buffer = Path(run).resolve(), (settings_of(run) or {}).get("buffer", {})
    if run.startswith("queue://"):
        raise _not_in_a_queue()
    if "://" in run:
        return closing(connect(run))
    if path.is_file():
        return closing(SqliteStorage(path))
    if not path.exists() and (hide_passwords(run) != run or scheme_of(run) in SCHEMES):
        raise ConfigError(f"'{run}' is neither a folder nor a URL. A buffer's URL has :// after its scheme.")
    return _unless_another_runs(_open_on_disk(buffer.get("storage", "sql"), buffer.get("url"), path), buffer, path)


@contextmanager
def open_empty(config: "Config") -> Iterator[Storage]:
    """The buffer of a run that does not exist yet."""
    with closing(_open_on_disk(config.buffer.storage, config.buffer.url, config.run_dir)) as storage:
        if storage.read(batches.newest_group_pk) or storage.read(run_state.last_step):
            raise ConfigError(f"{storage.name} is in use already. Set buffer.url to an empty buffer.")
        yield storage


def settings_of(run: str) -> dict[str, Any] | None:
    """What a run's folder says of its settings. None if RUN is a buffer alone."""
    return None if "://" in run else run_folder.settings_in(Path(run))


def url_of(config: "Config") -> str:
    return _locate(config.buffer.storage, config.buffer.url, config.run_dir)[1]


def without_password(run: str) -> str:
    """RUN as it may be shown."""
    if not scheme_of(run).startswith("postgres"):
        return run
    return hide_passwords(re.sub(r"(?<=://)([^:/]*):.*@", r"\1@", run).partition("?")[0])


def make_folder(config: "Config") -> None:
    """Make `run_dir`, unless the run would overwrite files there that are not its own."""
    for name in (CONFIG, "model", "weights"):
        if (config.run_dir / name).exists() and not is_written_by_rollbook(config.run_dir / CONFIG):
            raise ConfigError(f"{config.run_dir} holds a '{name}' that is not from a run. Use another run_dir.")
    if move := run_folder.move_of(config.run_dir):
        copied_runs.refuse_shared_files(config.run_dir, move.origin)
    try:
        (config.run_dir / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot make run_dir {config.run_dir}: {error.strerror}.") from error


def write_config(config: "Config") -> None:
    from filelock import FileLock

    text = run_folder.HEADER + yaml12.dump(config.model_dump(mode="json"))
    with FileLock(config.run_dir / f".{CONFIG}.lock"), atomic_io.atomic_path(config.run_dir / CONFIG) as partial:
        partial.touch(0o600 if "@" in (config.buffer.url or "") or hide_passwords(text) != text else 0o666)
        partial.write_text(text, encoding="utf-8")


def _check_log_is_there(config: "Config", storage: Storage) -> None:
    """A checkpoint is never ahead of its own log. If one is, this is another buffer than the run's."""
    saved = run_folder.checkpoint_steps(config.run_dir)
    if saved and saved[-1] > (logged := storage.read(run_state.last_step)):
        newest = run_folder.checkpoint_path(config.run_dir, saved[-1])
        raise ConfigError(
            f"{newest} is ahead of the log in {storage.name}, which ends at step {logged}. "
            "Set buffer.storage and buffer.url to this run's buffer, or use a new run_dir."
        )


def _queue_link(folder: Path) -> Path:
    """It is named for the folder's place, so that a copy of a running run does not lead to the original's queue."""
    return folder / f".queue-{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]}"


def _unless_another_runs(storage: Storage, buffer: dict[str, Any], folder: Path) -> closing[Storage]:
    """The original of a copy may have moved since, and then only the buffer knows where it is."""
    try:
        if (
            buffer.get("url")
            and run_folder.move_of(folder)
            and (owner := storage.read(run_state.get, run_state.RUN_DIR))
        ):
            copied_runs.refuse_shared_buffer(folder, buffer["storage"], buffer["url"], Path(owner))
    except BaseException:
        storage.close()
        raise
    return closing(storage)


def _locate(storage: plugins.Spec, url: str | None, run_dir: Path) -> tuple[Any, str]:
    """The storage and the URL of a run's buffer. A copy that would reach its original's is refused unopened."""
    component = plugins.build("storage", storage)
    url = url or component.default_url(run_dir)
    if move := run_folder.move_of(run_dir):
        copied_runs.refuse_shared_buffer(run_dir, storage, url, move.origin)
    return component, url


def _open_on_disk(storage: plugins.Spec, url: str | None, run_dir: Path) -> Storage:
    component, url = _locate(storage, url, run_dir)
    if isinstance(component, QueueStorageConfig):
        raise _not_in_a_queue()
    opened: Storage = component.open(url, False)
    return opened


def _not_in_a_queue() -> ConfigError:
    return ConfigError("A queue lives in memory, and would lose what this command writes. Use sql or file storage.")


def _needs_host(component: Any) -> bool:
    return isinstance(component, QueueStorageConfig) and component.ray_address is None


log = logging.getLogger("rollbook")


def check_buffer_owner(config: Config, storage: Storage) -> None:
    """Either may move: a folder keeps its config.yaml, and a buffer keeps the name of its folder."""
    owner = storage.read(run_state.get, run_state.RUN_DIR)
    if owner and not Move(Path(owner), config.run_dir).happened:
        return
    if (settings := run_folder.settings_in(config.run_dir)) is None:
        if owner and config.buffer.url and storage.read(run_state.last_step):
            raise ConfigError(f"{storage.name} holds the run in {owner}. A new run_dir needs a buffer.url of its own.")
        return
    if owner:
        copied_runs.refuse_shared_buffer(config.run_dir, config.buffer.storage, url_of(config), Path(owner))
    move = run_folder.move_of(config.run_dir)
    if move and owner == str(move.origin):  # the buffer was copied or moved too, wherever it now is
        return
    before, now = settings["buffer"], config.buffer
    if (canonical_spec("storage", before["storage"]), before["url"]) != (
        canonical_spec("storage", now.storage),
        now.url,
    ):
        raise ConfigError(
            f"The run in {config.run_dir} began in another buffer than {storage.name}. Set buffer.storage and "
            f"buffer.url as its {CONFIG} has them, or use a new run_dir."
        )


def follow_move(config: Config, storage: Storage) -> None:
    """Before a moved or copied run starts, update what its buffer remembers of the old place."""
    if move := run_folder.move_of(config.run_dir):
        for role in SECTIONS:  # a model that lies in the project has moved with it, and is no other model for that
            before, now = (
                move.apply(storage.read(run_state.get, f"{role}_settings") or {}),
                resume_invariants(config, role),
            )
            storage.write(workers.amend_settings, role, {key: now[key] for key in now if before.get(key) == now[key]})
    owner = storage.read(run_state.get, run_state.RUN_DIR)
    if owner and run_folder.holds_run(config.run_dir) and Move(Path(owner), config.run_dir).happened:
        is_copy = run_folder.holds_run(Path(owner))
        if storage.write(workers.change_folder, owner, str(config.run_dir), is_copy):
            log.info("This run was %s from %s, and continues here.", "copied" if is_copy else "moved", owner)
            if is_copy:  # or the copy would log into the original's W&B run
                (config.run_dir / ".wandb-id").unlink(missing_ok=True)


def record_buffer_owner(config: Config, storage: Storage) -> None:
    storage.write(run_state.put, run_state.RUN_DIR, str(config.run_dir))
