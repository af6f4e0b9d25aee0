"""Copy the user's plugin files to Ray machines that lack them. `plugins` maps the config's paths to the copies."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rollbook import plugins
from rollbook.config import Config
from rollbook.errors import ConfigError

MAX_BYTES = 2**26


@dataclass(frozen=True)
class PluginFiles:
    contents: dict[str, bytes]  # by path on the launcher's machine
    working_dir: str  # the launcher's


def collect(config: Config) -> PluginFiles:
    """Read each plugin's file, and the Python files and packages beside it, which the plugin may import."""
    contents: dict[str, bytes] = {}
    for source in set(_plugin_paths(config.model_dump(mode="json"))):
        folder = plugins.on_this_machine(source).parent
        paths = list(folder.glob("*.py"))
        for package_init in folder.glob("*/__init__.py"):
            paths += package_init.parent.rglob("*.py")
        for path in paths:
            if path.is_file():
                contents[str(Path(source).parent / path.relative_to(folder))] = path.read_bytes()
        if sum(map(len, contents.values())) > MAX_BYTES:
            raise ConfigError(f"The Python files beside {source} exceed {MAX_BYTES >> 20} MiB. Give it its own folder.")
    return PluginFiles(contents, os.getcwd())


def unpack(files: PluginFiles) -> dict[str, str]:
    """Write copies unless this machine has the same files, and return the environment variables that locate them."""
    if all(os.path.isfile(path) and Path(path).read_bytes() == data for path, data in files.contents.items()):
        return {}
    root = tempfile.mkdtemp(prefix="rollbook-plugins-")
    for path, data in files.contents.items():
        copy = Path(root, Path(path).relative_to("/"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)
    return {plugins.COPIES: root}


def _plugin_paths(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _plugin_paths(item)
    elif isinstance(value, str) and value.startswith("/") and value.rpartition(":")[0].endswith(".py"):
        yield value.rpartition(":")[0]
    elif isinstance(value, str) and value.startswith("/") and value.endswith(".py"):  # a script in a `command`
        yield value
