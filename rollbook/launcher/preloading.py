"""Import torch and transformers quickly. That takes most of a worker's start-up."""

import gc
import importlib

from rollbook import plugins
from rollbook.config import Config


def uses_transformers(config: Config) -> bool:
    return plugins.split("policy", config.model.policy)[0] == "language"


def import_libraries(*more_modules: str) -> None:
    """Import what loads a language model. The objects that this creates stay, so they are never scanned for garbage."""
    gc.disable()
    try:
        for module in ("rollbook.policy.pretrained", *more_modules):
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
