"""Try other settings on a run's stored rollouts, for `rollbook apply` and `rollbook replay`.

This module builds the configs and the new run's folder. `analysis.rescore` and `analysis.replay` process the records.
"""

import asyncio
import functools
import json
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.analysis.replay import ReplayChange, ReplayPlanner
from rollbook.analysis.rescore import GroupRescorer, RescoreReport, rescore_buffer
from rollbook.buffer.storages import SqliteStorage
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config, load_config, run_folder
from rollbook.config.loader import make_config
from rollbook.config.resume import SECTIONS_BY_ROLE, Settings, resume_invariants, with_step_settings
from rollbook.config.schema import DataKind, ModelConfig, TaskColumns
from rollbook.coordinator import base_weights, setting_changes
from rollbook.coordinator.flow_control import NO_LIMIT
from rollbook.coordinator.setting_changes import MODEL_WEIGHTS, TEACHER_WEIGHTS
from rollbook.data.stored_tasks import StoredTasks
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import ConfigError
from rollbook.experience import Experience
from rollbook.explorer.rewards.rescorer import Rescorer
from rollbook.launcher import run_dir, run_length, starting_model
from rollbook.operators.operator import Messages, Tokenize, Tools
from rollbook.operators.pipeline import Pipeline
from rollbook.utils.atomic_io import atomic_path

_REWARD = "explorer.reward"
_EVAL_REWARD = "evaluation.reward"
_FILTER_KEYS = ("operators", "explorer.truncated_reward", _REWARD)  # Changing one makes the operators run again.
_TASK_PATH_KEYS = ("tasks.path", "tasks.eval_path", "tasks.sources", "evaluation.sets")
_TASK_KEYS = (*_TASK_PATH_KEYS, *(f"tasks.{name}" for name in TaskColumns.model_fields))
_LIMIT_KEYS = ("explorer.timeout", "explorer.reward_timeout", "explorer.retries", "explorer.concurrency")
_TRAINING_KEYS = ("seed", "model", "trainer", "buffer.url", "buffer.storage", "launcher")
APPLY_KEYS = (*_FILTER_KEYS, *_TASK_KEYS, *_LIMIT_KEYS, _EVAL_REWARD, "trainer.algorithm")
REPLAY_KEYS = (*_FILTER_KEYS, _EVAL_REWARD, *_TRAINING_KEYS, *_TASK_PATH_KEYS)


def rescore_run(run: str, overrides: Sequence[str], into: Path | None) -> RescoreReport:
    """Run other operators or another reward on a run's records. With `into`, write the result there as a new buffer."""
    _check_overrides("apply", overrides, APPLY_KEYS)
    if _overridden(overrides, _EVAL_REWARD) and not _overridden(overrides, _REWARD):
        raise ConfigError("apply rescores held-out records only together with the others. Name explorer.reward too.")
    with run_dir.open_readonly(run) as source:
        settings = run_dir.saved_settings(run) or {}
        config = _apply_config(settings, overrides, with_tasks=_overridden(overrides, _REWARD))

        def read_datasets() -> RunDatasets | None:
            return _read_datasets(_apply_config(settings, overrides, with_tasks=True), source, overrides)

        rescorer = _make_rescorer(config, source, overrides, read_datasets, _lazy_tokenizer(settings))
        algorithm = plugins.build("algorithm", config.trainer.algorithm)
        if into is None:
            return asyncio.run(rescore_buffer(source, rescorer, algorithm, None))
        _check_folder_is_new(into)
        with (
            atomic_path(into.resolve(), overwrite=False) as partial,
            closing(SqliteStorage(partial / run_dir.BUFFER_FILE)) as target,
        ):
            return asyncio.run(rescore_buffer(source, rescorer, algorithm, target))


def create_replay(run: str, into: Path, exclude: str | None, overrides: Sequence[str]) -> tuple[Config, ReplayPlanner]:
    """Create a run in `into` from another run's training log. A trainer that resumes it redoes the changed steps."""
    _check_overrides("replay", overrides, REPLAY_KEYS)
    if _overridden(overrides, "trainer.groups_per_step"):
        raise ConfigError("replay takes each step's groups from the log, so trainer.groups_per_step cannot change.")
    _check_folder_is_new(into)
    with run_dir.open_readonly(run) as source:
        try:
            return _create_replay(run, source, into, exclude, overrides)
        except BaseException:
            shutil.rmtree(into, ignore_errors=True)
            raise


def _create_replay(
    run: str, source: Storage, into: Path, exclude: str | None, overrides: Sequence[str]
) -> tuple[Config, ReplayPlanner]:
    history = source.read(setting_changes.history)
    config = starting_model.pinned(run_length.with_schedule_end(_replay_config(run, into, overrides, history)))
    invariants = {}
    comparable = {}
    for role in SECTIONS_BY_ROLE:
        invariants[role] = resume_invariants(config, role) | base_weights.fingerprints_for(config, role)
        stored = source.read(setting_changes.stored_settings, role)
        comparable[role] = _with_stored_paths(invariants[role], stored, Path(run))
        _check_base_weights(comparable[role], stored, overrides)
    read_datasets = functools.partial(_read_datasets, config, source, overrides)
    # Each step's groups come from the log, so what the operators add now is not used.
    rescorer = _make_rescorer(config, source, overrides, read_datasets, tokenize=lambda messages, tools: [])
    filters_again = _overridden(overrides, *_FILTER_KEYS)
    named = {override.partition("=")[0] for override in overrides}
    replaced = {key for key, *_ in history.changes if _overridden(overrides, key) or key.partition(".")[0] in named}
    change = ReplayChange(comparable, rescorer, filters_again, _overridden(overrides, _REWARD), exclude, replaced)
    last_step = config.step_limit or NO_LIMIT - 1
    planner = ReplayPlanner(source, change, last_step, run_folder.checkpoint_steps(Path(run)))
    _write_new_run(config, planner, invariants, Path(run))
    return config, planner


def _write_new_run(
    config: Config, planner: ReplayPlanner, invariants: dict[str, dict[str, Any]], source_dir: Path
) -> None:
    run_dir.make_folder(config)
    with run_dir.open_empty(config) as target:
        asyncio.run(planner.copy_to(target))
        for role in SECTIONS_BY_ROLE:
            target.write(setting_changes.amend, role, invariants[role])
    if planner.start_step:
        with atomic_path(run_folder.checkpoint_path(config.run_dir, planner.start_step)) as partial:
            shutil.copytree(run_folder.checkpoint_path(source_dir, planner.start_step), partial)
    trainer = config.trainer.model_copy(update={"steps": planner.log_summary.step})
    run_dir.write_config(config.model_copy(update={"trainer": trainer}))


def _with_stored_paths(invariants: dict[str, Any], stored: Settings, source_dir: Path) -> dict[str, Any]:
    """Spell each path that only moved with the source run as its buffer does, so that it is not seen as a change."""
    if not (move := run_folder.detect_move(source_dir)):
        return invariants
    return invariants | {key: value for key, value in stored.items() if move.apply(value) == invariants.get(key, ())}


def _check_base_weights(invariants: dict[str, Any], stored: Settings, overrides: Sequence[str]) -> None:
    """Reject base or teacher weights that were replaced since the run, unless the command names that model."""
    model_keys = {MODEL_WEIGHTS: "model.path", TEACHER_WEIGHTS: "trainer.algorithm.teacher"}
    unchanged = {key: value for key, value in invariants.items() if not _overridden(overrides, model_keys.get(key, ""))}
    setting_changes.check_weights_unchanged(stored, unchanged)


def _make_rescorer(
    config: Config,
    source: Storage,
    overrides: Sequence[str],
    read_datasets: Callable[[], RunDatasets | None],
    tokenize: Tokenize,
) -> GroupRescorer:
    """Build the rescorer. The reward runs again only if an override names it, as a user does after editing its file."""
    pipeline = Pipeline.from_config(config)
    score = Rescorer(config) if _overridden(overrides, _REWARD) else None
    has_new_tasks = pipeline.declares("task") and _overridden(overrides, *_TASK_KEYS)
    datasets = read_datasets() if score or has_new_tasks else None
    tasks = {task.id: task for dataset in datasets for task in dataset} if datasets else None
    return GroupRescorer(pipeline, score, tasks, StoredTasks(source, read_datasets), tokenize)


def _lazy_tokenizer(settings: dict[str, Any]) -> Tokenize:
    """Return a tokenizer that loads only if an operator adds a group, since `apply` otherwise needs no model."""

    @functools.cache
    def load() -> Tokenize:
        from rollbook.data.sft import tokenize_messages
        from rollbook.policy.pretrained import load_tokenizer

        if "model" not in settings:
            raise ConfigError("add_group needs the model's tokenizer, so name a run's folder and not only its buffer")
        tokenizer, max_tokens = load_tokenizer(ModelConfig(**settings["model"]))
        return functools.partial(tokenize_messages, tokenizer, max_tokens=max_tokens)

    lock = threading.Lock()  # Concurrent calls of an operator tokenize in several threads.

    def tokenize(messages: Messages, tools: Tools) -> list[Experience]:
        with lock:
            return load()(messages, tools)

    return tokenize


def _read_datasets(config: Config, source: Storage, overrides: Sequence[str]) -> RunDatasets | None:
    if not config.train_sets():
        return None
    datasets = RunDatasets.read(config)
    stored = source.read(setting_changes.stored_settings, "explorer")
    for key, fingerprint in datasets.fingerprints().items():
        if stored.get(key, fingerprint) != fingerprint and not _overridden(overrides, key):
            raise ConfigError(
                f"The rows of {key} have changed since the run, and records refer to their tasks by row. "
                f"If every task is still in its row, confirm that by naming the file: {key}=FILE."
            )
    return datasets


def _apply_config(settings: dict[str, Any], overrides: Sequence[str], with_tasks: bool) -> Config:
    """Build a config from only the settings that `apply` uses.

    That way, the run's other components do not have to load, and a buffer without a config works too.
    """
    keys = set(APPLY_KEYS)
    if with_tasks:
        keys |= {"explorer.workflow", "explorer.stop"}  # They tell if a task needs a prompt, and what ended a response.
    else:
        keys -= {_REWARD, _EVAL_REWARD, *_TASK_KEYS}
    used: dict[str, Any] = {"run_dir": str(Path.cwd()), "model": {"path": "unused"}}
    for key in keys:
        section, _, name = key.partition(".")
        if not name and section in settings:
            used[section] = settings[section]
        elif name in settings.get(section, {}):
            used.setdefault(section, {})[name] = settings[section][name]
    return make_config(used, overrides)


def _replay_config(run: str, into: Path, overrides: Sequence[str], history: setting_changes.History) -> Config:
    if (settings := run_dir.saved_settings(run)) is None:
        raise ConfigError("replay needs a run's folder, for its config.yaml and checkpoints. A buffer is not enough.")
    new_location = [f"run_dir={into}", "buffer.url=null"]
    if settings["buffer"]["url"] or plugins.label("storage", settings["buffer"]["storage"]) == "queue":
        new_location.append("buffer.storage=sql")
    # config.yaml lacks the latest change if the run was killed just after that was logged.
    latest = with_step_settings(settings["trainer"], history.current)
    logged = [f"trainer.{name}={json.dumps(latest[name])}" for name in history.changed_in("trainer")]
    config = load_config(Path(run, run_dir.CONFIG_FILE), [*new_location, *logged, *overrides])
    stored_expert = settings["trainer"].get("expert") or {}
    for count in ("warmup_steps", "groups_per_step"):
        if getattr(config.trainer.expert, count, None) != stored_expert.get(count):
            raise ConfigError(
                "replay takes each step's examples from the log, so trainer.expert cannot be added, removed or given "
                "other counts. To train without the examples, use --exclude \"group_id LIKE 'expert:%'\"."
            )
    if _data_kind(settings["trainer"]["algorithm"]) not in (None, "rollouts", config.purpose):
        raise ConfigError("This run's log holds SFT or DPO examples, which another kind of algorithm cannot train on.")
    return config


def _data_kind(algorithm: plugins.Spec) -> DataKind | None:
    """Return what an algorithm trains on, or None if it no longer loads, since a replay may be replacing it."""
    try:
        algorithm_class, _ = plugins.check("algorithm", algorithm)
    except ConfigError:
        return None
    return getattr(algorithm_class, "purpose", None)


def _check_folder_is_new(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.samefile(".")):
        raise ConfigError(f"{folder} exists already, and nothing is overwritten. Give --into a new folder.")


def _check_overrides(command: str, overrides: Sequence[str], allowed_keys: Sequence[str]) -> None:
    for override in overrides:
        key, equals, _ = override.partition("=")
        if equals and not _overridden([override], *allowed_keys):
            raise ConfigError(f"{command} cannot set '{key}'. It accepts: {', '.join(allowed_keys)}.")


def _overridden(overrides: Sequence[str], *keys: str) -> bool:
    """Whether an override sets one of `keys`, or a key below one."""
    return any(override.startswith((f"{key}=", f"{key}.")) for override in overrides for key in keys)
