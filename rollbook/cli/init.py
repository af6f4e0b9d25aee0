"""`rollbook init`: write a small project to run and then edit, or convert another system's config."""

import json
import random
import textwrap
from importlib import resources
from pathlib import Path

from rollbook.config import Config
from rollbook.config.convert import convert
from rollbook.config.convert.conversion import TODO, Conversion
from rollbook.config.foreign_keys import flatten
from rollbook.config.json_schema import json_schema_text
from rollbook.errors import ConfigError
from rollbook.utils import yaml12
from rollbook.utils.atomic_io import atomic_path
from rollbook.utils.text import escape_control_characters

SCHEMA_FILE = "config.schema.json"
HELD_OUT_PAIRS = 50


def addition_tasks() -> dict[str, str]:
    """Return the text of the training and held-out task files, by name. If a + b is held out, so is b + a."""
    rng = random.Random(0)
    pairs = [(a, b) for a in range(1, 21) for b in range(a, 21)]
    rng.shuffle(pairs)
    files = {}
    for name, split in (("train.jsonl", pairs[HELD_OUT_PAIRS:]), ("eval.jsonl", pairs[:HELD_OUT_PAIRS])):
        both_ways = sorted({*split, *((b, a) for a, b in split)})
        rng.shuffle(both_ways)
        rows = ({"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in both_ways)
        files[name] = "".join(f"{json.dumps(row)}\n" for row in rows)
    return files


def write_starter(folder: Path) -> list[str]:
    """Write the project into `folder` without overwriting anything, and return the names of its files."""
    templates = resources.files("rollbook.cli") / "starter_files"
    files = {name: (templates / name).read_text() for name in ("config.yaml", "my_reward.py", "my_operators.py")}
    files["config.yaml"] = files["config.yaml"].replace("RUN_DIR", json.dumps(_run_dir(folder)))
    return _write_project(folder, files | addition_tasks())


def write_converted(folder: Path, source: Path) -> list[str]:
    """Write the Rollbook config for another system's config into `folder`. Return the lines of the report."""
    conversion = convert(source)
    settings = {"run_dir": _run_dir(folder)}
    settings |= {key: conversion.settings[key] for key in Config.model_fields if key in conversion.settings}
    report = _report(conversion)
    comments = "".join(f"# {escape_control_characters(line)}\n" for line in report)
    config = yaml12.dump(settings).partition("---\n")[2]
    names = _write_project(folder, {"config.yaml": f"{config}\n{comments}", **conversion.files})
    return [f"Converted a {conversion.system} config, and wrote {', '.join(names)} to {folder}.", *report]


def _report(conversion: Conversion) -> list[str]:
    missing = [key for key, value in flatten(conversion.settings).items() if TODO in str(value)]
    hardware = (
        "These keys were for speed, hardware or logging. The new config uses one device and the built-in engine; for "
        "more, set launcher.ranks, launcher.explorers and explorer.engine"
    )
    sections = {
        f"Replace {TODO} in these keys before you run it": missing,
        "Not carried over, which may change the results": conversion.not_carried,
        "Check these differences": conversion.to_check,
        hardware: textwrap.wrap(", ".join(conversion.not_needed), 114, break_on_hyphens=False),
    }
    return [line for title, lines in sections.items() if lines for line in (f"{title}:", *map("  {}".format, lines))]


def _run_dir(folder: Path) -> str:
    return f"runs/{folder.resolve().name}"


def _write_project(folder: Path, files: dict[str, str]) -> list[str]:
    """Write the files, and beside them the JSON Schema with which an editor completes and checks the config."""
    files["config.yaml"] = f"# yaml-language-server: $schema={SCHEMA_FILE}\n{files['config.yaml']}"
    files[SCHEMA_FILE] = json_schema_text()
    if existing := [name for name in files if (folder / name).exists()]:
        raise ConfigError(f"{folder} already has {', '.join(existing)}. Nothing was written. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with atomic_path(folder / name, durable=False, overwrite=False) as partial:
            partial.write_text(text, encoding="utf-8")
    return list(files)
