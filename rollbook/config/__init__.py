"""A run's settings: the models in `sections`, and how a file and command-line overrides become them."""

from rollbook.config.loading import load_config
from rollbook.config.sections import Config

__all__ = ["Config", "load_config"]
