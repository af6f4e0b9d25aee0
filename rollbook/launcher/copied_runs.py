"""A copy of a run must never write into the original. These checks find what the two folders would still share."""

from contextlib import closing
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.buffer.storages import QueueStorageConfig, connect, database_file, scheme_of
from rollbook.config import run_folder
from rollbook.errors import ConfigError, StorageError

_WRITTEN_IN_PLACE = ("book.db", "book", "checkpoints", "weights", "logs", "evals", "tensorboard")


def refuse_shared_buffer(folder: Path, storage: plugins.Spec, url: str, other: Path) -> None:
    """`storage` and `url` name the buffer that the run in `folder` is about to use."""
    if (settings := _settings_of_other(folder, other)) is None:
        return
    component = plugins.build("storage", storage)
    if (
        isinstance(component, QueueStorageConfig) and component.ray_address is None
    ):  # each launcher holds a queue of its own
        return
    buffer = settings.get("buffer", {})
    if _same_buffer(
        url, buffer.get("url") or plugins.build("storage", buffer.get("storage", "sql")).default_url(other)
    ):
        raise ConfigError(
            f"{folder} has no buffer of its own: the one that it names belongs to the run in {other}. Use that "
            f"folder. Or copy the buffer too, and start the copy with: rollbook run {folder / run_folder.CONFIG} "
            "buffer.url=URL_OF_THE_COPY"
        )


def refuse_shared_files(folder: Path, other: Path) -> None:
    """`cp -r` keeps symbolic links, and `cp -al` makes hard links."""
    if _settings_of_other(folder, other) is None:
        return
    for name in _WRITTEN_IN_PLACE:
        if run_folder.same_file(folder / name, other / name):
            raise ConfigError(
                f"{folder / name} is a link to the same data as {other / name}, so this run would write into that "
                "one. Copy the run with `cp -rL`."
            )


def _settings_of_other(folder: Path, other: Path) -> dict[str, Any] | None:
    return None if run_folder.same_file(folder, other) else run_folder.settings_in(other)


def _same_buffer(url: str, other_url: str) -> bool:
    if url == other_url:
        return True
    if (file := database_file(url)) and (other_file := database_file(other_url)):
        return run_folder.same_file(file, other_file)
    if not all(scheme_of(each).startswith("postgres") for each in (url, other_url)):
        return False
    try:
        return _database_identity(url) == _database_identity(other_url)
    except StorageError:  # one of the two holds no buffer, or is gone
        return False


def _database_identity(url: str) -> tuple[Any, ...]:
    """Two URLs can spell one PostgreSQL database differently."""
    query = "SELECT extract(epoch FROM pg_postmaster_start_time()), current_database(), current_schema()"
    with closing(connect(url, read_only=True)) as storage, storage.query(query) as (_, rows):
        return tuple(next(iter(rows)))
