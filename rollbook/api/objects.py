"""Store Python objects as a plugin file, so that a config can name them like any other component.

The objects are pickled together, so that what they share stays shared. The pickle is the user's code: it is loaded by
importing the plugin file, which only a command that runs the components does.
"""

import functools
import pickle
import re
from pathlib import Path

from rollbook import plugins
from rollbook.api.pickling import Pickler, code_digest, unpicklable_variables
from rollbook.api.process import user_import_path
from rollbook.errors import ConfigError
from rollbook.launcher.user_code import digest_file

PLUGIN_FILE = "objects.py"

_PLUGIN_SOURCE = f'''"""Written by rollbook.train. It loads the call's objects."""

import os
import pickle
import sys

with open(__file__.removeprefix(os.environ.get("{plugins.COPIES}", "")).removesuffix(".py") + ".pkl", "rb") as file:
    sys.path[:0] = [folder for folder in pickle.load(file) if folder not in sys.path]
    globals().update(pickle.load(file))
'''


class ObjectTable:
    """The objects of one call, by name. A name is what SQL and the metrics show, and what a resume compares."""

    def __init__(self) -> None:
        self._objects: dict[str, object] = {}
        self._keys: dict[str, str] = {}  # the config key that each name was given for

    def __bool__(self) -> bool:
        return bool(self._objects)

    def add(self, key: str, value: object) -> str:
        """Return the object's name: that of its function or class, or for a lambda, that of its config key."""
        target = value.func if isinstance(value, functools.partial) else value
        stem = getattr(target, "__name__", type(target).__name__)
        if not stem.isidentifier():
            stem = re.sub(r"\W", "_", key.removesuffix(".name").rpartition(".")[2].removesuffix("s"))
        name, number = stem, 1
        while self._objects.setdefault(name, value) is not value:
            number += 1
            name = f"{stem}_{number}"
        self._keys.setdefault(name, key)
        return name

    def write(self, folder: Path) -> None:
        plugin = folder / PLUGIN_FILE
        for name, value in self._objects.items():
            try:
                digest = code_digest(value)
            except Exception as error:  # An object's own `__reduce__` may raise anything.
                raise ConfigError(self._explain(name, error)) from error
            digest_file(plugin, name).write_text(digest)
        with plugin.with_suffix(".pkl").open("wb") as file:
            pickle.dump(user_import_path(), file)
            Pickler(file).dump(self._objects)
        plugin.write_text(_PLUGIN_SOURCE)

    def _explain(self, name: str, error: Exception) -> str:
        chain = ", which uses ".join(f"`{variable}`" for variable in unpicklable_variables(self._objects[name]))
        cause = f" It uses {chain}." if chain else ""
        return (
            f"{name}, given for {self._keys[name]}, cannot be sent to the run's processes: {error}.{cause} Create "
            "locks, files, clients and connections where they are used, or in the `__init__` of a class, and pass the "
            "class itself."
        )
