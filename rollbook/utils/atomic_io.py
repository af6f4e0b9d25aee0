"""Write and delete files and folders atomically, even when several processes write to the same path."""

import errno
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollbook.errors import ConfigError


@contextmanager
def atomic_path(path: Path, *, durable: bool = True, overwrite: bool = True) -> Iterator[Path]:
    """Yield a hidden path to write a file or a folder at, and move it to `path` when the block succeeds.

    Each writer gets a hidden path of its own. With `overwrite`, the last one to finish wins. Without it, whatever has
    appeared at `path` in the meantime stays, unless it is an empty folder, and ConfigError is raised.
    With `durable`, the result also survives a power cut.
    """
    if not path.parent.is_dir():  # A later, durable write may rely on the folder, so it is synced in any case.
        make_folder(path.parent)
    with _unused_partial(path) as partial:
        try:
            yield partial
            if durable:
                for written in [*partial.rglob("*"), partial] if partial.is_dir() else [partial]:
                    _fsync(written)
            move = _replace if overwrite else _move_without_overwriting
            move(partial, path)
        finally:
            _erase(partial)
    if durable:
        _fsync(path.parent)


def make_folder(path: Path) -> None:
    """Create a folder with its parents, and sync their names, without which a power cut could lose all that it holds.

    Folders that exist are synced too, because whoever has just created them may not have done so.
    """
    path.mkdir(parents=True, exist_ok=True)
    folder = path.resolve()
    while not folder.is_mount() and os.access(folder.parent, os.R_OK | os.W_OK):  # Those above are not new.
        folder = folder.parent
        _fsync(folder)


def remove(path: Path) -> None:
    """Delete a file or a folder so that neither a kill nor a power cut leaves part of it under its name."""
    with _unused_partial(path, "removed") as hidden:
        path.replace(hidden)
        _fsync(path.parent)
        _erase(hidden)


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed `atomic_path` or `remove` left in `folder`, but nothing that a live process is writing."""
    leftovers = {*folder.glob(".*.partial"), *folder.glob(".*.removed")}
    for leftover in leftovers | {lock.with_suffix("") for lock in folder.glob(".*.held")}:
        with _try_lock(leftover) as locked:
            if locked:
                _erase(leftover)


@contextmanager
def _unused_partial(path: Path, suffix: str = "partial") -> Iterator[Path]:
    """Lock and yield the first unused hidden name. Names are reused, so leftovers of killed writers do not pile up."""
    for number in itertools.count():
        hidden = path.with_name(f".{path.name}{f'.{number}' if number else ''}.{suffix}")
        with _try_lock(hidden) as locked:
            if locked:
                _erase(hidden)
                yield hidden
                return


@contextmanager
def _try_lock(hidden: Path) -> Iterator[bool]:
    """Yield whether the name could be locked. The lock file is deleted afterwards, to keep the user's folder clean."""
    lock = hidden.with_name(f"{hidden.name}.held")
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = os.path.samestat(os.fstat(file.fileno()), lock.stat())  # Its last holder may have deleted it.
        except (BlockingIOError, FileNotFoundError):
            locked = False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            locked = True  # The file system has no locks, as on some network mounts, so writers cannot be told apart.
        try:
            yield locked
        finally:
            if locked:
                lock.unlink(missing_ok=True)


def _replace(partial: Path, path: Path) -> None:
    if path.is_dir():
        remove(path)
    partial.replace(path)


def _move_without_overwriting(partial: Path, path: Path) -> None:
    try:
        if partial.is_dir():
            partial.rename(path)  # This fails if the name belongs to a file, or to a folder that is not empty.
            return
        try:
            os.link(partial, path)  # Unlike a rename, this fails if the name is taken.
        except OSError:  # Either the name is taken, or the file system has no hard links, like exFAT or a bucket.
            path.touch(exist_ok=False)
            partial.replace(path)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise
        raise ConfigError(
            f"{path} was created by another program in the meantime, and nothing is overwritten. Choose a new name."
        ) from error


def _erase(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
