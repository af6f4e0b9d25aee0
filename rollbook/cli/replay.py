"""`apply` and `replay`: other settings on a run's stored rollouts."""

import asyncio
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.analysis import rescore
from rollbook.analysis.replay import ReplayChange, ReplayPlanner
from rollbook.analysis.rescore import GroupRescorer
from rollbook.buffer.storages import SqliteStorage
from rollbook.buffer.storages.base import Storage
from rollbook.cli import formatting
from rollbook.config import Config, load_config, run_folder
from rollbook.config.loader import make_config
from rollbook.config.resume import SECTIONS, resume_invariants
from rollbook.config.schema import DataKind
from rollbook.coordinator import base_weights, run_state, workers
from rollbook.coordinator.flow_control import NO_LIMIT
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import ConfigError
from rollbook.experience import Task
from rollbook.explorer.rewards.rescorer import Rescorer
from rollbook.launcher import run_dir, run_length
from rollbook.launcher.summary import command
from rollbook.launcher.worker_main import run_worker
from rollbook.operators.pipeline import Pipeline
from rollbook.utils import atomic_io

REWARD, EVAL_REWARD = "explorer.reward", "evaluation.reward"
VERDICTS = ("operators", "explorer.truncated_reward", REWARD)
TASK_PLACES = ("tasks.path", "tasks.eval_path", "tasks.sources", "evaluation.sets")
TASK_FILES = (*TASK_PLACES, "tasks.prompt_key", "tasks.answer_key", "tasks.workflow_key")
LIMITS = ("explorer.timeout", "explorer.reward_timeout", "explorer.retries", "explorer.concurrency")
APPLY = (*VERDICTS, *TASK_FILES, *LIMITS, EVAL_REWARD, "trainer.algorithm")
REPLAY = (*VERDICTS, EVAL_REWARD, "seed", "model", "trainer", "buffer.url", "buffer.storage", "launcher", *TASK_PLACES)


def apply(run: str, overrides: Sequence[str], into: Path | None) -> None:
    _check_keys("apply", overrides, APPLY)
    if _sets(overrides, EVAL_REWARD) and not _sets(overrides, REWARD):
        raise ConfigError(
            "apply scores held-out records again only together with the others. Name explorer.reward too."
        )
    with run_dir.open_readonly(run) as source:
        config = _config_for_apply(run_dir.settings_of(run) or {}, overrides)
        reviser = _reviser(config, source, overrides)
        algorithm = plugins.build("algorithm", config.trainer.algorithm)
        with _new_buffer(into) as target:
            outcome = asyncio.run(rescore.rescore_buffer(source, reviser, algorithm, target))
    formatting.print_lines(formatting.rescore_lines(outcome))
    print(
        f"Wrote {into / run_dir.BUFFER_FILE}."
        if into
        else "This was a dry run. --into DIR writes the result as a new buffer."
    )


def replay(run: str, into: Path, exclude: str | None, overrides: Sequence[str]) -> int:
    """Return the trainer's exit code."""
    _check_keys("replay", overrides, REPLAY)
    if _sets(overrides, "trainer.groups_per_step"):
        raise ConfigError("replay takes each step's groups from the log, so trainer.groups_per_step cannot change.")
    _check_unused(into)
    with run_dir.open_readonly(run) as source:
        config = run_length.with_schedule_end(_config_for_replay(run, into, overrides))
        pinned = {
            role: resume_invariants(config, role) | base_weights.fingerprints_for(config, role) for role in SECTIONS
        }
        comparable = {role: _as_source_has_them(run, source, role, pinned[role], overrides) for role in SECTIONS}
        revises = _sets(overrides, *VERDICTS)
        change = ReplayChange(
            comparable, _reviser(config, source, overrides), revises, _sets(overrides, REWARD), exclude
        )
        fork = ReplayPlanner(source, change, config.step_limit or NO_LIMIT - 1, run_folder.checkpoint_steps(Path(run)))
        try:
            run_dir.make_folder(config)
            with run_dir.open_empty(config) as target:
                asyncio.run(fork.copy_to(target))
                for role in SECTIONS:
                    target.write(workers.amend_settings, role, pinned[role])
            if fork.start:
                saved, copy = (run_folder.checkpoint_path(each, fork.start) for each in (Path(run), config.run_dir))
                shutil.copytree(saved, copy)
            trainer = config.trainer.model_copy(update={"steps": fork.outline.step})
            run_dir.write_config(config.model_copy(update={"trainer": trainer}))
        except BaseException:
            shutil.rmtree(config.run_dir, ignore_errors=True)
            raise
    formatting.print_lines(formatting.replay_lines(fork, exclude is not None))
    code = run_worker("trainer", into / run_dir.CONFIG, [], launched=False)
    path = shlex.quote(str(into / run_dir.CONFIG))
    if code:
        print(f"Finish it: {command()} train {path}")
    else:
        steps = max(config.step_limit, fork.outline.step + 10) if config.step_limit else "null"
        print(f"Continue: {command()} run {path} trainer.steps={steps}")
    return code


def _as_source_has_them(
    run: str, source: Storage, role: str, pinned: dict[str, Any], overrides: Sequence[str]
) -> dict[str, Any]:
    """The new run's pinned settings, with each path that has merely moved spelled as the source's buffer has it.

    Base weights that have been replaced are refused, unless the command names the model and so asks for them.
    """
    before = source.read(run_state.get, f"{role}_settings") or {}
    if move := run_folder.move_of(Path(run)):
        pinned = pinned | {key: value for key, value in before.items() if move.apply(value) == pinned.get(key, ())}
    named = {workers.MODEL_WEIGHTS: "model.path", workers.TEACHER_WEIGHTS: "trainer.algorithm.teacher"}
    workers.compare_weights(before, {key: pinned[key] for key in pinned if not _sets(overrides, named.get(key, ""))})
    return pinned


def _reviser(config: Config, source: Storage, overrides: Sequence[str]) -> GroupRescorer:
    """The reward runs again only if it is named, which also serves after an edit to its file."""
    if not _sets(overrides, REWARD):
        return GroupRescorer(Pipeline.of(config))
    return GroupRescorer(Pipeline.of(config), Rescorer(config), _tasks(config, source, overrides))


def _tasks(config: Config, source: Storage, overrides: Sequence[str]) -> dict[str, Task] | None:
    if not config.train_sets():
        return None
    tasks, before = RunDatasets.read(config), source.read(run_state.get, "explorer_settings") or {}
    for key, now in tasks.pinned().items():
        if before.get(key, now) != now and not _sets(overrides, key):
            raise ConfigError(
                f"The rows of {key} have changed since the run, and records name their tasks by row. "
                f"If each task is still in its row, say so by naming the file: {key}=FILE."
            )
    return {task.id: task for each in tasks for task in each}


def _config_for_apply(settings: dict[str, Any], overrides: Sequence[str]) -> Config:
    """Only what `apply` uses, so that it needs neither the run's other components nor, on a bare buffer, a config."""
    keys = set(APPLY)
    if _sets(overrides, REWARD):
        keys |= {"explorer.workflow", "explorer.stop"}  # whether a task needs a prompt, and what ended a response
    else:
        keys -= {REWARD, EVAL_REWARD, *TASK_FILES}
    used: dict[str, Any] = {"run_dir": str(Path.cwd()), "model": {"path": "unused"}}
    for key in keys:
        section, _, name = key.partition(".")
        if not name and section in settings:
            used[section] = settings[section]
        elif name in settings.get(section, {}):
            used.setdefault(section, {})[name] = settings[section][name]
    return make_config(used, overrides)


def _config_for_replay(run: str, into: Path, overrides: Sequence[str]) -> Config:
    if (settings := run_dir.settings_of(run)) is None:
        raise ConfigError("replay needs a run's folder, for its config.yaml and checkpoints, and not a buffer alone.")
    own_place = [f"run_dir={into}", "buffer.url=null"]
    if settings["buffer"]["url"] or plugins.label("storage", settings["buffer"]["storage"]) == "queue":
        own_place.append("buffer.storage=sql")
    config = load_config(Path(run, run_dir.CONFIG), [*own_place, *overrides])
    expert, before = config.trainer.expert, settings["trainer"].get("expert")
    counts = ("warmup_steps", "groups_per_step")
    if [getattr(expert, name, None) for name in counts] != [(before or {}).get(name) for name in counts]:
        raise ConfigError(
            "replay takes each step's examples from the log, so trainer.expert cannot come, go or change its counts. "
            "To train without them, use --exclude \"group_id LIKE 'expert:%'\"."
        )
    if _purpose_of(settings["trainer"]["algorithm"]) not in (None, "rollouts", config.purpose):
        raise ConfigError("This run's log holds written examples, which another kind of algorithm cannot learn from.")
    return config


def _purpose_of(algorithm: plugins.Spec) -> DataKind | None:
    """None if it no longer loads. That must not stop a replay which names another algorithm in its place."""
    try:
        target, _ = plugins.check("algorithm", algorithm)
    except ConfigError:
        return None
    return getattr(target, "purpose", None)


@contextmanager
def _new_buffer(folder: Path | None) -> Iterator[Storage | None]:
    if folder is None:
        yield None
        return
    _check_unused(folder)
    with (
        atomic_io.atomic_path(folder.resolve(), overwrite=False) as partial,
        closing(SqliteStorage(partial / run_dir.BUFFER_FILE)) as storage,
    ):
        yield storage


def _check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.samefile(".")):
        raise ConfigError(f"{folder} exists already, and nothing is overwritten. Give --into a new folder.")


def _check_keys(name: str, overrides: Sequence[str], allowed: Sequence[str]) -> None:
    for override in overrides:
        if "=" in override and not _sets([override], *allowed):
            raise ConfigError(f"{name} cannot set '{override.partition('=')[0]}'. It takes: {', '.join(allowed)}.")


def _sets(overrides: Sequence[str], *keys: str) -> bool:
    return any(override.startswith((f"{key}=", f"{key}.")) for override in overrides for key in keys)
