"""Pickle the user's objects, digest their code so that a resume can report an edit, and find what cannot be pickled."""

import dis
import functools
import hashlib
import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
from pydantic import BaseModel

from rollbook.launcher.user_code import with_imports

_MAX_DEPTH = 4  # of the data that counts toward a digest, and of the search for an unpicklable variable
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Pickler(cloudpickle.Pickler):
    """cloudpickle stores a cached function only by its name, which another process cannot find in `__main__`."""

    def reducer_override(self, value: Any) -> object:
        is_cached = isinstance(value, functools._lru_cache_wrapper)
        if is_cached and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _with_cache(function: Callable[..., object], parameters: dict[str, Any]) -> Callable[..., object]:
    return functools.lru_cache(**parameters)(function)


def code_digest(value: object) -> str:
    """Digest the code and the plain data that an object uses. Its pickle would differ between two sessions."""
    with open(os.devnull, "wb") as sink:
        (pickler := _DescribingPickler(sink)).dump(value)
    files: set[Path] = set()
    for module_file in sorted(pickler.module_files):
        if module_file not in files:
            files |= with_imports(module_file)
    sources = sorted(file.read_bytes() for file in files)
    return hashlib.sha256(ascii([sorted(pickler.descriptions), sources]).encode()).hexdigest()


def unpicklable_variables(value: object) -> list[str]:
    """Return the chain of variables that leads from an object, through the user's code, to what cannot be pickled."""
    chain: list[str] = []
    seen = {id(value)}
    while len(chain) < _MAX_DEPTH and (not chain or _is_users(value)):
        culprits = ((name, item) for name, item in _variables(value) if id(item) not in seen and not _can_pickle(item))
        if (culprit := next(culprits, None)) is None:
            break
        name, value = culprit
        chain.append(name)
        seen.add(id(value))
    return chain


class _DescribingPickler(Pickler):
    """Describes what it pickles. Of the user's modules, a pickle has only the names, so their files are collected."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.descriptions: set[str] = set()
        self.module_files: set[Path] = set()

    def reducer_override(self, value: Any) -> object:
        if isinstance(value, types.CodeType):
            self.descriptions.add(repr((value.co_name, value.co_code, value.co_names, _describe(value.co_consts))))
        elif isinstance(value, functools.partial) or _is_users(value):
            module_file = _module_file(value)
            if module_file:
                self.module_files.add(module_file)
            if not module_file or not isinstance(value, types.ModuleType | types.FunctionType | type):
                self.descriptions.add(repr([(name, _describe(item)) for name, item in _variables(value)]))
        return super().reducer_override(value)


def _module_name(value: object) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    is_definition = isinstance(value, types.FunctionType | functools._lru_cache_wrapper | type)
    return str((value if is_definition else type(value)).__module__)


def _module_file(value: object) -> Path | None:
    """Return the file from which another process imports an object or its class, unless it is a library's."""
    name = _module_name(value)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = name.partition(".")[0] == "rollbook" or file.startswith(_STANDARD_LIBRARY) or "-packages/" in file
    return Path(file) if file.endswith(".py") and name != "__main__" and not is_library else None


def _is_users(value: object) -> bool:
    is_nested = isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__
    return is_nested or _module_name(value) == "__main__" or _module_file(value) is not None


def _variables(value: object) -> Iterator[tuple[str, object]]:
    """Yield the names and the values of what an object carries: globals, closure, defaults, arguments or attributes."""
    if isinstance(value, types.FunctionType):
        code = value.__code__
        yield from ((name, value.__globals__[name]) for name in _global_names(code) if name in value.__globals__)
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():  # A cell is empty until its variable is assigned.
                yield name, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
    elif isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, **value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield from {"self": value.__self__, value.__name__: value.__func__}.items()
    elif isinstance(value, type):
        yield from ((name, item) for name, item in vars(value).items() if not name.startswith(("__", "_abc_")))
        if issubclass(value, BaseModel):
            yield from ((name, field.default) for name, field in value.model_fields.items())
    else:
        yield from getattr(value, "__dict__", {}).items()


def _global_names(code: types.CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    return names + [name for inner in nested for name in _global_names(inner)]


def _describe(value: object, depth: int = 0) -> str:
    """Return text that is the same in every session: the content of plain data, and the name of anything else."""
    match value:
        case None | str() | bytes() | int() | float() | np.generic() | PurePath():
            return repr(value)
        case re.Pattern():
            return repr((value.pattern, value.flags))
        case np.ndarray() if not value.dtype.hasobject:
            return hashlib.sha256(value.tobytes()).hexdigest()
        case dict() if depth < _MAX_DEPTH:  # A dictionary or a set may have been filled in any order.
            return ",".join(sorted(f"{_describe(key, depth + 1)}:{_describe(value[key], depth + 1)}" for key in value))
        case set() | frozenset() if depth < _MAX_DEPTH:
            return ",".join(sorted(_describe(item, depth + 1) for item in value))
        case list() | tuple() if depth < _MAX_DEPTH:
            return f"[{','.join(_describe(item, depth + 1) for item in value)}]"
        case types.FunctionType() | types.BuiltinFunctionType() | type():
            return value.__name__
    return type(value).__name__


def _can_pickle(value: object) -> bool:
    try:
        with open(os.devnull, "wb") as sink:
            Pickler(sink).dump(value)
    except Exception:
        return False
    return True
