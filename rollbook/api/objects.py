"""Store Python objects as a plugin file, so that a config can name them like any other component.

The objects are pickled together, so that what they share stays shared. The pickle is the user's code: it is loaded by
importing the plugin file, which only a command that runs the components does.
"""

import dis
import functools
import hashlib
import io
import pickle
import re
import types
from collections.abc import Iterator
from pathlib import Path

import cloudpickle

from rollbook import plugins
from rollbook.api.process import user_import_path
from rollbook.errors import ConfigError

PLUGIN_FILE = "objects.py"
_MAX_DEPTH = 4  # of the data that counts toward the digest

# The digest is part of the file, so that a resume reports edited objects as it does an edited plugin.
_PLUGIN_SOURCE = '''"""Written by rollbook.train. It loads the call's objects, whose code has digest {digest}."""

import os
import pickle
import sys

with open(__file__.removeprefix(os.environ.get("{copies}", "")).removesuffix(".py") + ".pkl", "rb") as file:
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
        with (folder / PLUGIN_FILE).with_suffix(".pkl").open("wb") as file:
            pickle.dump(user_import_path(), file)
            pickler = _DigestingPickler(file)
            try:
                pickler.dump(self._objects)
            except Exception as error:  # An object's own `__reduce__` may raise anything.
                raise ConfigError(self._explain(error)) from error
        source = _PLUGIN_SOURCE.format(digest=pickler.digest(), copies=plugins.COPIES)
        (folder / PLUGIN_FILE).write_text(source)

    def _explain(self, error: Exception) -> str:
        name = next((name for name, value in self._objects.items() if not _can_pickle(value)), None)
        subject = f"{name}, given for {self._keys[name]}," if name else "An object"
        variables = _variables(self._objects[name]) if name else ()
        culprits = [variable for variable, value in variables if not _can_pickle(value)]
        cause = f" It uses `{culprits[0]}`." if culprits else ""
        return (
            f"{subject} cannot be sent to the run's processes: {error}.{cause} Create locks, files, clients and "
            "connections where they are used, or in the `__init__` of a class, and pass the class itself."
        )


class _DigestingPickler(cloudpickle.Pickler):
    """Also digests the code that it pickles. The pickle itself differs between two sessions that run the same code."""

    def __init__(self, file: io.BufferedWriter) -> None:
        super().__init__(file)
        self._descriptions: set[str] = set()

    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.CodeType):
            constants = [constant for constant in value.co_consts if _is_constant(constant)]
            self._descriptions.add(repr((value.co_name, value.co_code, value.co_names, constants)))
        elif isinstance(value, types.FunctionType | functools.partial) or type(value).__module__ == "__main__":
            self._descriptions.add(repr([variable for variable in _variables(value) if _is_constant(variable[1])]))
        return super().reducer_override(value)

    def digest(self) -> str:
        return hashlib.sha256(ascii(sorted(self._descriptions)).encode()).hexdigest()[:12]


def _variables(value: object) -> Iterator[tuple[str, object]]:
    """Yield the names and the values of what an object carries: globals, closure, defaults, keywords or attributes."""
    if isinstance(value, types.FunctionType):
        code = value.__code__
        yield from ((name, value.__globals__[name]) for name in _global_names(code) if name in value.__globals__)
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():  # A cell is empty until its variable is assigned.
                yield name, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False)
    elif isinstance(value, functools.partial):
        yield from value.keywords.items()
    elif not isinstance(value, type):
        yield from getattr(value, "__dict__", {}).items()


def _global_names(code: types.CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    return names + [name for inner in nested for name in _global_names(inner)]


def _is_constant(value: object, depth: int = 0) -> bool:
    """Return whether a value is plain data, whose `repr` is the same in every session."""
    if isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH:
        items = value.items() if isinstance(value, dict) else value
        return all(_is_constant(item, depth + 1) for item in items)
    return value is None or isinstance(value, str | int | float)


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
