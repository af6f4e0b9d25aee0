"""The README.md of a saved model: the base that it came from, how it was trained, and its results."""

import json
import os
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import yaml

from rollbook import plugins
from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import setting_changes, step_log
from rollbook.errors import hide_passwords_in
from rollbook.utils.atomic_io import atomic_path

FILE = "README.md"
# A card gets published. The other sections say where the run ran, and name hosts and accounts.
_SECTIONS = ("seed", "model", "tasks", "explorer", "evaluation", "operators", "trainer", "sync")
_PRIVATE_KEYS = ("url", "headers", "api_key", "token", "password", "secret")
_TRAINING_METRICS = ("rollout/reward", "train/loss")


def write_model_card(folder: Path, settings: Mapping[str, Any], storage: Storage, step: int) -> None:
    """Describe the weights after `step` of the run whose config is `settings`."""
    history = storage.read(setting_changes.history)
    config = {name: settings[name] for name in _SECTIONS if name in settings}
    for change in reversed(history.changes):
        section, _, name = change.key.partition(".")
        if change.step > step and section in config:
            config[section] = config[section] | {name: change.old}
    config = _publishable(config)
    base, algorithm = config["model"]["path"], plugins.label("algorithm", config["trainer"]["algorithm"])
    origin = f"`{base}`" if base else "random weights"
    lines = [
        f"---\n{yaml.safe_dump(_metadata(folder, settings['model']['path'], algorithm))}---\n",
        "# Model trained with Rollbook\n",
        f"These are the weights after step {step:,} of `{algorithm}` training, starting from {origin}. "
        f"Rollbook {version('rollbook')} saved them.\n",
        *_results(storage, step),
    ]
    if changes := [change for change in history.changes if change.step <= step]:
        lines += [
            "## Settings that changed during training\n",
            "| from step | setting | was | became |",
            "| --- " * 4 + "|",
        ]
        for change in changes:
            old, new = (json.dumps(_publishable(value)) for value in (change.old, change.new))
            lines.append(_table_row(change.step, change.key, old, new))
        lines.append("")
    # An indented block cannot be closed by a template that holds backticks.
    config_lines = yaml.safe_dump(config, sort_keys=False, allow_unicode=True).splitlines()
    lines += ["## Config\n", *(f"    {line}" for line in config_lines), ""]
    with atomic_path(folder / FILE) as partial:
        partial.write_text("\n".join(lines), encoding="utf-8")


def _metadata(folder: Path, base: str | None, algorithm: str) -> dict[str, object]:
    """Return the card's header. On the Hugging Face Hub, `base_model` must be the name of one of its models."""
    metadata: dict[str, object] = {"tags": ["rollbook", algorithm]}
    if (folder / "config.json").exists():
        metadata["library_name"] = "transformers"
    elif (folder / "adapter_config.json").exists():
        metadata["library_name"] = "peft"
    if base and not os.path.isabs(base):
        metadata["base_model"] = base
    return metadata


def _results(storage: Storage, step: int) -> Iterator[str]:
    """Yield a table of the evaluation before training and the newest one up to `step`, and of that step's reward."""
    evaluated_steps = storage.read(_evaluated_steps, step)
    steps = sorted({*evaluated_steps[:1], *evaluated_steps[-1:], step})
    columns = [storage.read(step_log.metrics_of, column_step) for column_step in steps]
    names = sorted(
        {name for metrics in columns for name in metrics if name.startswith("eval/") or name in _TRAINING_METRICS}
    )
    if not names:
        return
    yield "## Results\n"
    yield _table_row("metric", *(f"after step {number:,}" if number else "before training" for number in steps))
    yield _table_row(*["---"] * (1 + len(steps)))
    for name in names:
        yield _table_row(name, *("" if metrics.get(name) is None else f"{metrics[name]:.4g}" for metrics in columns))
    yield "\n`eval/` metrics are of the held-out tasks, and the others are of that step's training batch.\n"
    yield from (f"{warning}\n" for warning in storage.read(setting_changes.comparison_warnings, evaluated_steps))


def _evaluated_steps(db: Database, last_step: int) -> list[int]:
    query = sa.select(measurements.c.step).where(measurements.c.name.like("eval/%"), measurements.c.step <= last_step)
    return sorted(db.execute(query.distinct()).scalars())


def _table_row(*cells: object) -> str:
    escaped = (" ".join(str(cell).split()).replace("|", r"\|").replace("<", "&lt;") for cell in cells)
    return f"| {' | '.join(escaped)} |"


def _is_private(key: str, value: object) -> bool:
    holds_variables = key == "env" and isinstance(value, dict) and "name" not in value  # Otherwise it is a component.
    return holds_variables or key.lower().endswith(_PRIVATE_KEYS)


def _publishable(value: Any) -> Any:
    """Return settings without addresses and credentials, and with each local path shortened to its last part."""
    if isinstance(value, dict):
        return {key: _publishable(item) for key, item in value.items() if not _is_private(key, item)}
    if isinstance(value, list):
        return [_publishable(item) for item in value]
    is_path = isinstance(value, str) and value.startswith("/") and "/" in value[1:] and "\n" not in value
    return os.path.basename(value) if is_path else hide_passwords_in(value)
