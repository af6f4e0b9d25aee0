"""Locks on files. The kernel releases one when its holder ends, however it ends."""

import fcntl
import os
import weakref
from pathlib import Path
from typing import IO

SHARED, EXCLUSIVE = fcntl.LOCK_SH, fcntl.LOCK_EX

_held: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    """A forked child, such as a worker of a reward's process pool, would otherwise hold them while it lives."""
    for file in _held:
        file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


def try_lock(path: Path, kind: int) -> IO[str] | None:
    """Return the open file, which holds the lock until it is closed, or None if another holder is in the way."""
    file = path.open("a+")
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if not isinstance(error, BlockingIOError):
            raise
        return None
    _held.add(file)
    return file


def is_held_exclusively(path: Path) -> bool:
    if lock := try_lock(path, SHARED):
        lock.close()
    return lock is None
