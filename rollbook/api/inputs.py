"""Turn the arguments of `train` into config overrides. Rows and objects become files under `run_dir/inputs/`.

Each file is in a folder that is named for its content. No call therefore overwrites the inputs that a run is using.
"""

import hashlib
import importlib
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollbook import plugins
from rollbook.api.objects import PLUGIN_FILE, ObjectTable
from rollbook.api.rows import write_rows
from rollbook.config import Config, foreign_keys, run_folder
from rollbook.config.loader import DATA_KEYS
from rollbook.config.schema import COMPONENTS
from rollbook.errors import ConfigError, suggest
from rollbook.plugins import Options
from rollbook.utils import atomic_io

FOLDER = "inputs"
_COMPONENT_OPTIONS = ("name", "workflow", "reward", "tools", "env", "function", "network")  # These name components too.

Override = tuple[str, object]


class _ObjectName(NamedTuple):
    """Stands for an object until the plugin file's path is known."""

    name: str


def flatten(settings: Mapping[str, object]) -> Iterator[Override]:
    """Yield each section's keys one by one, so that `trainer={"steps": 30}` keeps the config's other trainer keys."""
    for key, value in settings.items():
        section = Config.model_fields[key].annotation if key in Config.model_fields else None
        if isinstance(value, Mapping) and inspect.isclass(section) and issubclass(section, Options):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield key, value


class Inputs:
    """The files of one call of `train`."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._objects = ObjectTable()
        self._new_folders: list[Path] = []

    def store(self, overrides: list[Override]) -> list[Override]:
        """Return the overrides in JSON's types, with the path of a file in place of every dataset and object."""
        converted = [(key, self._convert(key, value)) for key, value in overrides]
        plugin = self._write_folder(self._objects.write) / PLUGIN_FILE if self._objects else None
        return [(key, _with_plugin(value, plugin)) for key, value in converted]

    def discard_if_unused(self, error_message: str) -> None:
        """Delete the files that this call has added, unless the run has accepted them or the error names them.

        An error may point to a row, or suggest a command that starts a new run from these files.
        """
        config_file = self._run_dir / run_folder.CONFIG_FILE
        accepted = config_file.read_text("utf-8") if config_file.exists() else ""
        for folder in self._new_folders:
            if folder.name not in accepted + error_message:
                shutil.rmtree(folder, ignore_errors=True)

    def _convert(self, key: str, value: object) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, os.PathLike):
            return os.path.abspath(Path(value).expanduser())
        if key in DATA_KEYS and not (isinstance(value, Mapping) and "name" in value):
            return {"name": self._convert(f"{key}.name", value)} if callable(value) else self._store_rows(key, value)
        if isinstance(value, Mapping):
            return {name: self._convert(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._convert(key, item) for item in value]
        if isinstance(value, Options):  # Its options go in the config, where a resume can compare them.
            options = {name: item for name, item in value if name in value.model_fields_set}
            return self._convert(key, {"name": type(value), **options})
        return self._name_component(key, value)

    def _name_component(self, key: str, value: object) -> object:
        if key == "model.path":
            raise ConfigError(
                f"The model must be a Hugging Face name or a folder, not a {type(value).__name__}, because other "
                "processes load it. Write a loaded model and its tokenizer to a folder with `save_pretrained`."
            )
        if (section := key.partition(".")[0]) not in Config.model_fields:
            right_key = foreign_keys.our_key(section, None)
            advice = f"Did you mean '{right_key}'?" if right_key else suggest(section, Config.model_fields)
            raise ConfigError(f"Unknown key '{section}'. {advice}")
        if key not in COMPONENTS and key.rpartition(".")[2] not in _COMPONENT_OPTIONS:
            raise ConfigError(
                f"{key} must be text, a number, a list or a dictionary, not {value!r:.60}. To give an object to a "
                "component, pass an instance of its class, or use functools.partial."
            )
        if name := _built_in_name(value):
            return name
        if key.startswith("buffer.storage"):  # Commands that only read a run open its storage, and load no pickle.
            raise ConfigError("buffer.storage cannot be an object. Name your storage as module:object.")
        return _ObjectName(self._objects.add(key, value))

    def _store_rows(self, key: str, tasks: object) -> str:
        name = "eval.jsonl" if "eval" in key else "train.jsonl"
        return str(self._write_folder(lambda folder: write_rows(key, tasks, folder / name)) / name)

    def _write_folder(self, write: Callable[[Path], None]) -> Path:
        atomic_io.make_folder(self._run_dir / FOLDER)
        with tempfile.TemporaryDirectory(prefix=".", dir=self._run_dir / FOLDER) as scratch:
            (partial := Path(scratch, "partial")).mkdir()
            write(partial)
            digest = hashlib.sha256()
            for path in sorted(partial.iterdir()):
                with path.open("rb") as file:
                    digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
            folder = self._run_dir / FOLDER / digest.hexdigest()[:16]
            if not folder.exists():
                with atomic_io.atomic_path(folder) as target:
                    partial.rename(target)
                self._new_folders.append(folder)
        return folder


def _built_in_name(value: object) -> str | None:
    """Return the name by which a config refers to one of Rollbook's own classes or functions."""
    if not str(getattr(value, "__module__", "")).startswith("rollbook."):
        return None
    for built_ins in plugins.BUILT_IN.values():
        for name, location in built_ins.items():
            module, _, attribute = location.partition(":")
            if attribute == getattr(value, "__name__", None) and (
                getattr(importlib.import_module(f"rollbook.{module}"), attribute) is value
            ):
                return name
    return None


def _with_plugin(value: object, plugin: Path | None) -> object:
    if isinstance(value, _ObjectName):
        return f"{plugin}:{value.name}"
    if isinstance(value, dict):
        return {name: _with_plugin(item, plugin) for name, item in value.items()}
    return [_with_plugin(item, plugin) for item in value] if isinstance(value, list) else value
