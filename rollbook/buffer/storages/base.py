"""The interface that every storage backend of the buffer implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from rollbook.errors import ConfigError, StorageError

T = TypeVar("T")
Cursor = tuple[list[str], Iterable[Sequence[Any]]]  # The column names of a query, and a stream of its rows.


class Storage(ABC):
    """A backend of the buffer, which runs transactions.

    A transaction is a module-level function that takes a `Database` and picklable arguments, so that it can be sent to
    a storage in another process.
    """

    name: str  # The name to show in messages. It contains no password.

    @abstractmethod
    def write(self, transaction: Callable[..., T], *arguments: object, durable: bool = True) -> T:
        """Run a transaction atomically and return its result. If `durable` is false, a power failure may undo it."""

    @abstractmethod
    def read(self, transaction: Callable[..., T], *arguments: object) -> T:
        """Run a read-only transaction, which blocks no other process, and return its result."""

    @abstractmethod
    def query(self, sql: str) -> AbstractContextManager[Cursor]:
        """Run a user's SQL statement in such a way that it cannot write or stall the run."""

    @abstractmethod
    def close(self) -> None: ...

    def limits(self, capacity: int | None, keep_steps: int | None) -> tuple[int | None, int | None]:
        """Return the `capacity` and `keep_steps` that apply, which are the user's values or this storage's defaults."""
        return capacity, keep_steps

    def save(self, path: Path) -> None:  # noqa: B027
        """Write a snapshot of the buffer to `path`, if this storage is in memory."""

    def restore(self, path: Path) -> None:  # noqa: B027
        """Load the snapshot that `save` wrote to `path`, if this storage is in memory and is empty."""

    def check_condition(self, condition: str) -> None:
        """Raise ConfigError unless a user's `where` is a valid SQL condition on the `experiences` view."""
        try:
            with self.query(f"SELECT 1 FROM experiences WHERE ({condition}\n) LIMIT 0") as (_, rows):
                list(rows)
        except StorageError as error:
            raise ConfigError(f"where: '{condition}' is not a condition on the experiences view. {error}") from error
