"""The sampling strategies, and the queries that choose which groups to read next.

A strategy is an SQL `ORDER BY` expression over the `groups` table, so it behaves the same on every storage. The order
is indexed, so choosing a batch takes no longer as the buffer grows.
"""

import functools
import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import sqlalchemy as sa
from pydantic import Field

from rollbook import plugins
from rollbook.buffer.schema import READABLE, READY, UNLEASED, groups, in_list, matches
from rollbook.buffer.storages.database import Database
from rollbook.errors import ConfigError
from rollbook.experience import Group
from rollbook.plugins import Options, Spec


class Strategy(Protocol):
    @property
    def order(self) -> str: ...


class Fifo(Options):
    """Read the oldest groups first."""

    order: ClassVar[str] = "seq"


class Random(Fifo):
    """Sample groups uniformly. The same seed and the same sequence of calls give the same batches."""

    seed: int | None = Field(None, ge=0)  # It defaults to the run's seed, or to 0 outside a run.


class Lru(Options):
    """Read unused groups first, oldest first, and then the least recently used ones."""

    order: ClassVar[str] = "last_used, seq"


class Lfu(Options):
    """Read the groups with the fewest uses first. Among those, read the newest first."""

    order: ClassVar[str] = "use_count, seq DESC"


class Priority(Options):
    """Read groups by descending `priority - use_decay * uses - age_decay * age`, and ties oldest first.

    A group's age is the number of acks since it was stored.
    """

    use_decay: float = Field(0.0, ge=0)
    age_decay: float = Field(0.0, ge=0)
    update: Literal["keep", "advantage"] = "keep"

    @property
    def order(self) -> str:
        # All groups age at the same rate, so a bonus for being stored late ranks them just as a penalty for age does.
        # Unlike the penalty, the bonus does not change over time, so it can be indexed.
        return f"(priority - {self.use_decay!r} * use_count + {self.age_decay!r} * born) DESC, seq"

    def after_training(self, group: Group, advantages: Sequence[float]) -> float | None:
        """Return the group's new priority, or None to keep the current one."""
        return float(np.abs(advantages).mean()) if self.update == "advantage" else None


@dataclass(frozen=True)
class Order:
    """A strategy reduced to plain data, so that it can be sent to a storage in another process."""

    sql: str
    seed: int | None = None  # It is set only for uniform sampling.


@dataclass(frozen=True)
class Selection:
    """Which groups a reader accepts, and in what order it reads them."""

    order: Order
    max_uses: int = 1
    where: str | None = None
    filtered_only: bool = False  # Whether to skip the groups on which the operators have not run yet.


def order_of(strategy: Spec | Strategy, seed: int = 0) -> Order:
    """Return the `Order` of a strategy, which may be an object, a name or a `{name: ...}` mapping."""
    if isinstance(strategy, str | dict):
        strategy = plugins.build("strategy", strategy)
    if not isinstance(sql := getattr(strategy, "order", None), str):
        raise ConfigError(f"A strategy needs an `order` attribute such as 'seq DESC', but {strategy!r} has none.")
    if isinstance(strategy, Random):
        return Order(sql, seed if strategy.seed is None else strategy.seed)
    return Order(sql)


def create_index(db: Database, order: Order) -> None:
    """Index the readable groups in a strategy's order. Readers call this, so `put` maintains only indexes in use."""
    db.lock_exclusively()
    name = f"groups_in_order_{hashlib.sha256(order.sql.encode()).hexdigest()[:12]}"
    if db.dialect == "postgresql" and db.execute(sa.select(sa.func.to_regclass(name))).scalar():
        return  # IF NOT EXISTS would first wait for every writer.
    db.driver.execute(f"CREATE INDEX IF NOT EXISTS {name} ON groups ({order.sql}) WHERE {READABLE}")


def pick(db: Database, selection: Selection, count: int, draw: object, taken: list[int]) -> list[int]:
    """Return the primary keys of up to `count` groups that are not in `taken`, locked until the transaction ends.

    For uniform sampling, `draw` is mixed into the seed, so different values give different samples.
    """
    if count <= 0:
        return []
    if selection.order.seed is not None:
        return _sample_uniformly(db, selection, count, random.Random(f"{selection.order.seed}:{draw}"), taken)
    rows = db.fetch(_select_first(selection), count=count + len(taken))
    return [group_pk for (group_pk,) in rows if group_pk not in taken][:count]


_READABLE_PKS = sa.select(groups.c.seq).where(sa.literal_column(READABLE))
_PK_RANGE = sa.select(
    _READABLE_PKS.order_by(groups.c.seq.asc()).limit(1).scalar_subquery(),
    _READABLE_PKS.order_by(groups.c.seq.desc()).limit(1).scalar_subquery(),
)
_OVERSAMPLING = (4, 16, 64)  # The number of keys to draw for each wanted group, in successive rounds.


def _sample_uniformly(
    db: Database, selection: Selection, count: int, rng: random.Random, taken: list[int]
) -> list[int]:
    """Draw random primary keys and keep those of eligible groups. This rejection sampling needs no row count."""
    lowest, highest = db.execute(_PK_RANGE).one()
    chosen = dict.fromkeys(taken)  # An ordered set.
    target_size = len(chosen) + count

    def lock_and_choose(candidates: list[int]) -> None:
        candidates = [group_pk for group_pk in candidates if group_pk not in chosen]
        while candidates and (missing := target_size - len(chosen)):
            tried, candidates = candidates[:missing], candidates[missing:]
            locked = set(db.execute(_select_listed(selection, lock=True), {"seqs": tried}).scalars())
            chosen.update((group_pk, None) for group_pk in tried if group_pk in locked)

    for factor in _OVERSAMPLING:
        if lowest is None or len(chosen) == target_size:
            break
        drawn = rng.sample(range(lowest, highest + 1), min(count * factor, highest + 1 - lowest))
        eligible = set(db.execute(_select_listed(selection, lock=False), {"seqs": drawn}).scalars())
        lock_and_choose([group_pk for group_pk in drawn if group_pk in eligible])
    if len(chosen) < target_size:  # The draws miss when few groups are eligible, and then listing them all is cheap.
        all_eligible = list(db.execute(_select_eligible(selection).order_by(groups.c.seq)).scalars())
        rng.shuffle(all_eligible)
        lock_and_choose(all_eligible)
    return list(chosen)[len(taken) :]


@functools.lru_cache(256)
def _select_eligible(selection: Selection) -> sa.Select[Any]:
    statement = _READABLE_PKS.where(UNLEASED, groups.c.use_count + 0 < selection.max_uses)  # READABLE explains `+ 0`.
    if selection.filtered_only:
        statement = statement.where(groups.c.state + 0 == READY)
    return statement.where(matches(selection.where)) if selection.where else statement


@functools.lru_cache(256)
def _select_first(selection: Selection) -> sa.Select[Any]:
    ordered = _select_eligible(selection).order_by(sa.literal_column(selection.order.sql))
    return ordered.limit(sa.bindparam("count", 0)).with_for_update(skip_locked=True)


@functools.lru_cache(256)
def _select_listed(selection: Selection, lock: bool) -> sa.Select[Any]:
    statement = _select_eligible(selection).where(in_list(groups.c.seq))
    return statement.with_for_update(skip_locked=True) if lock else statement
