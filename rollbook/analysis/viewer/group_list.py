"""Lists of groups, newest first. A search looks for a moment and then says where to go on, so it answers soon."""

import re
import time
from typing import Any

import sqlalchemy as sa

from rollbook.analysis.status import state_name
from rollbook.buffer import read
from rollbook.buffer.schema import PRUNED, groups, in_list, records
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.buffer.storages.sandboxed_sql import sandboxed_queries
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS
from rollbook.utils.text import sanitize_text

PAGE = 40
SEARCH_SECONDS = 0.3
WINDOW_SECONDS = 5.0
WINDOWS = (64, 2048)  # groups that one statement searches: at first, and at most
REPLIES = 16  # of each group on a task's page
KINDS = {
    **{name: f"status = '{name}'" for name in ("ready", "leased", "trained", "dropped")},
    "eval": "split = 'eval'",
    "cut_off": "truncate_status IS NOT NULL",
    "failed": "finish_reason IN ('error', 'abort')",
}

Found = tuple[list[int], int]  # seqs, and the `before` that continues the list; 0 at its end

_STORED = sa.select(groups.c.seq).where(groups.c.state + 0 != PRUNED).order_by(groups.c.seq.desc()).limit(PAGE)


def condition(kind: str, text: str, where: str) -> str:
    """What one record of a listed group must meet."""
    if kind and kind not in KINDS:
        raise RollbookError(f"The kinds of record are: {', '.join(KINDS)}.")
    pattern = _literal("%" + re.sub(r"[%_!]", r"!\g<0>", text) + "%")
    searched = ("group_id", "prompt", "response")
    holds = " OR ".join(f"lower({name}) LIKE lower({pattern}) ESCAPE '!'" for name in searched)
    return " AND ".join(f"({part}\n)" for part in (KINDS.get(kind), text and holds, where.strip()) if part)


def search(storage: Storage, wanted: str, before: int) -> Found:
    before = before or storage.read(read.last_group_pk) + 1
    if not wanted:
        return _page(storage.read(_newest, before))
    seqs: list[int] = []
    width, deadline = WINDOWS[0], time.monotonic() + SEARCH_SECONDS
    with sandboxed_queries(storage, WINDOW_SECONDS, 0) as select:
        while before > 1 and len(seqs) < PAGE and (width == WINDOWS[0] or time.monotonic() < deadline):
            low = max(1, before - width)
            window = f"id >= {low * MAX_GROUP_RECORDS} AND id < {before * MAX_GROUP_RECORDS}"
            inside = f"(SELECT * FROM experiences WHERE {window}) AS experiences"
            query = f"SELECT DISTINCT id / {MAX_GROUP_RECORDS} FROM {inside} WHERE {wanted} ORDER BY 1 DESC"
            seqs += [seq for (seq,) in select(query, PAGE - len(seqs))[1]]
            before, width = low, min(2 * width, WINDOWS[1])
    if len(seqs) < PAGE and before > 1:  # time ran out
        return seqs, before
    return _page(seqs)


def of_task(storage: Storage, task_id: str, before: int) -> Found:
    """A run names each group after its task, so no record need be searched. Other buffers name theirs as they like."""
    task_id = sanitize_text(task_id)
    if named := storage.read(_named_after, task_id):
        return _page([seq for seq in named if not before or seq < before][:PAGE])
    return search(storage, f"task_id = {_literal(task_id)}", before)


def summaries(db: Database, seqs: list[int]) -> list[dict[str, Any]]:
    first, of_group = records.alias(), records.c.group_seq
    figures = (
        sa.select(
            of_group,
            sa.func.count().label("records"),
            sa.func.count(records.c.truncate_status).label("cut_off"),
            sa.func.avg(records.c.reward).label("reward"),
            sa.func.min(records.c.reward).label("least"),
            sa.func.max(records.c.reward).label("most"),
        )
        .where(in_list(of_group))
        .group_by(of_group)
        .subquery()
    )
    own = (groups.c[name] for name in ("id", "state", "use_count", "dropped_by", "policy_version"))
    query = (
        sa.select(*own, figures, first.c.task_id, sa.func.substr(first.c.prompt, 1, 300).label("prompt"))
        .join_from(figures, groups, groups.c.seq == figures.c.group_seq)
        .join(first, first.c.id == groups.c.seq * MAX_GROUP_RECORDS)
        .order_by(groups.c.seq.desc())
    )
    rows = db.execute(query, {"seqs": seqs}).mappings()
    return [{**row, "state": state_name(row["state"], row["use_count"])} for row in rows]


def with_replies(db: Database, seqs: list[int], task_id: str) -> list[dict[str, Any]]:
    own = (records.c[name] for name in ("turn", "reward", "finish_reason", "stop_reason", "truncate_status"))
    query = sa.select(*own, records.c.response_tokens, sa.func.substr(records.c.response, 1, 600).label("response"))
    query = query.where(records.c.task_id == sanitize_text(task_id)).order_by(records.c.id).limit(REPLIES)

    def replies(seq: int) -> list[dict[str, Any]]:
        inside = records.c.id.between(seq * MAX_GROUP_RECORDS, (seq + 1) * MAX_GROUP_RECORDS - 1)
        return [dict(row) for row in db.execute(query.where(inside)).mappings()]

    return [group | {"replies": replies(group["group_seq"])} for group in summaries(db, seqs)]


def _newest(db: Database, before: int) -> list[int]:
    return list(db.execute(_STORED.where(groups.c.seq < before)).scalars())


def _named_after(db: Database, task_id: str) -> list[int]:
    start = sa.func.substr(groups.c.id, 1, len(task_id) + 1)
    named = sa.select(groups.c.seq).where(start.in_((f"{task_id}:", f"{task_id}@")), groups.c.state + 0 != PRUNED)
    return sorted(db.execute(named).scalars(), reverse=True)


def _page(seqs: list[int]) -> Found:
    return seqs, seqs[-1] if len(seqs) == PAGE else 0


def _literal(text: str) -> str:
    return "'" + sanitize_text(text).replace("'", "''") + "'"
