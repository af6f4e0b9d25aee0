"""The errors that are meant for the user, and helpers that word their messages and keep passwords out of them.

The command line prints a `RollbookError` without a traceback.
"""

import difflib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

USER_ERROR = 2  # The launcher does not restart a worker that exits with this code.


class RollbookError(Exception):
    """A problem that the user can fix. Restarting the worker would not help."""

    exit_code = USER_ERROR

    def __init__(self, *arguments: object) -> None:
        super().__init__(*map(hide_passwords_in, arguments))


class ConfigError(RollbookError, ValueError):
    """A setting, a component or an input file is wrong."""


class StorageError(RollbookError):
    """The buffer could not be read or written. The operation changed nothing."""


class BufferFull(StorageError):
    """The groups passed to `put` did not fit in the buffer's capacity before the timeout."""


class LeaseLost(RollbookError):
    """The lease has expired or has already ended, so another reader may hold its groups."""


class EngineLost(RollbookError):
    """The inference engine can no longer be used. The explorer exits as if it crashed, so the launcher restarts it."""

    exit_code = 1


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that suggests the choice closest to a mistyped word, or lists all choices if none is close."""
    choices = sorted(choices)
    anagrams = [choice for choice in choices if sorted(choice) == sorted(word.lower())]  # These catch swapped letters.
    if closest := anagrams or difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{prefix}{closest[0]}'?"
    return f"The choices are: {', '.join(choices)}." if choices else "There are none."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs {error.name}, which is not installed. Install Rollbook with its '{extra}' extra; "
            f"in a clone, run: pip install '.[{extra}]'"
        ) from error


def require_extra(package: str, extra: str | None = None) -> None:
    """Check that an optional dependency is installed, without importing it. `extra` defaults to the package's name."""
    if importlib.util.find_spec(package) is None:
        import_extra(package, extra or package)


def describe_failure(error: BaseException) -> str:
    """Describe an exception in one line, with the innermost file and line that belong to the user's own code."""
    libraries = (str(Path(__file__).parent), sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return hide_passwords(f"{type(error).__name__}: {error}{location}")


# Passwords are found without a URL parser, because the URLs in error messages are those that a parser cannot read.
MASK = "***"
_SEPARATOR = re.compile(r":/{1,2}|//")  # The `://` after a scheme, or a mistyped form of it.
_AFTER_SCHEME = rf"(?<=\w)(?:{_SEPARATOR.pattern})"
_USER = re.compile(r"[^:;/]*;|[^:]*:")  # The user name and its colon, which may be mistyped as a semicolon.
# After `scheme://user:` comes a port or a password. The password may contain spaces, and its `@` may be missing.
_PASSWORD = re.compile(rf"({_AFTER_SCHEME}[^\s:/\[]+:)(?!\d+\b|\s|password@)(?:.{{0,256}}?(?=@)|\S+)")
# A password with a space may also start like a port, or follow a semicolon. It is then recognized by a later `@host/`,
# or by an `@` in the very next word.
_SPACED_PASSWORD = re.compile(
    rf"({_AFTER_SCHEME}[^\s:;/\[]+[:;])[^\s/]* (?:[^/\n]{{0,256}}(?=@[^\s/@]*/)|[^\s/]*(?=@))"
)
_SECRET_PARAMETER = re.compile(
    r"(?i)((?:password|passwd|\bpwd) ?= ?|[?&](?:api_?key|key|token|secret)=)('[^'\n]*'|\S+)"
)
_POLICY_VERSION = re.compile(r"\d+\b(?!\.\d)")  # It follows the `@` in an evaluation group's id, such as eval:3@10.


def first_line(error: BaseException | None) -> str:
    """Return the cause of a library's error, without the lines of detail or general advice that follow it."""
    return str(error).strip().partition("\n")[0]


def hide_passwords(text: str) -> str:
    """Return `text` with the password of every URL and connection string in it masked."""
    if "@" in text:
        text = _SPACED_PASSWORD.sub(rf"\1{MASK}", text)
        text = re.sub(r"\S+", lambda word: _hide_before_at_sign(word[0]), text)
    text = _PASSWORD.sub(rf"\1{MASK}", text)
    return _SECRET_PARAMETER.sub(rf"\1{MASK}", text)


def hide_passwords_in(value: object) -> Any:
    """Return a copy of nested dictionaries and lists with the passwords in all their strings masked."""
    if isinstance(value, dict):
        return {key: hide_passwords_in(item) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_passwords_in(item) for item in value]
    return hide_passwords(value) if isinstance(value, str) else value


def _hide_before_at_sign(word: str) -> str:
    """Mask from the colon after the user name to the last `@`, since a password may contain `@`, `/` and `:`."""
    credentials, _, host = word.rpartition("@")
    starts = []  # The positions at which the password may start.
    if (separator := _SEPARATOR.search(credentials)) and (user := _USER.match(credentials, separator.end())):
        starts.append(user.end())
    if not _POLICY_VERSION.match(host) and (colon := re.search(r"(?<=\w):(?!/)", credentials)):  # It has no scheme.
        starts.append(colon.end())
    if not starts or credentials[min(starts) :] == "password":  # Our own messages use this word as a placeholder.
        return word
    return f"{credentials[: min(starts)]}{MASK}@{host}"
