"""Turn a `model.path` that names a run, a checkpoint or an adapter into a model folder that any loader can read.

A run trains on, and deletes its old checkpoints. So a run that starts from one keeps a copy of the weights, in
`base_models/`, and uses that copy whenever it is resumed.
"""

import itertools
import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollbook.config import Config, run_folder
from rollbook.errors import ConfigError
from rollbook.launcher import run_dir
from rollbook.launcher.save import is_adapter, run_of_checkpoint
from rollbook.utils import atomic_io

log = logging.getLogger("rollbook")

COPIES = "base_models"
_SOURCE_FILE = "rollbook_source.txt"  # in a copy: the `model.path` that it was made from


def pinned(config: Config) -> Config:
    """Return the config with `model.path` at the run's own copy of the weights, which is made on the first call."""
    from filelock import FileLock

    if not (source := _source(config)):
        return config
    if run_folder.same_file(run_of_checkpoint(source) or source, config.run_dir):
        raise ConfigError(
            "model.path names the run in run_dir itself. To start a new run from it, set another run_dir."
        )
    run_dir.make_folder(config)
    copies = config.run_dir / COPIES
    atomic_io.make_folder(copies)
    with FileLock(copies / ".lock"):  # An explorer and the trainer may be started at the same time.
        if not (folder := _existing_copy(config, source)):
            names = (f"{source.name}-{number}" if number > 1 else source.name for number in itertools.count(1))
            folder = next(copies / name for name in names if not (copies / name).exists())
            with atomic_io.atomic_path(folder) as partial:
                _save(config, source, partial)
                (partial / _SOURCE_FILE).write_text(str(source), encoding="utf-8")
    return _with_path(config, folder)


@contextmanager
def temporary(config: Config) -> Iterator[Config]:
    """Yield a config whose `model.path` can be loaded, for a command that starts no run."""
    if not (source := _source(config)):
        yield config
    elif folder := _existing_copy(config, source):
        yield _with_path(config, folder)
    else:
        with tempfile.TemporaryDirectory(prefix="rollbook-") as parent:
            _save(config, source, Path(parent, source.name))
            yield _with_path(config, Path(parent, source.name))


def _source(config: Config) -> Path | None:
    """Return `model.path` if it needs a copy. That includes a folder which was copied once, and may be gone by now."""
    path = Path(config.model.path or "")
    if not path.is_absolute():  # It is a hub name.
        return None
    is_run = run_folder.is_written_by_rollbook(path / run_folder.CONFIG_FILE)
    return path if is_run or run_of_checkpoint(path) or is_adapter(path) or _existing_copy(config, path) else None


def _existing_copy(config: Config, source: Path) -> Path | None:
    move = run_folder.detect_move(config.run_dir)
    for marker in sorted((config.run_dir / COPIES).glob(f"[!.]*/{_SOURCE_FILE}")):
        original = marker.read_text(encoding="utf-8")
        if str(source) == original or (move and str(source) == move.apply(original)):
            return marker.parent
    return None


def _save(config: Config, source: Path, folder: Path) -> None:
    """Run `rollbook save` as a child, so that a launcher is not left holding the model's memory or a GPU."""
    print(f"Reading the weights of {source}", file=sys.stderr)
    command = [sys.executable, "-m", "rollbook.cli", "save", "--merge", "--", str(source), str(folder)]
    if is_adapter(source):
        command += [f"model.dtype={config.model.dtype}", f"model.trust_remote_code={config.model.trust_remote_code}"]
    child = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if child.returncode:
        cause = child.stderr.rpartition("error: ")[2].strip() or f"exit code {child.returncode}"
        raise ConfigError(f"model.path names {source}, whose weights cannot be read: {cause}")


def _with_path(config: Config, folder: Path) -> Config:
    return config.model_copy(update={"model": config.model.model_copy(update={"path": str(folder)})})
