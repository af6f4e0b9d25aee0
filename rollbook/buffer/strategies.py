"""Read strategies. Each is an SQL order over the groups that may be read, so it is the same on every storage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from rollbook import plugins
from rollbook.errors import ConfigError
from rollbook.experience import Group
from rollbook.plugins import Options


class Fifo(Options):
    """Oldest first."""

    @property
    def order(self) -> str:
        return "seq"


class Random(Fifo):
    """Uniform. One seed and one history of calls give one sequence of batches."""

    seed: int | None = Field(None, ge=0)  # by default the run's seed, or 0 outside a run


class Lru(Options):
    """Never used first, oldest first; then longest since last use."""

    @property
    def order(self) -> str:
        return "last_used, seq"


class Lfu(Options):
    """Fewest uses first; ties newest first."""

    @property
    def order(self) -> str:
        return "use_count, seq DESC"


class Priority(Options):
    """Highest `priority - use_decay * uses - age_decay * age` first; ties oldest first. Age is counted in acks."""

    use_decay: float = Field(0.0, ge=0)
    age_decay: float = Field(0.0, ge=0)
    update: Literal["keep", "advantage"] = "keep"

    @property
    def order(self) -> str:
        # Time passes alike for all groups, so a bonus for a late birth ranks them as a penalty for age does.
        # That leaves an expression which never changes with time, and which an index can therefore hold.
        return f"(priority - {self.use_decay!r} * use_count + {self.age_decay!r} * born) DESC, seq"

    def after_training(self, group: Group, advantages: Sequence[float]) -> float | None:
        return float(np.abs(advantages).mean()) if self.update == "advantage" else None


@dataclass(frozen=True)
class Order:
    """A strategy reduced to plain data, which can travel to wherever the storage runs."""

    sql: str
    seed: int | None = None  # set for uniform sampling


def order_of(strategy: Any, seed: int = 0) -> Order:
    if not isinstance(getattr(strategy, "order", None), str):
        raise ConfigError(f"A strategy needs an `order` attribute such as 'seq DESC', but {strategy!r} has none.")
    if isinstance(strategy, Random):
        return Order(strategy.order, seed if strategy.seed is None else strategy.seed)
    return Order(strategy.order)


def resolve(strategy: Any) -> Any:
    """The strategy that a name or a `{name: ...}` mapping stands for; any other object as it is."""
    return plugins.build("strategy", strategy) if isinstance(strategy, str | dict) else strategy
