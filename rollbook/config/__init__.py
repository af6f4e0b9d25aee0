"""A run's settings: the models in `sections`, and how a file and command-line overrides become them."""

from rollbook.config.loader import load_config
from rollbook.config.schema import Config

__all__ = ["Config", "load_config"]
