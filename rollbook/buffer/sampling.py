"""Choose which groups to read next, in time that does not grow with the number stored.

Read strategies. Each is an SQL order over the groups that may be read, so it is the same on every storage.
"""

import functools
import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import sqlalchemy as sa
from pydantic import Field

from rollbook import plugins
from rollbook.buffer.schema import READABLE, READY, UNLEASED, groups, in_list, matches
from rollbook.buffer.storages.database import Database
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


_READABLE: sa.ColumnElement[bool] = sa.literal_column(READABLE)
_ENDS = sa.select(
    *(
        sa.select(groups.c.seq).where(_READABLE).order_by(direction).limit(1).scalar_subquery()
        for direction in (groups.c.seq.asc(), groups.c.seq.desc())
    )
)
_DARTS_PER_GROUP = (4, 16, 64)


@dataclass(frozen=True)
class Selection:
    """Which groups a reader accepts, and in what order."""

    order: Order
    max_uses: int = 1
    where: str | None = None
    screened_only: bool = False

    def first_use(self) -> "Selection":
        return replace(self, max_uses=1)


def create_index(db: Database, order: Order) -> None:
    """Index the readable groups in a strategy's order. It is made on first use, so puts pay only for those in use."""
    db.serialize()
    name = f"groups_in_order_{hashlib.sha256(order.sql.encode()).hexdigest()[:12]}"
    if db.dialect == "postgresql" and db.execute(sa.select(sa.func.to_regclass(name))).scalar():
        return  # IF NOT EXISTS would first wait for every writer
    statement = f"CREATE INDEX IF NOT EXISTS {name} ON groups ({order.sql}) WHERE {READABLE}"
    db.driver.execute(statement)


def pick(db: Database, selection: Selection, count: int, draw: object, taken: list[int]) -> list[int]:
    """Up to `count` seqs that are not in `taken`, locked until the transaction ends.

    `draw` tells one uniform sample from another.
    """
    if count <= 0:
        return []
    if selection.order.seed is not None:
        return _sample(db, selection, count, random.Random(f"{selection.order.seed}:{draw}"), taken)
    return [seq for (seq,) in db.fetch(_first(selection), count=count + len(taken)) if seq not in taken][:count]


def _sample(db: Database, selection: Selection, count: int, rng: random.Random, taken: list[int]) -> list[int]:
    """Throw darts at the range of seqs and keep those that hit, which is uniform without counting anything."""
    low, high = db.execute(_ENDS).one()
    chosen = dict.fromkeys(taken)
    wanted = len(chosen) + count

    def take(candidates: list[int]) -> None:
        candidates = [seq for seq in candidates if seq not in chosen]
        while candidates and (missing := wanted - len(chosen)):
            tried, candidates = candidates[:missing], candidates[missing:]
            locked = set(db.execute(_listed(selection, lock=True), {"seqs": tried}).scalars())
            chosen.update((seq, None) for seq in tried if seq in locked)

    for darts_per_group in _DARTS_PER_GROUP:
        if low is None or len(chosen) == wanted:
            break
        darts = rng.sample(range(low, high + 1), min(count * darts_per_group, high + 1 - low))
        hits = set(db.execute(_listed(selection, lock=False), {"seqs": darts}).scalars())
        take([seq for seq in darts if seq in hits])
    if len(chosen) < wanted:  # darts miss when few groups are readable, and then listing them all is cheap
        rest = list(db.execute(_accepted(selection).order_by(groups.c.seq)).scalars())
        rng.shuffle(rest)
        take(rest)
    return list(chosen)[len(taken) :]


@functools.lru_cache(256)
def _accepted(selection: Selection) -> sa.Select[Any]:
    statement = sa.select(groups.c.seq).where(_READABLE, UNLEASED, groups.c.use_count + 0 < selection.max_uses)
    if selection.screened_only:
        statement = statement.where(groups.c.state + 0 == READY)
    return statement.where(matches(selection.where)) if selection.where else statement


@functools.lru_cache(256)
def _first(selection: Selection) -> sa.Select[Any]:
    ordered = _accepted(selection).order_by(sa.literal_column(selection.order.sql))
    return ordered.limit(sa.bindparam("count", 0)).with_for_update(skip_locked=True)


@functools.lru_cache(256)
def _listed(selection: Selection, lock: bool) -> sa.Select[Any]:
    statement = _accepted(selection).where(in_list(groups.c.seq))
    return statement.with_for_update(skip_locked=True) if lock else statement
