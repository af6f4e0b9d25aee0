"""The address and the key of a server that an adapter connects to. A key never appears in a config."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator

from rollbook.errors import ConfigError


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^/@?\s]+(/[^?\s]*)?", url):
        raise ValueError("it must look like https://host/path, with no password or query. A key goes in api_key_env.")
    return url


ServerUrl = Annotated[str, AfterValidator(_check_url)]


def read_variable(name: str) -> str:
    if name not in os.environ:
        raise ConfigError(f"The config names the environment variable {name}, which is not set.")
    return os.environ[name]


def auth_headers(api_key_env: str | None) -> dict[str, str]:
    if not api_key_env:
        return {}
    key = read_variable(api_key_env).strip()
    if not re.fullmatch(r"[!-~]+", key):  # An HTTP library's error would quote the key.
        raise ConfigError(f"The key in {api_key_env} is empty, or has characters that a header cannot hold.")
    return {"Authorization": f"Bearer {key}"}
