"""Errors whose message is written for the user: the command line prints them without a traceback.

Keep the passwords in URLs out of messages, logs and tracebacks.

No URL parser is used, because the URLs that reach an error message are the ones that a parser rejects or misreads.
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

MASK = "***"

_SEPARATOR = re.compile(r":/{1,2}|//")  # between a scheme and a user, as it is typed or mistyped
# After `scheme://user:` comes a port or a password. The password may hold spaces, and its `@` may be missing.
_AFTER_USER = re.compile(rf"((?<=\w)(?:{_SEPARATOR.pattern})[^\s:/\[]+:)(?!\d+\b|\s|password@)(?:.{{0,256}}?(?=@)|\S+)")
# A password with a space can start like a port, or follow a `;` that was typed for the colon. It then shows itself by
# an `@` in the very next word, or by a later `@host/`.
_SPACED_PASSWORD = re.compile(
    rf"((?<=\w)(?:{_SEPARATOR.pattern})[^\s:;/\[]+[:;])[^\s/]* (?:[^/\n]{{0,256}}(?=@[^\s/@]*/)|[^\s/]*(?=@))"
)
_USER = re.compile(r"[^:;/]*;|[^:]*:")  # The user name and its colon, which may be mistyped as a semicolon.
_VERSION = re.compile(r"\d+\b(?!\.\d)")  # what follows the @ of an evaluation's group id, such as eval:3@10
_PARAMETER = re.compile(r"(?i)((?:password|passwd|\bpwd) ?= ?|[?&](?:api_?key|key|token|secret)=)('[^'\n]*'|\S+)")


def hide_passwords(text: str) -> str:
    """`text` with the password of each URL or connection string in it masked."""
    if "@" in text:
        text = _SPACED_PASSWORD.sub(rf"\1{MASK}", text)
        text = re.sub(r"\S+", lambda word: _hide_before_at(word[0]), text)
    return _PARAMETER.sub(rf"\1{MASK}", _AFTER_USER.sub(rf"\1{MASK}", text))


def hide_passwords_in(value: Any) -> Any:
    """The same for every string in nested settings."""
    if isinstance(value, dict):
        return {key: hide_passwords_in(item) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_passwords_in(item) for item in value]
    return hide_passwords(value) if isinstance(value, str) else value


def _hide_before_at(word: str) -> str:
    """Mask from the colon after the user to the last `@`, since a password may hold any of `@`, `/` and `:`."""
    credentials, _, host = word.rpartition("@")
    separator = _SEPARATOR.search(credentials)
    user = _USER.match(credentials, separator.end()) if separator else None
    colon = user.end() - 1 if user else -1
    if not _VERSION.match(host) and (schemeless := re.search(r"(?<=\w):(?!/)", credentials)):
        colon = schemeless.start() if colon < 0 else min(colon, schemeless.start())
    if colon < 0 or credentials[colon:] == ":password":  # the placeholder in our own advice
        return word
    return f"{credentials[: colon + 1]}{MASK}@{host}"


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


def describe_failure(error: BaseException) -> str:
    """An exception from a user's code in one line, with the last place outside Rollbook and its libraries."""
    ours = (str(Path(__file__).parent), sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return hide_passwords(f"{type(error).__name__}: {error}{place}")


class EngineLost(RollbookError):
    """The explorer ends as after a crash, so that `rollbook run` starts it again."""

    exit_code = 1
