"""What the checks share: a finding is the rows of one query over the public views."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rollbook.buffer.schema import EVAL
from rollbook.buffer.storages.base import Storage
from rollbook.experience import EXPERT

EXAMPLES = 3
_TRAINING = "split = 'train'"  # in a check's query, this stands for the records that the run is judged by


@dataclass(frozen=True)
class Finding:
    check: str
    serious: bool
    summary: str
    count: int  # the rows of `sql`
    examples: list[dict[str, Any]]  # the first of them
    sql: str
    help: str


@dataclass
class QueryResult:
    """What one pass over a query's rows keeps: memory does not grow with their number."""

    sql: str
    count: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)
    by_version: Counter[int] = field(default_factory=Counter)
    sums: Counter[Any] = field(default_factory=Counter)

    def finding(self, check: str, serious: bool, summary: str, help: str) -> Finding:
        return Finding(check, bool(serious), summary, self.count, self.examples, self.sql, help)


@dataclass(frozen=True)
class Rates:
    """A share of the whole run, of its first quarter of policy versions, and of its last."""

    overall: float
    early: float
    recent: float

    @property
    def worst(self) -> float:
        return max(self.overall, self.recent)

    def __str__(self) -> str:
        if self.early == self.recent:
            return f"{self.overall:.0%}"
        return f"{self.overall:.0%}; {self.early:.0%} in the first quarter of the run, {self.recent:.0%} in the last"


class RunStats:
    """A run under examination, with the totals by policy version that several checks need."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self._training = storage, _TRAINING
        if self.rows(f"SELECT 1 FROM groups WHERE id LIKE '{EXPERT}:%' LIMIT 1"):  # they would dilute every share
            self._training += f" AND group_id NOT LIKE '{EXPERT}:%'"
        self.records, self.episodes, self.tokens, self.groups = (Counter[int]() for _ in range(4))
        for version, records, episodes, tokens in self.rows(
            "SELECT coalesce(policy_version, 0), count(*), sum(CASE WHEN turn = 0 THEN 1 ELSE 0 END), "
            "sum(response_tokens) FROM experiences WHERE split = 'train' GROUP BY 1"
        ):
            self.records[version], self.episodes[version], self.tokens[version] = records, episodes, tokens
        for version, groups in self.rows(
            f"SELECT coalesce(policy_version, 0), count(*) FROM groups WHERE state < {EVAL} "
            f"AND id NOT LIKE '{EXPERT}:%' GROUP BY 1"
        ):
            self.groups[version] = groups
        self.early, self.recent = quarters(sorted(self.records))

    def rows(self, sql: str) -> list[Any]:
        with self.storage.query(sql.replace(_TRAINING, self._training)) as (_, rows):
            return list(rows)

    def listing(self, sql: str, add: Callable[[dict[str, Any]], dict[Any, Any]] | None = None) -> QueryResult:
        """Count a query's rows, also by their `version`. `add` gives what each row adds to the sums."""
        listing = QueryResult(" ".join(sql.replace(_TRAINING, self._training).split()))
        with self.storage.query(listing.sql) as (columns, rows):
            for values in rows:
                row = dict(zip(columns, values, strict=True))
                listing.count += 1
                listing.by_version[row.get("version") or 0] += 1
                if add:
                    listing.sums.update(add(row))
                if listing.count <= EXAMPLES:
                    listing.examples.append(row)
        return listing

    def shares(self, parts: Counter[int], wholes: Counter[int]) -> Rates:
        def share(versions: Any) -> float:
            part = sum(parts[version] for version in versions)
            return part / max(1, part, sum(wholes[version] for version in versions))

        return Rates(share({*parts, *wholes}), share(self.early), share(self.recent))


def quarters(ordered: list[Any]) -> tuple[list[Any], list[Any]]:
    """The first and the last quarter. Of fewer than four, too few for a trend, each is the whole."""
    size = len(ordered) // 4 or len(ordered)
    return ordered[:size], ordered[len(ordered) - size :]
