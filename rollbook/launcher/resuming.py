"""Bring a config's settings to a run that may have started with others, and say what to do about the fixed ones."""

import itertools
import json
import logging
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rollbook import plugins
from rollbook.buffer.storages.base import Storage
from rollbook.config import Config, run_folder
from rollbook.config.resume import SECTIONS_BY_ROLE, resume_invariants
from rollbook.coordinator import base_weights, run_state, setting_changes, workers
from rollbook.coordinator.setting_changes import FixedSettingError
from rollbook.data.task_sampler import RunDatasets
from rollbook.errors import ConfigError
from rollbook.launcher import run_dir, summary

log = logging.getLogger("rollbook")

NEW_RUN_ADVICE = "This starts one"  # Before the command in an error. `rollbook.train` adds what to do in Python.

SettingsByRole = dict[str, dict[str, Any]]


def settings_by_role(config: Config, role: str, datasets: RunDatasets | None) -> SettingsByRole:
    """Return the settings that a worker must share with the run. A config with tasks covers both roles."""
    settings = _without_weights(config, role, datasets)
    settings[role] |= base_weights.fingerprints_for(config, role)
    return settings


def apply_settings(config: Config, storage: Storage, datasets_by_role: Mapping[str, RunDatasets | None]) -> None:
    """Change the run's settings before its workers start, so that a trainer cannot take a group that is outdated."""
    run_dir.follow_move(config, storage)
    if not any(storage.read(setting_changes.stored_settings, role) for role in SECTIONS_BY_ROLE):
        return
    # Once a step is trained, other weights are only refused, which the workers can do on their own machines.
    describe = _without_weights if storage.read(run_state.last_step) else settings_by_role
    settings: SettingsByRole = {}
    for role, datasets in datasets_by_role.items():
        for described_role, values in describe(config, role, datasets).items():
            settings[described_role] = settings.get(described_role, {}) | values
    with suggesting_new_run(config):
        report = storage.write(workers.change_settings, settings, list(datasets_by_role), max_outdated_groups(config))
    for sentence in report:
        log.info("%s", sentence)


def max_outdated_groups(config: Config) -> int:
    """Return how many waiting groups a change of settings may drop: by default, those of the steps just ahead."""
    if config.buffer.max_outdated_groups is not None:
        return config.buffer.max_outdated_groups
    saved = run_folder.read_run_settings(config.run_dir)
    earlier_batch_size: int = saved["trainer"]["groups_per_step"] if saved else 0
    steps_ahead = (config.sync.max_staleness or 0) + config.buffer.max_uses
    return max(config.trainer.groups_per_step, earlier_batch_size) * steps_ahead


@contextmanager
def suggesting_new_run(config: Config) -> Iterator[None]:
    """If the block refuses a changed setting, add the command that starts a new run with it."""
    try:
        yield
    except FixedSettingError as error:
        if (saved := run_folder.read_run_settings(config.run_dir)) is None:
            raise
        raise ConfigError(f"{error} {_new_run_advice(config, saved)}") from None


def _without_weights(config: Config, role: str, datasets: RunDatasets | None) -> SettingsByRole:
    roles = SECTIONS_BY_ROLE if config.train_sets() else [role]
    settings = {name: resume_invariants(config, name) for name in roles}
    if role == "trainer" and config.purpose != "rollouts":  # This trainer reads the dataset itself.
        for key, value in settings.get("explorer", {}).items():
            if key.startswith("tasks.") or key == "evaluation.sets":
                settings[role][key] = value
    if datasets:
        settings[role] |= datasets.fingerprints()
    return settings


def _new_run_advice(config: Config, saved: dict[str, Any]) -> str:
    """Word a command that is this config in a new folder, starting from the run's weights unless it names others."""
    folder = config.run_dir
    new_folders = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    overrides = _differences(saved, config.model_dump(mode="json"))
    overrides["run_dir"] = str(summary.relative_to_cwd(next(path for path in new_folders if not path.exists())))
    if config.buffer.url:  # A buffer belongs to one run.
        overrides["buffer.url"] = None
        if plugins.label("storage", config.buffer.storage) != "file":
            overrides["buffer.storage"] = "sql"
    keeps_weights = "model.path" not in overrides
    if keeps_weights:
        overrides["model.path"] = str(folder)
    arguments = [f"{key}={_as_override(value)}" for key, value in overrides.items()]
    command = summary.rollbook_command("run", summary.relative_to_cwd(folder) / run_folder.CONFIG_FILE)
    origin = "from this run's latest weights" if keeps_weights else "from the new model"
    return f"{NEW_RUN_ADVICE} {origin}:\n  {command} {shlex.join(arguments)}"


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that differ from the saved ones, by dotted key."""
    blank = Config.model_construct()  # type: ignore[call-arg]  # The required keys have no default.
    defaults = blank.model_dump(mode="json", warnings=False)  # An older run has saved fewer keys.
    differences: dict[str, Any] = {}
    for name, value in current.items():
        if isinstance(value, dict):
            section = defaults.get(name, {}) | saved.get(name, {})
            differences |= {f"{name}.{key}": item for key, item in value.items() if section.get(key, item) != item}
        elif saved.get(name, value) != value:
            differences[name] = value
    return differences


def _as_override(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
