"""Who may do what under `rollbook serve`. The server's key allows everything, and an episode's only its own calls."""

import hashlib
import hmac
import ipaddress
import os
import secrets
from collections.abc import Mapping

from rollbook.config.schema import ServeConfig
from rollbook.errors import ConfigError

_EPISODE_KEY_PREFIX = "rollbook-episode-"


class ServerKey:
    """The key in `serve.api_key_env`. Without one, any key that is not an episode's stands for it."""

    def __init__(self, settings: ServeConfig) -> None:
        self._hash = None
        if settings.api_key_env:
            if not (key := os.environ.get(settings.api_key_env, "").strip()):
                raise ConfigError(f"serve.api_key_env names {settings.api_key_env}, but that variable is not set.")
            self._hash = hash_key(key)
        elif not _is_loopback(settings.host):
            raise ConfigError(
                f"Other machines could reach serve.host {settings.host}, and train the model through it. "
                "Put a secret key in an environment variable, and name that in serve.api_key_env."
            )

    def accepts(self, key: str, headers: Mapping[str, str]) -> bool:
        if self._hash:
            return hmac.compare_digest(hash_key(key), self._hash)
        # Any web page can make a browser post to loopback, but the browser then sends `Origin`.
        return not key.startswith(_EPISODE_KEY_PREFIX) and "origin" not in headers


def new_episode_key() -> str:
    return _EPISODE_KEY_PREFIX + secrets.token_urlsafe(24)


def hash_key(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
