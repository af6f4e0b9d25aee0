"""Take users' plugin files to machines that lack them. The config keeps its paths; `plugins` finds the copies."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollbook import plugins
from rollbook.config import Config
from rollbook.errors import ConfigError

MAX_BYTES = 2**26


@dataclass(frozen=True)
class Files:
    contents: dict[str, bytes]  # by their paths on the launcher's machine
    folder: str  # its working folder


def collect(config: Config) -> Files:
    """Each plugin's file, and what it can import from beside it: the other Python files and the packages there."""
    contents: dict[str, bytes] = {}
    for source in set(_sources(config.model_dump(mode="json"))):
        folder = plugins.on_this_machine(source).parent
        packages = (each.parent for each in folder.glob("*/__init__.py"))
        for path in [*folder.glob("*.py"), *(path for each in packages for path in each.rglob("*.py"))]:
            if path.is_file():
                contents[str(Path(source).parent / path.relative_to(folder))] = path.read_bytes()
        if sum(map(len, contents.values())) > MAX_BYTES:
            raise ConfigError(
                f"The Python files beside {source} pass {MAX_BYTES >> 20} MiB. Give it a folder of its own."
            )
    return Files(contents, os.getcwd())


def unpack(files: Files) -> dict[str, str]:
    """Return the variables under which a process finds them. Where this machine has the same files, they serve."""
    if all(os.path.isfile(path) and Path(path).read_bytes() == data for path, data in files.contents.items()):
        return {}
    root = tempfile.mkdtemp(prefix="rollbook-plugins-")
    for path, data in files.contents.items():
        copy = Path(root, Path(path).relative_to("/"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)
    return {plugins.COPIES: root}


def _sources(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sources(item)
    elif isinstance(value, str) and value.startswith("/") and value.rpartition(":")[0].endswith(".py"):
        yield value.rpartition(":")[0]
