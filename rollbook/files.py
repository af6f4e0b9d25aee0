"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden path to write a file or a folder at, and move it to `path` when the block succeeds.

    The caller must be the only writer of `path`. With `durable`, the result also survives a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    _erase(partial)
    try:
        yield partial
        if durable:
            for each in [*partial.rglob("*"), partial] if partial.is_dir() else [partial]:
                _flush(each)
        if path.is_dir():
            remove(path)
        partial.replace(path)
    except BaseException:
        _erase(partial)
        raise
    if durable:
        _flush(path.parent)


def remove(path: Path) -> None:
    """Delete a file or a folder so that a kill never leaves part of it under its name."""
    hidden = path.with_name(f".{path.name}.removed")
    _erase(hidden)
    path.replace(hidden)
    _erase(hidden)


def sweep(folder: Path) -> None:
    """Delete what a killed `atomic` or `remove` left in `folder`."""
    for leftover in [*folder.glob(".*.partial"), *folder.glob(".*.removed")]:
        _erase(leftover)


def _erase(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
