"""Turn the RUN arguments of `view`, `sql` and `compare` into runs. An argument may be a folder of runs."""

import functools
from collections.abc import Sequence
from pathlib import Path

from rollbook.analysis.runs import StoredRun
from rollbook.config import run_folder
from rollbook.errors import RollbookError
from rollbook.launcher import run_dir


def find_runs(arguments: Sequence[str]) -> list[StoredRun]:
    locations = dict.fromkeys(location for argument in arguments for location in runs_inside(argument) or [argument])
    runs = list(map(stored_run, locations))
    names = [run.name for run in runs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise RollbookError(f"Two of these buffers have the name {repeated[0]}. Name their runs' folders instead.")
    return runs


def stored_run(location: str) -> StoredRun:
    with run_dir.open_readonly(location):  # A wrong RUN should be reported at once, and not on a web page.
        settings = run_dir.saved_settings(location) or {}
    models = (f"{location}/model", settings["model"]["path"]) if settings else ()
    name = run_dir.without_password(location) if "://" in location else str(Path(location))
    return StoredRun(name, functools.partial(run_dir.open_readonly, location), settings, models)


def runs_inside(argument: str) -> list[str]:
    """Return the runs directly inside a folder that is not a run itself."""
    folder = Path(argument)
    if "://" in argument or not folder.is_dir() or _is_run(folder):
        return []
    return [str(child) for child in sorted(folder.iterdir()) if child.is_dir() and _is_run(child)]


def _is_run(folder: Path) -> bool:
    return run_folder.holds_run(folder) or (folder / run_dir.BUFFER_FILE).exists()
