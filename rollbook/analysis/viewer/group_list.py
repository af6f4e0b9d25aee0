"""The viewer's lists of groups, newest first. A search stops after a moment and returns a cursor to continue from."""

import re
import time

import sqlalchemy as sa

from rollbook.analysis.status import state_name
from rollbook.buffer import read
from rollbook.buffer.schema import PRUNED, Row, groups, in_list, records
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.buffer.storages.sandboxed_sql import sandboxed_queries
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS
from rollbook.utils.text import sanitize_text

PAGE_GROUPS = 40
SEARCH_SECONDS = 0.3
STATEMENT_SECONDS = 5.0
FIRST_WINDOW, MAX_WINDOW = 64, 2048  # the number of groups that one statement searches
RESPONSES_PER_GROUP = 16  # on a task's page
KINDS = {
    **{name: f"status = '{name}'" for name in ("ready", "leased", "trained", "dropped")},
    "eval": "split = 'eval'",
    "truncated": "truncate_status IS NOT NULL",
    "failed": "finish_reason IN ('error', 'abort')",
}

Page = tuple[list[int], int]  # group pks, and the `before` cursor of the next page, which is 0 after the last one

_UNPRUNED_PKS = sa.select(groups.c.seq).where(groups.c.state + 0 != PRUNED)


def build_condition(kind: str, text: str, where: str) -> str:
    """Combine the page's three filters into an SQL condition, which at least one record of a listed group meets."""
    if kind and kind not in KINDS:
        raise RollbookError(f"The kinds of record are: {', '.join(KINDS)}.")
    pattern = _sql_string("%" + re.sub(r"[%_!]", r"!\g<0>", text) + "%")
    columns = ("group_id", "prompt", "response")
    contains_text = " OR ".join(f"lower({column}) LIKE lower({pattern}) ESCAPE '!'" for column in columns)
    return " AND ".join(f"({part}\n)" for part in (KINDS.get(kind), text and contains_text, where.strip()) if part)


def search(storage: Storage, condition: str, before: int) -> Page:
    """Search the groups whose pk is below `before`, or all groups if that is 0, in windows of growing size."""
    before = before or storage.read(read.last_group_pk) + 1
    if not condition:
        return _page(storage.read(_newest_pks, before))
    group_pks: list[int] = []
    window = FIRST_WINDOW
    deadline = time.monotonic() + SEARCH_SECONDS
    with sandboxed_queries(storage, STATEMENT_SECONDS, 0) as select:
        while before > 1 and len(group_pks) < PAGE_GROUPS:
            if window > FIRST_WINDOW and time.monotonic() >= deadline:
                return group_pks, before
            start = max(1, before - window)
            in_window = f"id >= {start * MAX_GROUP_RECORDS} AND id < {before * MAX_GROUP_RECORDS}"
            table = f"(SELECT * FROM experiences WHERE {in_window}) AS experiences"
            query = f"SELECT DISTINCT id / {MAX_GROUP_RECORDS} FROM {table} WHERE {condition} ORDER BY 1 DESC"
            _, rows = select(query, PAGE_GROUPS - len(group_pks))
            group_pks += [group_pk for (group_pk,) in rows]
            before, window = start, min(2 * window, MAX_WINDOW)
    return _page(group_pks)


def search_task(storage: Storage, task_id: str, before: int) -> Page:
    """Find a task's groups. A run names its groups after their tasks, so only other buffers need a full search."""
    task_id = sanitize_text(task_id)
    if group_pks := storage.read(_pks_named_after, task_id):
        return _page([group_pk for group_pk in group_pks if not before or group_pk < before][:PAGE_GROUPS])
    return search(storage, f"task_id = {_sql_string(task_id)}", before)


def summaries(db: Database, group_pks: list[int]) -> list[Row]:
    """Return each group's state, reward statistics and first prompt."""
    aggregates = (
        sa.select(
            records.c.group_seq,
            sa.func.count().label("records"),
            sa.func.count(records.c.truncate_status).label("truncated"),
            sa.func.avg(records.c.reward).label("reward"),
            sa.func.min(records.c.reward).label("min_reward"),
            sa.func.max(records.c.reward).label("max_reward"),
        )
        .where(in_list(records.c.group_seq, "group_pks"))
        .group_by(records.c.group_seq)
        .subquery()
    )
    first = records.alias()
    group_columns = groups.c["id", "state", "use_count", "dropped_by", "policy_version"]
    query = (
        sa.select(*group_columns, aggregates, first.c.task_id, sa.func.substr(first.c.prompt, 1, 300).label("prompt"))
        .join_from(aggregates, groups, groups.c.seq == aggregates.c.group_seq)
        .join(first, first.c.id == groups.c.seq * MAX_GROUP_RECORDS)
        .order_by(groups.c.seq.desc())
    )
    rows = db.execute(query, {"group_pks": group_pks}).mappings()
    return [{**row, "state": state_name(row["state"], row["use_count"])} for row in rows]


def summaries_with_responses(db: Database, group_pks: list[int], task_id: str) -> list[Row]:
    columns = records.c["turn", "reward", "finish_reason", "stop_reason", "truncate_status", "response_tokens"]
    query = sa.select(*columns, sa.func.substr(records.c.response, 1, 600).label("response"))
    query = query.where(records.c.task_id == sanitize_text(task_id)).order_by(records.c.id).limit(RESPONSES_PER_GROUP)

    def responses(group_pk: int) -> list[Row]:
        in_group = records.c.id.between(group_pk * MAX_GROUP_RECORDS, (group_pk + 1) * MAX_GROUP_RECORDS - 1)
        return [dict(row) for row in db.execute(query.where(in_group)).mappings()]

    return [group | {"responses": responses(group["group_seq"])} for group in summaries(db, group_pks)]


def _newest_pks(db: Database, before: int) -> list[int]:
    query = _UNPRUNED_PKS.where(groups.c.seq < before).order_by(groups.c.seq.desc()).limit(PAGE_GROUPS)
    return list(db.execute(query).scalars())


def _pks_named_after(db: Database, task_id: str) -> list[int]:
    id_prefix = sa.func.substr(groups.c.id, 1, len(task_id) + 1)
    query = _UNPRUNED_PKS.where(id_prefix.in_((f"{task_id}:", f"{task_id}@")))
    return sorted(db.execute(query).scalars(), reverse=True)


def _page(group_pks: list[int]) -> Page:
    return group_pks, group_pks[-1] if len(group_pks) == PAGE_GROUPS else 0


def _sql_string(text: str) -> str:
    return "'" + sanitize_text(text).replace("'", "''") + "'"
