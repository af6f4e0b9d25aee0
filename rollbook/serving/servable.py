"""Reject a config that `rollbook serve` cannot honour, before any model loads."""

import socket

from rollbook import plugins
from rollbook.config import Config
from rollbook.errors import ConfigError
from rollbook.serving.access import ServerKey


def check_servable(config: Config) -> None:
    if plugins.split("storage", config.buffer.storage)[0] == "queue":
        raise ConfigError("A queue lives in memory, and would lose calls in a crash. Serve with sql or file storage.")
    if config.purpose != "rollouts":
        raise ConfigError(
            "trainer.algorithm trains on a dataset. A server needs one that trains on rollouts, like grpo."
        )
    if plugins.split("policy", config.model.policy)[0] == "game":
        raise ConfigError("Only a language model can be served, and model.policy is a game.")
    if config.launcher.explorers > 1:
        raise ConfigError("A server has one explorer. Set launcher.explorers to 1.")
    ServerKey(config.serve)


def open_listener(config: Config) -> socket.socket:
    """Listen on `serve.host` and `serve.port`, or on any free port if that is 0."""
    host, port = config.serve.host, config.serve.port
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
