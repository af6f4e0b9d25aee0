"""The built-in storages as config components, and the way from a URL to an open one."""

import re
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.sqlite import SqliteStorage
from rollbook.errors import ConfigError, import_extra
from rollbook.plugins import Options, Spec

SCHEMES = {"sqlite": "sql", "postgresql": "sql", "postgres": "sql", "file": "file", "queue": "queue"}

__all__ = [
    "FileStorageConfig",
    "QueueStorageConfig",
    "SqlStorageConfig",
    "SqliteStorage",
    "connect",
    "database_file",
    "scheme_of",
]


class SqlStorageConfig(Options):
    """SQLite or PostgreSQL, by the URL."""

    def default_url(self, run_dir: Path) -> str:
        return f"sqlite:///{run_dir / 'book.db'}"

    def open(self, url: str, read_only: bool) -> Storage:
        if scheme_of(url) == "sqlite":
            return SqliteStorage(_path(url, "sqlite:///"), read_only)
        import_extra("psycopg", "postgres")
        from rollbook.buffer.storages.postgres import PostgresStorage

        return PostgresStorage(url, read_only)


class FileStorageConfig(Options):
    """A folder of Parquet segments."""

    def default_url(self, run_dir: Path) -> str:
        return f"file://{run_dir / 'book'}"

    def open(self, url: str, read_only: bool) -> Storage:
        from rollbook.buffer.storages.file import FileStorage  # PyArrow is slow to import

        return FileStorage(_path(url, "file://"), read_only)


class QueueStorageConfig(Options):
    """In memory: in this process, or in a named actor when Ray is connected."""

    ray_address: str | None = None  # a running cluster to connect to; a queue never starts one

    def default_url(self, run_dir: Path) -> str:
        return f"queue://{run_dir}"

    def open(self, url: str, read_only: bool) -> Storage:
        from rollbook.buffer.storages.queue import open_queue

        return open_queue(url.removeprefix("queue://"), self.ray_address, read_only)


def scheme_of(url: str) -> str:
    """A URL's scheme, without the driver that SQLAlchemy lets it name."""
    match = re.match(r"([A-Za-z][\w.-]*)(\+\w+)?:", url)  # `urlsplit` raises errors that quote parts of a password
    return match[1].lower() if match else ""


def database_file(url: str) -> Path | None:
    """The SQLite file that holds a buffer's state, if it has one."""
    if url.startswith("file://"):
        return _path(url, "file://") / "index.db"
    return _path(url, "sqlite:///") if url.startswith("sqlite:///") else None


def connect(url: str, storage: Spec | None = None, *, read_only: bool = False) -> Storage:
    """Open `url` with the given storage, or with the built-in one for its scheme."""
    if storage is None and (storage := SCHEMES.get(scheme_of(url))) is None:
        start = f", not '{scheme_of(url)}:'" if scheme_of(url) else ""
        raise ConfigError(f"A buffer's URL starts with sqlite:///, postgresql://, file:// or queue://{start}.")
    component: Any = plugins.build("storage", storage)
    opened: Storage = component.open(url, read_only)
    return opened


def _path(url: str, prefix: str) -> Path:
    if not url.startswith(prefix) or url.removeprefix(prefix) in ("", ":memory:"):
        raise ConfigError(f"'{url}' names no path. Write {prefix}name, or use queue://name for a buffer in memory.")
    return Path(url.removeprefix(prefix)).expanduser().resolve()
