"""The `config.yaml` that Rollbook writes into a run's folder, and what its paths mean once the folder has moved.

The file holds absolute paths, and its `run_dir` says where the folder was when it was written. Read from another
place, each path is taken to have moved along with the folder. `rollbook status` uses this module, so it does not import
`rollbook.config`, whose models are slow to load.

Where a run keeps its checkpoints. Commands that load no model need this too.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rollbook.errors import ConfigError
from rollbook.utils import yaml12

_CHECKPOINT_PREFIX = "step-"


def checkpoints_folder(run_dir: Path) -> Path:
    return run_dir / "checkpoints"


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return checkpoints_folder(run_dir) / f"{_CHECKPOINT_PREFIX}{step:06d}"


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix(_CHECKPOINT_PREFIX))


def checkpoint_steps(run_dir: Path) -> list[int]:
    """Those that are saved, oldest first."""
    numbers = (
        path.name.removeprefix(_CHECKPOINT_PREFIX)
        for path in checkpoints_folder(run_dir).glob(f"{_CHECKPOINT_PREFIX}*")
    )
    return sorted(int(number) for number in numbers if number.isdecimal())


CONFIG = "config.yaml"
HEADER = "# Written by Rollbook: the settings that this run last started with.\n"

_SIGNS_OF_A_RUN = (f".{CONFIG}.lock", "book.db", "book", "checkpoints", "logs/trainer.log", "logs/explorer.log")
_PATH = re.compile(r"(?P<scheme>sqlite:///|file://)?(?P<path>/[^\0\n]*?)(?P<object>(?<=\.py):\w+)?")


@dataclass(frozen=True)
class Move:
    """A run's folder was at `origin` and is now at `folder`, whether it was moved or copied."""

    origin: Path
    folder: Path

    @property
    def happened(self) -> bool:
        return self.origin != self.folder and not same_file(self.origin, self.folder)

    def apply(self, value: Any) -> Any:
        """Settings with each path, file URL and `file.py:object` in them pointing to where that now is."""
        if isinstance(value, dict):
            return {key: self.apply(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.apply(item) for item in value]
        if not isinstance(value, str) or not (match := _PATH.fullmatch(value)):
            return value
        moved = self._new_place(Path(match["path"]))
        return value if moved is None else f"{match['scheme'] or ''}{moved}{match['object'] or ''}"

    def _new_place(self, path: Path) -> Path | None:
        """What was inside the folder has moved with it. What lay beside it has, if it lies beside it again."""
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
    """A `config.yaml` that was copied out alone, to start another run from, does not make its folder a run."""
    return is_written_by_rollbook(folder / CONFIG) and any(os.path.exists(folder / name) for name in _SIGNS_OF_A_RUN)


def loader_for(content: bytes) -> type[yaml.SafeLoader]:
    """The first release wrote `config.yaml` as YAML 1.1, with no directive, and left the string `089` unquoted."""
    is_old = content.startswith(HEADER.encode()) and b"%YAML 1.2" not in content
    return yaml.SafeLoader if is_old else yaml12.Loader


def settings_in(folder: Path) -> dict[str, Any] | None:
    """A run's settings, with their paths as they are now. None if the folder has no `config.yaml` of Rollbook's."""
    settings = _as_written(folder)
    return None if settings is None else relocated(settings, folder)


def move_of(folder: Path) -> Move | None:
    """None unless the folder holds a run that last started somewhere else."""
    settings = _as_written(folder)
    return None if settings is None else _move(settings, folder)


def relocated(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    move = _move(settings, folder)
    return move.apply(settings) | {"run_dir": str(move.folder)} if move else settings


def path_within(path: Path, folder: Path) -> Path | None:
    """`path` relative to `folder` if it lies there, even when one of the two is spelled through a symbolic link."""
    if path.is_relative_to(folder):
        return path.relative_to(folder)
    real_path, real_folder = Path(os.path.realpath(path)), os.path.realpath(folder)
    return real_path.relative_to(real_folder) if real_path.is_relative_to(real_folder) else None


def same_file(first: Path, second: Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def _move(settings: dict[str, Any], folder: Path) -> Move | None:
    move = Move(Path(os.path.abspath(str(settings.get("run_dir", folder)))), Path(os.path.abspath(folder)))
    return move if move.happened else None


def _as_written(folder: Path) -> dict[str, Any] | None:
    if not is_written_by_rollbook(path := folder / CONFIG):
        return None
    content = path.read_bytes()
    try:
        return dict(yaml.load(content, loader_for(content)))
    except (yaml.YAMLError, TypeError, ValueError):  # the cause is left out, since it quotes a line of the file
        raise ConfigError(f"{path} is no longer as Rollbook wrote it. Name the buffer's URL instead.") from None
