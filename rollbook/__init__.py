"""RL fine-tuning built around an experience buffer. This module exports the public Python API."""

import importlib
from typing import TYPE_CHECKING

from rollbook.buffer import Buffer, Lease, open_buffer
from rollbook.errors import LeaseLost, RollbookError
from rollbook.experience import Experience, Group, Task

if TYPE_CHECKING:
    from rollbook.api.run import Run, open_run
    from rollbook.api.training import train

__version__ = "0.2.0"
__all__ = [
    "Buffer",
    "Experience",
    "Group",
    "Lease",
    "LeaseLost",
    "RollbookError",
    "Run",
    "Task",
    "open_buffer",
    "open_run",
    "train",
]

# These are imported on first use, so that `import rollbook` stays quick in a plugin and in every command.
_LAZY_MODULES = {"Run": "rollbook.api.run", "open_run": "rollbook.api.run", "train": "rollbook.api.training"}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'rollbook' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
