"""What the rest of Rollbook needs of a storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from rollbook.errors import ConfigError, StorageError

T = TypeVar("T")
Rows = tuple[list[str], Iterable[Sequence[Any]]]


class Storage(ABC):
    """Runs transactions. A transaction is a module-level function that takes a `Database` and plain data."""

    name: str  # for messages; holds no password

    @abstractmethod
    def write(self, transaction: Callable[..., T], *arguments: Any, durable: bool = True) -> T:
        """Run `transaction` atomically. Unless `durable`, a power cut may undo it."""

    @abstractmethod
    def read(self, transaction: Callable[..., T], *arguments: Any) -> T:
        """Run a transaction that changes nothing, and so blocks nobody."""

    @abstractmethod
    def query(self, sql: str) -> AbstractContextManager[Rows]:
        """Column names and a stream of rows for a user's statement, which cannot write or stall the run."""

    @abstractmethod
    def close(self) -> None: ...

    def limits(self, capacity: int | None, keep_steps: int | None) -> tuple[int | None, int | None]:
        """The capacity and retention in force, given what the user asked for."""
        return capacity, keep_steps

    def save(self, path: Path) -> None:  # noqa: B027
        """Copy the contents to `path`, if this storage would otherwise lose them with its process."""

    def restore(self, path: Path) -> None:  # noqa: B027
        """Take over what `save` left at `path`, if this storage has lost its contents."""

    def check_condition(self, condition: str) -> None:
        """Refuse a `where` that is not a condition on the `experiences` view."""
        try:
            with self.query(f"SELECT 1 FROM experiences WHERE ({condition}\n) LIMIT 0") as (_, rows):
                list(rows)
        except StorageError as error:
            raise ConfigError(f"where: '{condition}' is not a condition on the experiences view. {error}") from error
