"""Where a run keeps its checkpoints. Commands that load no model need this too."""

from pathlib import Path

_PREFIX = "step-"


def folder(run_dir: Path) -> Path:
    return run_dir / "checkpoints"


def of_step(run_dir: Path, step: int) -> Path:
    return folder(run_dir) / f"{_PREFIX}{step:06d}"


def step_of(path: Path) -> int:
    return int(path.name.removeprefix(_PREFIX))


def steps(run_dir: Path) -> list[int]:
    """Those that are saved, oldest first."""
    numbers = (path.name.removeprefix(_PREFIX) for path in folder(run_dir).glob(f"{_PREFIX}*"))
    return sorted(int(number) for number in numbers if number.isdecimal())
