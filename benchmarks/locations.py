"""Empty locations for a buffer on each storage, and the disk space that a buffer takes."""

import contextlib
import itertools
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import scratch

STORAGES = ("sqlite", "file", "queue", "postgresql")
_TABLE_BYTES = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


class Location:
    """An empty buffer. `storage` is one of STORAGES, or `folder` for a system that takes a bare path."""

    def __init__(self, storage: str, folder: Path, server: Any) -> None:
        folder.mkdir()
        self._storage, self._folder = storage, folder
        local = {"sqlite": f"sqlite:///{folder}/book.db", "file": f"file://{folder}", "queue": f"queue://{folder.name}"}
        self.address: str = server.new_database() if storage == "postgresql" else local.get(storage, str(folder))

    def size(self) -> int:
        """Return a closed buffer's bytes on disk, including indexes but not PostgreSQL's write-ahead log."""
        if self._storage != "postgresql":
            return sum(path.stat().st_size for path in self._folder.rglob("*") if path.is_file())
        import psycopg

        with psycopg.connect(self.address) as connection:
            return int(connection.execute(_TABLE_BYTES).fetchall()[0][0])


class Locations:
    def __init__(self, folder: Path, server: Any) -> None:
        self._folder, self._server, self._numbers = folder, server, itertools.count()

    @contextlib.contextmanager
    def new(self, storage: str) -> Iterator[Location]:
        folder = self._folder / f"buffer-{next(self._numbers)}"
        yield Location(storage, folder, self._server)
        shutil.rmtree(folder)


@contextlib.contextmanager
def open_locations(storages: Collection[str]) -> Iterator[Locations]:
    """Yield a source of empty locations, and start a temporary PostgreSQL server if `storages` needs one."""
    with scratch() as folder:
        if "postgresql" not in storages:
            yield Locations(folder, None)
            return
        from tests import postgres

        with postgres.server() as server:
            _require_durability(server.new_database())
            yield Locations(folder, server)


def _require_durability(url: str) -> None:
    """Exit if the server skips its syncs to disk, as a test server may, because writes would look too fast."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        for setting in ("fsync", "synchronous_commit", "full_page_writes"):
            if connection.execute("SELECT current_setting(%s)", [setting]).fetchone() != ("on",):
                raise SystemExit(f"The PostgreSQL server runs without {setting}, so its results would mislead.")
