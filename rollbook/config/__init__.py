"""A run's settings: their schema, and how a YAML file and command-line overrides become a `Config`."""

from rollbook.config.loader import load_config
from rollbook.config.schema import Config

__all__ = ["Config", "load_config"]
