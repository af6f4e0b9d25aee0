"""From a config, or from the RUN that a command names, to the run's folder and its open buffer."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from rollbook import checkpoint_paths, files, plugins
from rollbook.buffer.control import state, stepping
from rollbook.buffer.storages import Queue, SqliteStorage, connect
from rollbook.buffer.storages.base import Storage
from rollbook.errors import ConfigError, RollbookError

if TYPE_CHECKING:
    from rollbook.config import Config

CONFIG = "config.yaml"
BOOK = "book.db"  # the SQLite buffer, or a queue's last saved image
QUEUE_LINK = ".queue"
_HEADER = "# Written by Rollbook: the settings that this run last started with.\n"


@contextmanager
def open_to_work(config: "Config") -> Iterator[Storage]:
    """The buffer of a run, for one of its sides."""
    from rollbook.buffer.storages import queue  # here and below: `status` starts sooner without it

    component, url = _locate(config.buffer.storage, config.buffer.url, config.run_dir)
    storage: Storage | None
    if not _needs_host(component):
        storage = component.open(url, False)
    elif not (storage := queue.hosted(url.removeprefix("queue://"), config.run_dir / QUEUE_LINK)):
        raise ConfigError(
            "A queue lives in memory, so separate processes need something to hold it. Use `rollbook run`, "
            "or set buffer.storage to {name: queue, ray_address: auto} with Ray running."
        )
    assert storage
    with closing(storage):
        storage.restore(config.run_dir / BOOK)
        _check_log_is_there(config, storage)
        try:
            yield storage
        finally:
            storage.save(config.run_dir / BOOK)


@contextmanager
def hold_queue(config: "Config") -> Iterator[None]:
    """Hold the run's queue in this process, if it has one that is not on Ray."""
    from rollbook.buffer.storages import queue

    component, url = _locate(config.buffer.storage, config.buffer.url, config.run_dir)
    name, link = url.removeprefix("queue://"), config.run_dir / QUEUE_LINK
    if not _needs_host(component):
        yield
        return
    if queue.hosted(name, link):
        raise RollbookError(f"The run in {config.run_dir} already has a trainer, under another `rollbook run`.")
    with queue.host(name, link) as storage:
        storage.restore(config.run_dir / BOOK)
        yield


def open_to_read(run: str) -> closing[Storage]:
    """The buffer behind a URL, an SQLite file or a run's folder, read-only."""
    folder = Path(run).resolve()
    if "://" in run:
        return closing(connect(run, read_only=True))
    if folder.is_file():
        return closing(SqliteStorage(folder, read_only=True))
    settings = settings_of(run)
    if settings is None and not (folder / BOOK).exists():
        raise ConfigError(f"{run} holds no run. Name a run's folder (its run_dir), or a buffer's URL.")
    buffer = (settings or {}).get("buffer", {})
    component, url = _locate(buffer.get("storage", "sql"), buffer.get("url"), folder)
    if not isinstance(component, Queue):
        return closing(component.open(url, True))
    from rollbook.buffer.storages import queue

    live: Storage | None
    try:
        live = queue.hosted(url, folder / QUEUE_LINK) if _needs_host(component) else component.open(url, True)
    except RollbookError:
        live = None
    return closing(live or SqliteStorage(folder / BOOK, read_only=True))


def open_to_fill(run: str) -> closing[Storage]:
    """The buffer behind a URL, an SQLite file or a folder, for writing. It is made if there is none."""
    path, buffer = Path(run).resolve(), (settings_of(run) or {}).get("buffer", {})
    if run.startswith("queue://"):
        raise _not_in_a_queue()
    if "://" in run:
        return closing(connect(run))
    if path.is_file():
        return closing(SqliteStorage(path))
    return closing(_open_on_disk(buffer.get("storage", "sql"), buffer.get("url"), path))


@contextmanager
def open_empty(config: "Config") -> Iterator[Storage]:
    """The buffer of a run that does not exist yet."""
    with closing(_open_on_disk(config.buffer.storage, config.buffer.url, config.run_dir)) as storage:
        if storage.read(stepping.newest) or storage.read(state.last_step):
            raise ConfigError(f"{storage.name} is in use already. Set buffer.url to an empty buffer.")
        yield storage


def settings_of(run: str) -> dict[str, Any] | None:
    """What a run's folder says of its settings. None if RUN is a buffer alone."""
    path = Path(run, CONFIG)
    if "://" in run or not _is_ours(path):
        return None
    try:  # not through `rollbook.config`, whose models are slow to import
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is no longer as Rollbook wrote it. Name the buffer's URL instead.") from error


def without_password(run: str) -> str:
    """RUN as it may be shown."""
    return re.sub(r"(?<=://)([^:/@]*):[^@]*@", r"\1@", run.partition("?")[0]) if run.startswith("postgres") else run


def make_folder(config: "Config") -> None:
    """Make `run_dir`, unless the run would overwrite files there that are not its own."""
    for name in (CONFIG, "model", "weights"):
        if (config.run_dir / name).exists() and not _is_ours(config.run_dir / CONFIG):
            raise ConfigError(f"{config.run_dir} holds a '{name}' that is not from a run. Use another run_dir.")
    try:
        (config.run_dir / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot make run_dir {config.run_dir}: {error.strerror}.") from error


def write_config(config: "Config") -> None:
    from filelock import FileLock

    text = _HEADER + yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    with FileLock(config.run_dir / f".{CONFIG}.lock"), files.atomic(config.run_dir / CONFIG) as partial:
        partial.touch(0o600 if "@" in (config.buffer.url or "") else 0o666)  # the URL may hold a password
        partial.write_text(text, encoding="utf-8")


def _check_log_is_there(config: "Config", storage: Storage) -> None:
    """A checkpoint is never ahead of its own log. If one is, this is another buffer than the run's."""
    saved = checkpoint_paths.steps(config.run_dir)
    if saved and saved[-1] > (logged := storage.read(state.last_step)):
        newest = checkpoint_paths.of_step(config.run_dir, saved[-1])
        raise ConfigError(
            f"{newest} is ahead of the log in {storage.name}, which ends at step {logged}. "
            "Set buffer.storage and buffer.url to this run's buffer, or use a new run_dir."
        )


def _is_ours(path: Path) -> bool:
    return os.path.isfile(path) and path.read_bytes().startswith(_HEADER.encode())


def _locate(storage: plugins.Spec, url: str | None, run_dir: Path) -> tuple[Any, str]:
    component = plugins.build("storage", storage)
    return component, url or component.default_url(run_dir)


def _open_on_disk(storage: plugins.Spec, url: str | None, run_dir: Path) -> Storage:
    component, url = _locate(storage, url, run_dir)
    if isinstance(component, Queue):
        raise _not_in_a_queue()
    opened: Storage = component.open(url, False)
    return opened


def _not_in_a_queue() -> ConfigError:
    return ConfigError("A queue lives in memory, and would lose what this command writes. Use sql or file storage.")


def _needs_host(component: Any) -> bool:
    return isinstance(component, Queue) and component.ray_address is None
