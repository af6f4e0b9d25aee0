"""The files in a run's folder: where its checkpoints are, and the `config.yaml` that Rollbook writes there.

That file holds absolute paths, and its `run_dir` records where the folder was when the file was written. If the folder
is now somewhere else, the paths are assumed to have moved along with it.
"""

import copy
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rollbook.errors import ConfigError
from rollbook.utils import yaml12

CONFIG_FILE = "config.yaml"
HEADER = "# Written by Rollbook: the settings that this run last started with.\n"

_CHECKPOINT_PREFIX = "step-"
_RUN_FILES = (f".{CONFIG_FILE}.lock", "book.db", "book", "checkpoints", "logs/trainer.log", "logs/explorer.log")
_PATH = re.compile(r"(?P<scheme>sqlite:///|file://)?(?P<path>/[^\0\n]*?)(?P<object>(?<=\.py):\w+)?")


def checkpoints_folder(run_dir: Path) -> Path:
    return run_dir / "checkpoints"


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return checkpoints_folder(run_dir) / f"{_CHECKPOINT_PREFIX}{step:06d}"


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix(_CHECKPOINT_PREFIX))


def checkpoint_steps(run_dir: Path) -> list[int]:
    """Return the steps that have a checkpoint, oldest first."""
    paths = checkpoints_folder(run_dir).glob(f"{_CHECKPOINT_PREFIX}*")
    return sorted(checkpoint_step(path) for path in paths if path.name.removeprefix(_CHECKPOINT_PREFIX).isdecimal())


@dataclass(frozen=True)
class Move:
    """A run's folder was at `origin` and is now at `folder`, whether it was moved or copied."""

    origin: Path
    folder: Path

    @property
    def happened(self) -> bool:
        return self.origin != self.folder and not same_file(self.origin, self.folder)

    def apply(self, value: Any) -> Any:
        """Return the settings with each path, file URL and `file.py:object` pointing to its new location."""
        if isinstance(value, dict):
            return {key: self.apply(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.apply(item) for item in value]
        if not isinstance(value, str) or not (match := _PATH.fullmatch(value)):
            return value
        moved = self._new_location(Path(match["path"]))
        return value if moved is None else f"{match['scheme'] or ''}{moved}{match['object'] or ''}"

    def _new_location(self, path: Path) -> Path | None:
        """A path inside the run's folder moved with it. One outside did if it exists at the same relative position."""
        if (inside := path_within(path, self.origin)) is not None:
            return self.folder / inside
        if self.origin.is_relative_to(path) or path.parts[:2] != self.origin.parts[:2]:
            return None
        beside = os.path.normpath(self.folder / os.path.relpath(path, self.origin))
        return Path(beside) if os.path.exists(beside) else None


def is_written_by_rollbook(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return file.read(len(HEADER)) == HEADER.encode()


def holds_run(folder: Path) -> bool:
    """Whether a run has started in `folder`. A `config.yaml` that was copied there on its own does not count."""
    return is_written_by_rollbook(folder / CONFIG_FILE) and any(os.path.exists(folder / name) for name in _RUN_FILES)


def loader_for(content: bytes) -> type[yaml.SafeLoader]:
    """Choose the YAML loader. The first release wrote YAML 1.1, with no directive and with strings like `089` bare."""
    is_old = content.startswith(HEADER.encode()) and b"%YAML 1.2" not in content
    return yaml.SafeLoader if is_old else yaml12.Loader


def read_run_settings(folder: Path) -> dict[str, Any] | None:
    """Return a run's settings with up-to-date paths, or None if Rollbook has written no `config.yaml` in `folder`."""
    settings = _read_saved_settings(folder)
    return None if settings is None else relocated(settings, folder)


def detect_move(folder: Path) -> Move | None:
    """Return how the run in `folder` was moved or copied since it last started, or None if it was not."""
    settings = _read_saved_settings(folder)
    return None if settings is None else _detect_move(settings, folder)


def without_unused_cpus(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove the default `cpus` that release 0.1.0 stored for every local run. It now limits a process's threads."""
    launcher = settings.get("launcher")
    if isinstance(launcher, dict) and launcher.get("name") == "local" and "cpus" in (launcher.get("judge") or {}):
        for resources in launcher.values():
            if isinstance(resources, dict) and resources.get("cpus") == 1:
                del resources["cpus"]
    return settings


def relocated(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a run's saved settings with their paths updated for the folder that the run is in now."""
    move = _detect_move(settings, folder)
    return move.apply(settings) | {"run_dir": str(move.folder)} if move else settings


def path_within(path: Path, folder: Path) -> Path | None:
    """Return `path` relative to `folder`, or None if it is outside. Either may go through a symbolic link."""
    if path.is_relative_to(folder):
        return path.relative_to(folder)
    real_path, real_folder = Path(os.path.realpath(path)), os.path.realpath(folder)
    return real_path.relative_to(real_folder) if real_path.is_relative_to(real_folder) else None


def same_file(first: Path, second: Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def _detect_move(settings: dict[str, Any], folder: Path) -> Move | None:
    move = Move(Path(os.path.abspath(str(settings.get("run_dir", folder)))), Path(os.path.abspath(folder)))
    return move if move.happened else None


def _read_saved_settings(folder: Path) -> dict[str, Any] | None:
    if not is_written_by_rollbook(path := folder / CONFIG_FILE):
        return None
    content = path.read_bytes()
    try:
        return copy.deepcopy(_parse_settings(content))
    except (yaml.YAMLError, TypeError, ValueError):  # The cause quotes a line, which may hold a password.
        raise ConfigError(
            f"{path} was edited and cannot be read. Name the buffer's URL instead of the folder."
        ) from None


@functools.lru_cache(maxsize=16)
def _parse_settings(content: bytes) -> dict[str, Any]:
    """Parsing takes longer than opening the buffer, and whatever watches a run reads its settings at every poll."""
    return dict(yaml.load(content, loader_for(content)))
