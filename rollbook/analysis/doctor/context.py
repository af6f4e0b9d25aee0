"""What the doctor's checks share. A finding consists of the rows of one SQL query, which users can run themselves."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rollbook.buffer.schema import EVAL, Row
from rollbook.buffer.storages.base import Storage

MAX_EXAMPLES = 3
EXAMPLE_CHARACTERS = 200

# A condition on `experiences`. Expert examples and the groups that operators add would dilute every rate.
IS_ROLLOUT = "split = 'train' AND NOT written"

T = TypeVar("T")


@dataclass(frozen=True)
class Finding:
    check: str
    serious: bool
    summary: str
    count: int  # the number of rows that `sql` returns
    examples: list[Row]  # the first of those rows, with long texts shortened
    sql: str
    help: str


@dataclass
class QueryResult:
    """A summary of a query's rows, whose size does not grow with their number."""

    sql: str
    count: int = 0
    examples: list[Row] = field(default_factory=list)
    by_version: Counter[int] = field(default_factory=Counter)  # rows, by their `version` column
    sums: Counter[str] = field(default_factory=Counter)

    def finding(self, check: str, serious: bool, summary: str, help: str) -> Finding:
        return Finding(check, bool(serious), summary, self.count, self.examples, self.sql, help)


@dataclass(frozen=True)
class Rates:
    """How often something happened in the whole run, in the first quarter of its policy versions, and in the last."""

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
    """Runs the checks' queries, and holds the rollouts' totals by policy version, which rates are divided by."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.records, self.episodes, self.tokens, self.groups = (Counter[int]() for _ in range(4))
        for version, records, episodes, tokens in self.fetch(
            "SELECT coalesce(policy_version, 0), count(*), sum(CASE WHEN turn = 0 THEN 1 ELSE 0 END), "
            f"sum(response_tokens) FROM experiences WHERE {IS_ROLLOUT} GROUP BY 1"
        ):
            self.records[version], self.episodes[version], self.tokens[version] = records, episodes, tokens
        for version, groups in self.fetch(
            "SELECT coalesce(policy_version, 0), count(*) FROM groups "
            f"WHERE state < {EVAL} AND written IS NULL GROUP BY 1"
        ):
            self.groups[version] = groups
        self.early_versions, self.recent_versions = first_and_last_quarter(sorted(self.records))

    @functools.cached_property
    def calls_by_tool(self) -> Counter[str | None]:
        """The number of calls of each tool. Malformed calls have no name."""
        rows = self.fetch("SELECT name, count(*) FROM tool_calls GROUP BY 1")
        return Counter({row[0]: row[1] for row in rows})

    @property
    def tool_calls(self) -> int:
        return self.calls_by_tool.total()

    def fetch(self, sql: str) -> list[Sequence[Any]]:
        with self.storage.query(sql) as (_, rows):
            return list(rows)

    def summarize(self, sql: str, to_sum: Callable[[Row], Mapping[str, int]] | None = None) -> QueryResult:
        """Count a query's rows and keep the first few. `to_sum` returns what a row adds to the result's `sums`."""
        result = QueryResult(" ".join(sql.split()))
        with self.storage.query(result.sql) as (columns, rows):
            for values in rows:
                row = dict(zip(columns, values, strict=True))
                result.count += 1
                result.by_version[row.get("version") or 0] += 1
                if to_sum:
                    result.sums.update(to_sum(row))
                if result.count <= MAX_EXAMPLES:
                    result.examples.append({name: _shorten(name, value) for name, value in row.items()})
        return result

    def rates(self, result: QueryResult, totals: Counter[int]) -> Rates:
        """Return a query's rows as a fraction of `totals`, such as `self.episodes`."""

        def rate(versions: Collection[int]) -> float:
            count = sum(result.by_version[version] for version in versions)
            return count / max(1, count, sum(totals[version] for version in versions))

        return Rates(rate({*result.by_version, *totals}), rate(self.early_versions), rate(self.recent_versions))


def _shorten(column: str, value: object) -> object:
    """Keep both ends of a long text, since a response's answer is at its end. Ids are links, and stay whole."""
    if not isinstance(value, str) or column.endswith("_id") or len(value) <= EXAMPLE_CHARACTERS:
        return value
    half = EXAMPLE_CHARACTERS // 2
    return f"{value[:half]} […{len(value) - 2 * half:,} more characters…] {value[-half:]}"


def first_and_last_quarter(values: list[T]) -> tuple[list[T], list[T]]:
    """With fewer than four values, which are too few for a trend, both quarters are the whole list."""
    size = len(values) // 4 or len(values)
    return values[:size], values[len(values) - size :]
