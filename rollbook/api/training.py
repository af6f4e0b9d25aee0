"""`rollbook.train`: `rollbook run` as a function, which also takes datasets and components as Python objects."""

import os
import secrets
import time
import warnings
from collections.abc import Mapping
from pathlib import Path

from rollbook.api.inputs import Inputs, Override, flatten
from rollbook.api.process import start_launcher
from rollbook.api.run import Run
from rollbook.config import run_folder
from rollbook.config.loader import read_settings
from rollbook.coordinator import run_state
from rollbook.errors import RollbookError
from rollbook.launcher import resuming, watching
from rollbook.monitors.progress import read_progress

PathLike = str | os.PathLike[str]


def train(
    model: PathLike | Mapping[str, object] | None = None,
    tasks: object = None,
    reward: object = None,
    run_dir: PathLike | None = None,
    eval_tasks: object = None,
    workflow: object = None,
    config: PathLike | Mapping[str, object] | None = None,
    wait: bool = True,
    **settings: object,
) -> Run:
    """Train a model, or resume the run in `run_dir`. If the run fails, raise RollbookError.

    Args:
        model: A Hugging Face name or a folder, or the config's `model` section as a dictionary.
        tasks: A path, a list of rows, a Dataset or a DataFrame, or the config's `tasks` section as a dictionary.
        reward: A function of `(response, task)`, a TRL reward function, a built-in name, or a list of these to sum.
        run_dir: The folder for the run's outputs. It defaults to that of `config`, or else to a new one in `runs/`.
        eval_tasks: The held-out tasks, in any form that `tasks` takes.
        workflow: The workflow that runs each episode.
        config: A YAML file or a dictionary of settings, which the other arguments override.
        wait: If false, return once the run has started. It then continues even if this process ends.
        **settings: Any other config keys, such as `trainer={"steps": 30}`. Any component may be an object.
    """
    config_file = None if config is None or isinstance(config, Mapping) else Path(config).expanduser().absolute()
    arguments = {
        "model" if isinstance(model, Mapping) else "model.path": model,
        "tasks" if _is_tasks_section(tasks) else "tasks.path": tasks,
        "tasks.eval_path": eval_tasks,
        "explorer.reward": reward,
        "explorer.workflow": workflow,
        "run_dir": run_dir,
    }
    overrides = [
        *flatten(config if isinstance(config, Mapping) else {}),
        *flatten(settings),
        *flatten({key: value for key, value in arguments.items() if value is not None}),
    ]
    run = Run(_choose_run_dir(config_file, overrides))
    if run._is_running():
        raise RollbookError(
            f"The run in {run.dir} is in progress. To stop it, call rollbook.open_run('{run.dir}').stop()."
        )
    if config_file is None or "run_dir" in dict(overrides) or "run_dir" not in read_settings(config_file):
        overrides.append(("run_dir", str(run.dir)))
    inputs = Inputs(run.dir)
    earlier_steps = watching.try_read(run.dir, run_state.last_step)
    try:
        run._attach(start_launcher(run.dir, config_file, inputs.store(overrides), attached=wait), wait)
    except RollbookError as error:
        inputs.discard_if_unused(str(error))
        if resuming.NEW_RUN_ADVICE in str(error):
            error.add_note(
                f"In Python, pass a new run_dir. To start from this run's weights, pass '{run.dir}' as the model."
            )
        raise
    if earlier_steps:
        _warn_if_nothing_is_trained(run, earlier_steps, has_ended=wait)
    return run


def _warn_if_nothing_is_trained(run: Run, earlier_steps: int, has_ended: bool) -> None:
    """Someone who edits the reward and runs the cell again would otherwise take the old model for a new one."""
    progress = watching.try_read(run.dir, read_progress)
    last_step = progress and (progress.step if has_ended else progress.total_steps)
    if last_step and last_step <= earlier_steps:
        warnings.warn(
            f"This call trains nothing, because the run in {run.dir} had already finished, after {earlier_steps} "
            "steps. To continue it, raise trainer.steps. To start over, pass a new run_dir.",
            stacklevel=3,
        )


def _is_tasks_section(tasks: object) -> bool:
    return isinstance(tasks, Mapping) and "name" not in tasks and bool({"path", "sources"} & tasks.keys())


def _choose_run_dir(config_file: Path | None, overrides: list[Override]) -> str:
    if folder := dict(overrides).get("run_dir"):
        return str(folder)
    if config_file and config_file.name == run_folder.CONFIG_FILE and run_folder.holds_run(config_file.parent):
        return str(config_file.parent)
    if config_file and (folder := read_settings(config_file).get("run_dir")):
        return str(folder)
    # The suffix keeps apart the runs of a sweep that start in the same second.
    return f"{time.strftime('runs/%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}"
