"""Keep the passwords in URLs out of messages, logs and tracebacks.

No URL parser is used, because the URLs that reach an error message are the ones that a parser rejects or misreads.
"""

import re
from typing import Any

MASK = "***"

_SEPARATOR = re.compile(r":/{1,2}|//")  # between a scheme and a user, as it is typed or mistyped
# After `scheme://user:` comes a port or a password. The password may hold spaces, and its `@` may be missing.
_AFTER_USER = re.compile(rf"((?<=\w)(?:{_SEPARATOR.pattern})[^\s:/\[]+:)(?!\d+\b|\s|password@)(?:.{{0,256}}?(?=@)|\S+)")
_VERSION = re.compile(r"\d+\b(?!\.\d)")  # what follows the @ of an evaluation's group id, such as eval:3@10
_PARAMETER = re.compile(r"(?i)((?:password|passwd|\bpwd) ?= ?|[?&](?:api_?key|key|token|secret)=)('[^'\n]*'|\S+)")


def hide_passwords(text: str) -> str:
    """`text` with the password of each URL or connection string in it masked."""
    text = re.sub(r"\S+", lambda word: _hide_before_at(word[0]), text) if "@" in text else text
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
    colon = credentials.find(":", separator.end()) if separator else -1
    if not _VERSION.match(host) and (schemeless := re.search(r"(?<=\w):(?!/)", credentials)):
        colon = schemeless.start() if colon < 0 else min(colon, schemeless.start())
    if colon < 0 or credentials[colon:] == ":password":  # the placeholder in our own advice
        return word
    return f"{credentials[:colon]}:{MASK}@{host}"
