"""File locks between processes. The kernel releases a lock when its holder exits, even by SIGKILL."""

import fcntl
import os
import weakref
from pathlib import Path
from typing import IO

SHARED, EXCLUSIVE = fcntl.LOCK_SH, fcntl.LOCK_EX

_locked_files: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    """Close the lock files in a forked child, such as a worker of a reward's pool, which would keep them locked."""
    for file in _locked_files:
        file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


def try_lock(path: Path, mode: int) -> IO[str] | None:
    """Return the open file, which holds the lock until it is closed, or None if a conflicting lock is held."""
    file = path.open("a+")
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if not isinstance(error, BlockingIOError):
            raise
        return None
    _locked_files.add(file)
    return file


def lock(path: Path) -> IO[str]:
    """Wait for an exclusive lock, and return the open file that holds it."""
    file = path.open("a+")
    _locked_files.add(file)
    fcntl.flock(file, EXCLUSIVE)
    return file


def is_held_exclusively(path: Path) -> bool:
    if file := try_lock(path, SHARED):
        file.close()
    return file is None
