"""Search for groups, newest first. A search stops after a moment and returns a cursor to continue from."""

import math
import re
import time
from typing import Literal, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel, Field

from rollbook.analysis.viewer.group_summaries import STEP, statistics
from rollbook.buffer import read
from rollbook.buffer.schema import DROPPED, PRUNED, Row, acks, groups, uses
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.buffer.storages.sandboxed_sql import sandboxed_queries
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS
from rollbook.utils.rounding import at_least
from rollbook.utils.text import sanitize_text

PAGE_GROUPS = 40
SORTED_GROUPS = 100  # A sorted list shows this many, as in static/groups.js.
SEARCH_SECONDS = 0.3
STATEMENT_SECONDS = 5.0
FIRST_WINDOW, MAX_WINDOW = 64, 512  # the number of groups that one statement searches

_GROUP_STATE = f"(SELECT state FROM groups WHERE seq = experiences.id / {MAX_GROUP_RECORDS})"
KINDS = {
    **{name: f"status = '{name}'" for name in ("ready", "leased", "trained")},
    "dropped": f"{_GROUP_STATE} = {DROPPED}",
    "partly_dropped": f"status = 'dropped' AND {_GROUP_STATE} <> {DROPPED}",
    "eval": "split = 'eval'",
    "truncated": "truncate_status IS NOT NULL",
    "failed": "finish_reason IN ('error', 'abort')",
}

_UNPRUNED_PKS = sa.select(groups.c.seq).where(groups.c.state + 0 != PRUNED)


class Page(NamedTuple):
    group_pks: list[int]
    before: int  # The cursor of the next page, which is 0 after the last one.


class Search(BaseModel):
    """The fields of the page's form. `kind`, `text` and `where` must all hold for one record of a listed group."""

    kind: str = ""
    text: str = Field("", max_length=1000)
    where: str = ""
    min_step: int = Field(0, ge=0, lt=2**40)
    max_step: int | None = Field(None, ge=0, lt=2**40)
    min_reward: float = -math.inf
    max_reward: float = math.inf
    min_advantage: float = -math.inf
    max_advantage: float = math.inf
    sort: Literal["", "step", "-step", "reward", "-reward", "advantage", "-advantage"] = ""
    before: int = Field(0, ge=0, lt=2**40)

    @property
    def steps(self) -> range | None:
        if not self.min_step and self.max_step is None:
            return None
        return range(self.min_step, 2**40 if self.max_step is None else self.max_step + 1)

    def admits(self, group: Row) -> bool:
        return (
            (self.steps is None or any(step in self.steps for step in group["steps"]))
            and _is_within(group["reward"], self.min_reward, self.max_reward)
            and _is_within(group["advantage"], self.min_advantage, self.max_advantage)
            and (not self.sort or group[self.sort.lstrip("-")] is not None)
        )


def search(storage: Storage, query: Search) -> Page:
    """Search the groups whose pk is below `query.before`, or all groups if that is 0, in windows of growing size.

    A sorted search returns the best of the groups that it had time for. The page merges those of all its requests.
    """
    first_pk, last_pk = storage.read(_pk_bounds, query.steps)
    before = min(query.before or last_pk + 1, last_pk + 1)
    condition = _condition(query, storage.read(_dialect))
    matches: list[Row] = []
    window = FIRST_WINDOW
    deadline = time.monotonic() + SEARCH_SECONDS
    with sandboxed_queries(storage, STATEMENT_SECONDS, 0) as select:
        while before > first_pk and (query.sort or len(matches) <= PAGE_GROUPS):
            if window > FIRST_WINDOW and time.monotonic() >= deadline:
                break
            start = max(first_pk, before - window)
            if condition:
                in_window = f"id >= {start * MAX_GROUP_RECORDS} AND id < {before * MAX_GROUP_RECORDS}"
                table = f"(SELECT * FROM experiences WHERE {in_window}) AS experiences"
                sql = f"SELECT DISTINCT id / {MAX_GROUP_RECORDS} FROM {table} WHERE {condition} ORDER BY 1 DESC"
                group_pks = [group_pk for (group_pk,) in select(sql, window)[1]]
            else:
                group_pks = list(range(before - 1, start - 1, -1))
            matches += filter(query.admits, storage.read(statistics, group_pks))
            before, window = start, min(2 * window, MAX_WINDOW)
    if query.sort:
        matches.sort(key=lambda group: group[query.sort.lstrip("-")], reverse=query.sort.startswith("-"))
        matches = matches[:SORTED_GROUPS]
    page = Page([group["group_seq"] for group in matches], before if before > first_pk else 0)
    return page if query.sort else shorten(page, PAGE_GROUPS)


def search_task(storage: Storage, task_id: str, before: int) -> Page:
    """Find a task's groups. A run names its groups after their tasks, so only other buffers need a full search."""
    task_id = sanitize_text(task_id)
    if group_pks := storage.read(_pks_named_after, task_id):
        return shorten(Page([group_pk for group_pk in group_pks if not before or group_pk < before], 0), PAGE_GROUPS)
    return search(storage, Search(where=f"task_id = {_sql_string(task_id)}", before=before))


def shorten(page: Page, size: int) -> Page:
    return Page(page.group_pks[:size], page.group_pks[size - 1]) if len(page.group_pks) > size else page


def _is_within(value: float | None, low: float, high: float) -> bool:
    if value is None:
        return (low, high) == (-math.inf, math.inf)
    return at_least(value, low) and at_least(-value, -high)


def _pk_bounds(db: Database, steps: range | None) -> tuple[int, int]:
    """Return the lowest and highest pk of the groups that these steps used, or of all groups."""
    if steps is None:
        return 1, read.last_group_pk(db)
    ack_ids = sa.select(acks.c.id).where(STEP.between(steps.start, steps.stop - 1))
    query = sa.select(sa.func.min(uses.c.record_id), sa.func.max(uses.c.record_id)).where(uses.c.ack.in_(ack_ids))
    first, last = db.execute(query).one()
    return (1, 0) if first is None else (first // MAX_GROUP_RECORDS, last // MAX_GROUP_RECORDS)


def _dialect(db: Database) -> str:
    return db.dialect


def _condition(query: Search, dialect: str) -> str:
    if query.kind and query.kind not in KINDS:
        raise RollbookError(f"The kinds of group are: {', '.join(KINDS)}.")
    parts = (KINDS.get(query.kind), query.text and _contains(query.text, dialect), query.where.strip())
    return " AND ".join(f"({part}\n)" for part in parts if part)


def _contains(text: str, dialect: str) -> str:
    """Return SQL that finds text in any case. It spells out the cases, because SQLite knows only those of ASCII."""
    cases = list(map(_cases_of, text))
    if dialect == "sqlite":
        glob = "".join(f"[{letters}]" if len(letters) > 1 or letters in "*?[" else letters for letters in cases)
        test = f"GLOB {_sql_string(f'*{glob}*')}"
    else:
        test = "~ " + _sql_string("".join(f"(?:{'|'.join(map(re.escape, letters))})" for letters in cases))
    return " OR ".join(f"{column} {test}" for column in ("group_id", "prompt", "response"))


def _cases_of(character: str) -> str:
    cases = {character, character.lower(), character.upper(), character.casefold()}
    cases.add(f"A{character}".upper().lower()[1:])  # At the end of a word, a Greek sigma has another form.
    return "".join(sorted(case for case in cases if len(case) == 1))


def _pks_named_after(db: Database, task_id: str) -> list[int]:
    id_prefix = sa.func.substr(groups.c.id, 1, len(task_id) + 1)
    query = _UNPRUNED_PKS.where(id_prefix.in_((f"{task_id}:", f"{task_id}@")))
    return sorted(db.execute(query).scalars(), reverse=True)


def _sql_string(text: str) -> str:
    return "'" + sanitize_text(text).replace("'", "''") + "'"
