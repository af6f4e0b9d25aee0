"""The small project that `rollbook init` writes, for a new user to run and then edit."""

import json
import random
from importlib import resources
from pathlib import Path

from rollbook.errors import ConfigError
from rollbook.utils.atomic_io import atomic_path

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
    files["config.yaml"] = files["config.yaml"].replace("RUN_DIR", json.dumps(f"runs/{folder.resolve().name}"))
    files |= addition_tasks()
    if existing := [name for name in files if (folder / name).exists()]:
        raise ConfigError(f"{folder} already has {', '.join(existing)}. Nothing was written. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with atomic_path(folder / name, durable=False, overwrite=False) as partial:
            partial.write_text(text, encoding="utf-8")
    return list(files)
