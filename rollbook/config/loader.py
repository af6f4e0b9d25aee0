"""From a YAML file and `key=value` overrides to a checked Config whose paths are all absolute."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rollbook import plugins
from rollbook.buffer.storages import database_file
from rollbook.config import literals, run_folder
from rollbook.config.schema import COMPONENTS, Columns, Config
from rollbook.errors import ConfigError, hide_passwords
from rollbook.utils import yaml12

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Read a config, and check every key and component before any model loads."""
    settings, folder = read_settings(path), path.resolve().parent
    is_run = path.resolve().name == run_folder.CONFIG and run_folder.holds_run(folder)
    if is_run:
        settings = run_folder.relocated(settings, folder)
    else:
        _refuse_variables("", settings, folder)
    config = make_config(_anchor("", settings, folder), overrides, f"In {path}: ")
    if not is_run and not any(override.startswith("run_dir=") for override in overrides):
        _refuse_original_of_copied_project(path.resolve(), config.run_dir)
    return _with_own_buffer(config)


def make_config(settings: dict[str, Any], overrides: Sequence[str], place: str = "") -> Config:
    """The same from settings whose paths are absolute already. `place` starts the message of a mistake."""
    settings = copy.deepcopy(settings)
    for override in overrides:
        _override(settings, override)
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise ConfigError(place + plugins.explain(error, Config)) from None  # which may quote a password
    for kind, spec in config.components():
        plugins.check(kind, spec)
        literals.refuse_mistyped_options(kind, spec)
    return config


def read_settings(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}. `rollbook init DIR` writes one."
        ) from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a config.")
    settings = _parse(content, str(path), run_folder.loader_for(content))
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold keys such as run_dir, model and tasks. `rollbook init DIR` shows how.")
    return settings


def _with_own_buffer(config: Config) -> Config:
    """If run_dir is a copy and buffer.url points into the original's folder, take the buffer that was copied."""
    file, move = database_file(config.buffer.url or ""), run_folder.move_of(config.run_dir)
    if not (file and move) or run_folder.path_within(file, move.origin) is None:
        return config
    return config.model_copy(update={"buffer": config.buffer.model_copy(update={"url": move.apply(config.buffer.url)})})


def _refuse_original_of_copied_project(path: Path, run_dir: Path) -> None:
    """A project that was copied or moved with its run inside may still name the old place as its run_dir."""
    if run_folder.path_within(run_dir, path.parent) is not None:
        return
    for old_project in run_dir.parents:
        own_run = path.parent / run_dir.relative_to(old_project)
        if not run_folder.holds_run(own_run) or run_folder.same_file(own_run, run_dir):
            continue
        move = run_folder.move_of(own_run)
        if (old_project / path.name).is_file() or (move and move.origin == run_dir and not run_dir.exists()):
            raise ConfigError(
                f"{path.parent} has its own run in {own_run}, but its run_dir stands for {run_dir}. "
                f"Say which is meant, by adding run_dir={own_run} or run_dir={run_dir} to the command."
            )


def _parse(text: bytes | str, source: str, loader: type[yaml.SafeLoader] = yaml12.Loader) -> Any:
    budget = MAX_VALUES

    def bounded(value: Any, depth: int) -> Any:  # which also parts what YAML's aliases share
        nonlocal budget
        if (budget := budget - 1) < 0 or depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {str(key): bounded(item, depth + 1) for key, item in value.items()}
        return [bounded(item, depth + 1) for item in value] if isinstance(value, list) else value

    try:
        return bounded(yaml.load(text, loader), 0)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        message = f"{source}{line} is not valid YAML: {error.problem}.{_invisible_cause(text)}"
        raise ConfigError(message) from None  # the error quotes the line, which may hold a password
    except (ValueError, LookupError, AttributeError):  # from PyYAML's constructors
        raise ConfigError(f"{source} has a value that does not fit its !!tag, or a number that is too long.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} is not text that YAML reads. Save it as UTF-8.") from error
    except RecursionError:
        raise ConfigError(f"{source} is nested over {MAX_DEPTH} deep or holds over {MAX_VALUES:,} values.") from None


def _invisible_cause(text: bytes | str) -> str:
    """YAML's own messages do not point to the characters that look like spaces in an editor."""
    lines = (text.decode(errors="replace") if isinstance(text, bytes) else text).splitlines()
    for number, line in enumerate(lines, 1):
        if match := re.match(r" *(?:[\w.]+:|-)? *([\t\xa0])", line):
            return f" Line {number} has a {'tab' if match[1] < ' ' else 'no-break space'}; use plain spaces."
    return ""


def _override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key or ":" in key:
        raise ConfigError(f"'{hide_passwords(override)}' is no override. Write key=value, such as trainer.steps=10.")
    verbatim = key in _VERBATIM and text not in ("", "null") and not (key in _SOURCES and text[0] == "{")
    value = text if verbatim else _parse(text, f"The value of {key}")
    _refuse_variables(key, value, Path.cwd())
    value = _anchor(key, value, Path.cwd())
    *parents, last = key.split(".")
    place = settings
    for depth, name in enumerate(parents, 1):
        parent = ".".join(parents[:depth])
        if parent in COMPONENTS and parent not in ("operators", "monitors") and not isinstance(place.get(name), dict):
            default = Config.model_fields[parents[0]].annotation.model_fields[name].default  # type: ignore[union-attr]
            place[name] = {"name": place.get(name, default)}
        if parent == "launcher" and isinstance(place.get(name), str):
            place[name] = {"name": place[name]}
        if place.get(name) is None:
            place[name] = {}
        place = place[name]
        if not isinstance(place, dict):
            raise ConfigError(f"Cannot set {key}: {parent} has no keys. Set it whole, as {parent}=...")
    if key == "launcher" and isinstance(value, str) and isinstance(place.get(last), dict):
        value = place[last] | {"name": value}  # its counts hold under either
    place[last] = value


def _refuse_variables(key: str, value: Any, base: Path) -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            _refuse_variables(f"{key}.{name}".lstrip("."), item, base)
    elif isinstance(value, list):
        for item in value:
            _refuse_variables(key, item, base)
    elif isinstance(value, str):
        is_path = (
            key in ("run_dir", "model.path", "trainer.algorithm.teacher")
            or key.removesuffix(".path") in _SOURCES
            or key in _SOURCES
            or (key == "buffer.url" and value.startswith(("sqlite:", "file:", "$")))
            or (key == "model.chat_template" and "{{" not in value and "{%" not in value)
        )
        literals.refuse_variable(key, value, Path.cwd() if key == "run_dir" else base, is_path)


def _anchor(key: str, value: Any, base: Path) -> Any:
    """`value` with each path in it made absolute, so that it means the same in every process and on resume."""
    if isinstance(value, dict):
        return {name: _anchor(f"{key}.{name}".lstrip("."), item, base) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchor(key, item, base) for item in value]
    if not isinstance(value, str) or not value or "\0" in value:
        return value
    if key == "run_dir":
        return _absolute(value, Path.cwd())
    if key == "buffer.url":
        prefix = next((each for each in ("sqlite:///", "file://") if value.startswith(each)), None)
        return (
            prefix + _absolute(value.removeprefix(prefix), Path.cwd()) if prefix and ":memory:" not in value else value
        )
    if key in _SOURCES or (key == "model.chat_template" and "{" not in value):
        return _absolute(value, base)
    if (key in ("model.path", "trainer.algorithm.teacher") or key.removesuffix(".path") in _SOURCES) and (
        value[0] in "./~" or os.path.isdir(base / value)
    ):
        return _absolute(value, base)
    source, _, name = value.rpartition(":")
    inside = any(f"{key}.".startswith(f"{each}.") for each in (*COMPONENTS, *_SOURCES, *_SETS))
    if inside and source.endswith(".py") and name.isidentifier():  # a component, or one among its options
        return f"{_absolute(source, base)}:{name}"
    return value


def _absolute(path: str, base: Path) -> str:
    return os.path.abspath(base / os.path.expanduser(path))


_SETS = ("tasks.sources", "evaluation.sets")
_SOURCES = ("tasks.path", "tasks.eval_path", "trainer.expert.path", *(f"{each}.path" for each in _SETS))

# Overrides that are text whatever they look like, so that quotes and colons in them need no YAML escapes.
_VERBATIM = {
    *("run_dir", "model.path", "model.chat_template", "buffer.url", "buffer.where"),
    *("launcher.address", "sync.host"),
    *_SOURCES,
    *(f"tasks.{name}" for name in Columns.model_fields),
}
