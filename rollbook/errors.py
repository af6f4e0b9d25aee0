"""Errors whose message is written for the user: the command line prints them without a traceback."""

import difflib
import importlib
import importlib.util
from collections.abc import Iterable
from types import ModuleType

from rollbook.passwords import hide_passwords_in

USER_ERROR = 2  # the exit code after which the launcher does not restart a worker


class RollbookError(Exception):
    """Something the user can put right. Restarting the worker would not help."""

    exit_code = USER_ERROR

    def __init__(self, *arguments: object) -> None:
        super().__init__(*map(hide_passwords_in, arguments))


class ConfigError(RollbookError, ValueError):
    """A setting, a component or an input file is wrong."""


class StorageError(RollbookError):
    """The buffer could not be read or written. The operation changed nothing."""


class BufferFull(StorageError):
    """`put` ran out of time while it waited for room."""


class LeaseLost(RollbookError):
    """The lease lapsed or has already ended, so its groups may be in other hands."""


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    choices = sorted(choices)
    shuffled = [choice for choice in choices if sorted(choice) == sorted(word.lower())]  # two letters swapped
    if nearest := shuffled or difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{prefix}{nearest[0]}'?"
    return f"The choices are: {', '.join(choices)}." if choices else "There are none."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs {error.name}, which is not installed. Install Rollbook with its '{extra}' extra; "
            f"in a clone, run: pip install '.[{extra}]'"
        ) from error


def require_extra(package: str, extra: str | None = None) -> None:
    """Check for a package that is imported later, or by another process. By default its extra has its name."""
    if importlib.util.find_spec(package) is None:
        import_extra(package, extra or package)
