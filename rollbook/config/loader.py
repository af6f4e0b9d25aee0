"""Turn a YAML file and `key=value` overrides into a validated Config in which every path is absolute."""

import copy
import inspect
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rollbook import plugins
from rollbook.buffer.storages import database_file
from rollbook.config import foreign_keys, run_folder
from rollbook.config.schema import COMPONENTS, Columns, Config
from rollbook.errors import ConfigError, hide_passwords
from rollbook.utils import yaml12

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32

# Paths are resolved by key, before validation. Typed path fields cannot do it: a path from the file and a path from an
# override have different base folders, and the options of components have no schema.
_DATASET_LISTS = ("tasks.sources", "evaluation.sets")
DATA_KEYS = ("tasks.path", "tasks.eval_path", "trainer.expert.path", "tasks.sources.path", "evaluation.sets.path")
_HELD_OUT_KEYS = ("tasks.eval_path", "evaluation.sets.path")
# These hold either a Hugging Face name or a local path.
_NAME_OR_PATH_KEYS = ("model.path", "trainer.algorithm.teacher", *(f"{key}.path" for key in DATA_KEYS))
# Overrides of these keys are not parsed as YAML, so that quotes and colons in them need no escapes.
_VERBATIM_KEYS = {"run_dir", "model.path", "model.chat_template", "buffer.url", "buffer.where", "launcher.address"}
_VERBATIM_KEYS |= {"sync.host", *DATA_KEYS, *(f"tasks.{name}" for name in Columns.model_fields)}

_HUB_NAME = re.compile(r"(?i)\w[\w-]*/[\w-]+(\.(?!(json|jsonl|ndjson|csv|tsv|parquet|gz|txt)$)[\w-]+)*")
_BRACED_VARIABLE = re.compile(r"(?<!\\)\$\{[A-Za-z_.][^{}]*\}")  # as in a shell, OmegaConf and Hydra
_BARE_VARIABLE = re.compile(r"\$(?:[A-Za-z_(]\w*|\{[^/]*)")
_PROSE_KEY = re.compile(r"prompt|template|rubric|instruction|text|format|prefix|suffix|pattern|stop|where|query|sql")


Override = str | tuple[str, object]  # `key=value` from a command line, or a dotted key and its value from Python


def load_config(path: Path | None, overrides: Sequence[Override] = ()) -> Config:
    """Read a config, if there is one, and check every key and component before any model loads."""
    if path is None:
        return _with_copied_buffer(make_config({}, overrides))
    settings = read_settings(path)
    if "run_dir" not in settings and (system := foreign_keys.system_of(settings)) and _is_mostly_foreign(settings):
        raise ConfigError(f"{path} is a config for {system}. Convert it with: rollbook init DIR --from {path}")
    folder = path.resolve().parent
    is_run = path.resolve().name == run_folder.CONFIG_FILE and run_folder.holds_run(folder)
    if is_run:
        settings = run_folder.without_unused_cpus(run_folder.relocated(settings, folder))
    settings = _resolve_paths("", settings, folder, reject_variables=not is_run)
    config = make_config(settings, overrides, f"In {path}: ")
    if not is_run and not any(_parse_override(override)[0] == "run_dir" for override in overrides):
        _reject_ambiguous_run_dir(path.resolve(), config.run_dir)
    return _with_copied_buffer(config)


def make_config(settings: dict[str, Any], overrides: Sequence[Override], error_prefix: str = "") -> Config:
    """Apply the overrides to settings whose paths are already absolute, and validate the result."""
    overridden = copy.deepcopy(settings)
    for override in overrides:
        _apply_override(overridden, override)
    try:
        config = Config.model_validate(overridden)
    except ValidationError as error:
        # A mistake is the file's only if it is there without the overrides too.
        in_file = _mistakes_in(settings) if overrides else _explain(error)
        override_prefix = "On the command line: " if any(isinstance(override, str) for override in overrides) else ""
        lines = [f"{error_prefix if line in in_file else override_prefix}{line}" for line in _explain(error)]
        raise ConfigError("\n".join(lines)) from None  # The cause may quote a password.
    for kind, spec in config.components():
        _check_component(kind, spec)
    return config


def _explain(error: ValidationError) -> list[str]:
    return plugins.explain(error, Config, foreign_keys.our_key).split("\n")


def _mistakes_in(settings: dict[str, Any]) -> list[str]:
    try:
        Config.model_validate(settings)
    except ValidationError as error:
        return _explain(error)
    except ConfigError:  # It names a component that the overrides replace.
        pass
    return []


def _is_mostly_foreign(settings: dict[str, Any]) -> bool:
    """Tell another system's config from a Rollbook config with one or two of that system's keys."""
    return len(settings.keys() - Config.model_fields.keys()) > 2


def _check_component(kind: str, spec: plugins.Spec) -> None:
    """Check a component's options, including those that pydantic ignores because they go on to another library."""
    target, options = plugins.check(kind, spec)
    if inspect.isclass(target) and issubclass(target, plugins.Options):
        for key in ("arguments", "processor"):
            for name, value in options.get(key, {}).items():
                if value in yaml12.FALSE_IN_1_1:
                    raise ConfigError(
                        f"The {kind} {plugins.label(kind, spec)}: {yaml12.mistyped_option_message(name, value)}"
                    )


def read_source(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        message = f"Cannot read the config {path}: {error.strerror}. `rollbook init DIR` writes one."
        raise ConfigError(message) from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a config.")
    return content


def read_settings(path: Path) -> dict[str, Any]:
    content = read_source(path)
    settings = _parse_yaml(content, str(path), run_folder.loader_for(content))
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold keys such as run_dir, model and tasks. `rollbook init DIR` shows how.")
    return settings


def _parse_yaml(text: bytes | str, source: str, loader: type[yaml.SafeLoader] = yaml12.Loader) -> object:
    """Parse YAML within the limits on size and depth. Values that aliases share become separate copies."""
    values_left = MAX_VALUES

    def bounded_copy(value: object, depth: int) -> object:
        nonlocal values_left
        values_left -= 1
        if values_left < 0 or depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {str(key): bounded_copy(item, depth + 1) for key, item in value.items()}
        return [bounded_copy(item, depth + 1) for item in value] if isinstance(value, list) else value

    try:
        return bounded_copy(yaml.load(text, loader), 0)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        message = f"{source}{line} is not valid YAML: {error.problem}.{_whitespace_hint(text)}"
        raise ConfigError(message) from None  # The cause quotes the line, which may hold a password.
    except (ValueError, LookupError, AttributeError):  # PyYAML's constructors raise these.
        raise ConfigError(f"{source} has a value that does not fit its !!tag, or a number that is too long.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} has characters that YAML cannot read. Save it as UTF-8.") from error
    except RecursionError:
        raise ConfigError(f"{source} is nested over {MAX_DEPTH} deep or holds over {MAX_VALUES:,} values.") from None


def _whitespace_hint(text: bytes | str) -> str:
    """Point out a tab or a no-break space. Editors show both as spaces, and PyYAML's errors do not mention them."""
    lines = (text.decode(errors="replace") if isinstance(text, bytes) else text).splitlines()
    for number, line in enumerate(lines, 1):
        if match := re.match(r" *(?:[\w.]+:|-)? *([\t\xa0])", line):
            character = "tab" if match[1] == "\t" else "no-break space"
            return f" Line {number} has a {character}; use plain spaces."
    return ""


def _parse_override(override: Override) -> tuple[str, object]:
    if not isinstance(override, str):
        return override
    key, equals, text = override.partition("=")
    if not equals or not key or ":" in key:
        raise ConfigError(f"'{hide_passwords(override)}' is not an override. Write key=value, as in trainer.steps=10.")
    is_verbatim = key in _VERBATIM_KEYS and text not in ("", "null") and not (key in DATA_KEYS and text[0] == "{")
    return key, text if is_verbatim else _parse_yaml(text, f"The value of {key}")


def _apply_override(settings: dict[str, Any], override: Override) -> None:
    key, value = _parse_override(override)
    value = _resolve_paths(key, value, Path.cwd(), reject_variables=True)
    *parents, leaf = key.split(".")
    section = settings
    for depth, name in enumerate(parents, 1):
        parent = ".".join(parents[:depth])
        # Before a component can take an option, its bare name has to become {name: ...}.
        if depth > 1 and parent in COMPONENTS and not isinstance(section.get(name), dict):
            default = Config.model_fields[parents[0]].annotation.model_fields[name].default  # type: ignore[union-attr]
            section[name] = {"name": section.get(name, default)}
        if parent == "launcher" and isinstance(section.get(name), str):
            section[name] = {"name": section[name]}
        if section.get(name) is None:
            section[name] = {}
        section = section[name]
        if not isinstance(section, dict):
            raise ConfigError(f"Cannot set {key}, because {parent} has no keys. Set all of it, as {parent}=...")
    if key == "launcher" and isinstance(value, str) and isinstance(section.get(leaf), dict):
        value = section[leaf] | {"name": value}  # The numbers of explorers and ranks apply to either launcher.
    section[leaf] = value


def _resolve_paths(key: str, value: Any, base: Path, reject_variables: bool) -> Any:
    """Return `value` with every path in it made absolute, so that it means the same in each process and on resume."""
    if isinstance(value, dict):
        if value.get("name") == "reward_model" and isinstance(value.get("path"), str) and value["path"]:
            value = value | {"path": _resolve_path("model.path", value["path"], base)}
        return {
            name: _resolve_paths(f"{key}.{name}".lstrip("."), item, base, reject_variables)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_resolve_paths(key, item, base, reject_variables) for item in value]
    if not isinstance(value, str):
        return value
    if reject_variables:
        _reject_variable(key, value, base)
    if not value or "\0" in value:
        return value
    if key in DATA_KEYS and _is_hugging_face_dataset(value, base):
        split = "test" if key in _HELD_OUT_KEYS else "train"
        return {"name": "huggingface", "path": _resolve_path(f"{key}.path", value, base), "split": split}
    return _resolve_path(key, value, base)


def _is_hugging_face_dataset(text: str, base: Path) -> bool:
    """Return whether a dataset's path is a folder, or a name on the Hub rather than a file that is missing."""
    path = Path(_absolute(text, base))
    return os.path.isdir(path) or (bool(_HUB_NAME.fullmatch(text)) and not os.path.exists(path.parent))


def _resolve_path(key: str, text: str, base: Path) -> str:
    """Make the path in one setting absolute. Outputs are relative to the working directory, and inputs to `base`."""
    if key == "run_dir":
        return _absolute(text, Path.cwd())
    if key == "buffer.url":
        for scheme in ("sqlite:///", "file://"):
            if text.startswith(scheme) and ":memory:" not in text:
                return scheme + _absolute(text.removeprefix(scheme), Path.cwd())
        return text
    if key in DATA_KEYS or (key == "model.chat_template" and "{" not in text):
        return _absolute(text, base)
    if key in _NAME_OR_PATH_KEYS and (text[0] in "./~" or os.path.isdir(base / text)):
        return _absolute(text, base)
    file, _, name = text.rpartition(":")
    in_component = any(f"{key}.".startswith(f"{parent}.") for parent in (*COMPONENTS, *DATA_KEYS, *_DATASET_LISTS))
    if in_component and file.endswith(".py") and name.isidentifier():
        return f"{_absolute(file, base)}:{name}"
    if in_component and key.endswith((".command", ".args")) and os.path.isfile(base / text):
        return _absolute(text, base)
    return text


def _absolute(path: str, base: Path) -> str:
    return os.path.abspath(base / os.path.expanduser(path))


def _reject_variable(key: str, text: str, base: Path) -> None:
    """Reject a value such as `${HOME}/data`, which would be taken literally although its author meant a variable.

    Prompts, templates, SQL and other prose may contain `${...}`, and so may the name of a file that exists.
    """
    is_path = (
        key in ("run_dir", *DATA_KEYS, *_NAME_OR_PATH_KEYS)
        or (key == "buffer.url" and text.startswith(("sqlite:", "file:", "$")))
        or (key == "model.chat_template" and "{{" not in text and "{%" not in text)
    )
    variable = _BRACED_VARIABLE.search(text)
    if is_path:
        variable = variable or _BARE_VARIABLE.search(text)
        is_literal = os.path.exists(text if key == "run_dir" else base / text)
    else:
        is_literal = bool(_PROSE_KEY.search(key.rpartition(".")[2]) or re.search(r"\s", _BRACED_VARIABLE.sub("", text)))
    if variable and not is_literal:
        raise ConfigError(
            f"{key} holds the variable {variable[0]}, and Rollbook does not expand variables. Write the value out, or "
            'let the shell expand it in an override, such as run_dir="$SCRATCH/runs/a". '
            "A PostgreSQL password can go in PGPASSWORD."
        )


def _with_copied_buffer(config: Config) -> Config:
    """If run_dir is a copy and buffer.url points into the original's folder, point it at the copied buffer instead."""
    buffer_file = database_file(config.buffer.url or "")
    move = run_folder.detect_move(config.run_dir)
    if not (buffer_file and move) or run_folder.path_within(buffer_file, move.origin) is None:
        return config
    return config.model_copy(update={"buffer": config.buffer.model_copy(update={"url": move.apply(config.buffer.url)})})


def _reject_ambiguous_run_dir(config_path: Path, run_dir: Path) -> None:
    """Reject the config of a project that was copied or moved with its run inside, if run_dir names the old place."""
    project = config_path.parent
    if run_folder.path_within(run_dir, project) is not None:
        return
    for old_project in run_dir.parents:
        copied_run = project / run_dir.relative_to(old_project)
        if not run_folder.holds_run(copied_run) or run_folder.same_file(copied_run, run_dir):
            continue
        move = run_folder.detect_move(copied_run)
        if (old_project / config_path.name).is_file() or (move and move.origin == run_dir and not run_dir.exists()):
            raise ConfigError(
                f"{project} has its own run in {copied_run}, but its run_dir points to {run_dir}. "
                f"Say which one you mean, by adding run_dir={copied_run} or run_dir={run_dir} to the command."
            )
