"""A stored run, as the commands that read several runs receive it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from rollbook.buffer.storages.base import Storage


@dataclass(frozen=True)
class StoredRun:
    name: str  # It contains no password.
    open: Callable[[], AbstractContextManager[Storage]]
    settings: Mapping[str, Any] = field(default_factory=dict)  # It is empty for a buffer that has no run folder.
    models: tuple[str, ...] = ()  # Folders or Hugging Face names that may hold the run's tokenizer.

    @property
    def pass_reward(self) -> float:
        """The lowest reward with which an episode counts as solving its task."""
        return self.settings.get("evaluation", {}).get("pass_reward", 1.0)
