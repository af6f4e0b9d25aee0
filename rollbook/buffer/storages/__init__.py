"""The config options of the built-in storages, and `connect`, which opens a storage from its URL."""

import re
from pathlib import Path

from rollbook import plugins
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.sqlite import SqliteStorage
from rollbook.errors import ConfigError, import_extra
from rollbook.plugins import Options, Spec

SCHEMES = {"sqlite": "sql", "postgresql": "sql", "postgres": "sql", "file": "file", "queue": "queue"}


class SqlStorageConfig(Options):
    """Store the buffer in SQLite or PostgreSQL, depending on the URL."""

    def default_url(self, run_dir: Path) -> str:
        return f"sqlite:///{run_dir / 'book.db'}"

    def open(self, url: str, read_only: bool) -> Storage:
        if scheme_of(url) == "sqlite":
            return SqliteStorage(_path(url, "sqlite:///"), read_only)
        import_extra("psycopg", "postgres")
        from rollbook.buffer.storages.postgres import PostgresStorage

        return PostgresStorage(url, read_only)


class FileStorageConfig(Options):
    """Store the buffer in a folder of Parquet files."""

    def default_url(self, run_dir: Path) -> str:
        return f"file://{run_dir / 'book'}"

    def open(self, url: str, read_only: bool) -> Storage:
        from rollbook.buffer.storages.file import FileStorage  # PyArrow is slow to import.

        return FileStorage(_path(url, "file://"), read_only)


class QueueStorageConfig(Options):
    """Keep the buffer in memory: in this process, or in a named actor if Ray is connected."""

    ray_address: str | None = None  # The address of a running Ray cluster. A queue never starts one.

    def default_url(self, run_dir: Path) -> str:
        return f"queue://{run_dir}"

    def open(self, url: str, read_only: bool) -> Storage:
        from rollbook.buffer.storages.queue import open_queue

        return open_queue(url.removeprefix("queue://"), self.ray_address, read_only)


def scheme_of(url: str) -> str:
    """Return a URL's scheme, without any SQLAlchemy driver suffix such as `+psycopg`."""
    match = re.match(r"([A-Za-z][\w.-]*)(\+\w+)?:", url)  # The errors of `urlsplit` can quote parts of a password.
    return match[1].lower() if match else ""


def database_file(url: str) -> Path | None:
    """Return the SQLite file that holds the tables of the buffer at `url`, or None if it has no such file."""
    if url.startswith("file://"):
        return _path(url, "file://") / "index.db"
    return _path(url, "sqlite:///") if url.startswith("sqlite:///") else None


def connect(url: str, storage: Spec | None = None, *, read_only: bool = False) -> Storage:
    """Open `url` with the given storage, or with the built-in one for its scheme."""
    scheme = scheme_of(url)
    if storage is None and scheme not in SCHEMES:
        actual = f", not '{scheme}:'" if scheme else ""
        raise ConfigError(f"A buffer's URL starts with sqlite:///, postgresql://, file:// or queue://{actual}.")
    return plugins.build("storage", SCHEMES[scheme] if storage is None else storage).open(url, read_only)


def _path(url: str, prefix: str) -> Path:
    if not url.startswith(prefix) or url.removeprefix(prefix) in ("", ":memory:"):
        raise ConfigError(f"'{url}' names no path. Write {prefix}name, or use queue://name for a buffer in memory.")
    return Path(url.removeprefix(prefix)).expanduser().resolve()
