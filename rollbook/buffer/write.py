"""Transactions that store groups and verdicts."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from rollbook.buffer import media_store
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.schema import (
    DROPPED,
    EVAL,
    LAST_ACK_ID,
    NOW,
    READY,
    UNFILTERED,
    groups,
    in_list,
    payloads,
    records,
)
from rollbook.buffer.serialization import packed_array_bytes
from rollbook.buffer.storages.database import Database
from rollbook.errors import BufferFull, StorageError
from rollbook.experience import MAX_GROUP_RECORDS, Experience, Group
from rollbook.media import digest, is_media_input
from rollbook.utils.text import sanitize_optional_text, sanitize_text, sanitized_json

MAX_GROUP_BYTES = 256 * 2**20
MAX_GROUP_TOKENS = 2**31 - 1  # A payload stores positions in 32 bits, and they count every record's context.
_MAX_BYTES_PER_TOKEN = 24  # An id, a flip of the mask, a logprob, a version, and a step reward with its position.

_KNOWN = sa.select(groups.c.id).where(in_list(groups.c.id, "ids"))
_TIME = sa.select(NOW, LAST_ACK_ID)


@dataclass(frozen=True)
class GroupInsert:
    """A group on its way into the buffer, with what is known about it."""

    group: Group
    verdict: FilterResult | None = None
    evaluation: bool = False
    task_number: int | None = None
    attempt: int | None = None

    @property
    def dropped_by(self) -> str | None:
        return self.verdict.group_dropped_by if self.verdict else None


def put(db: Database, entries: Sequence[GroupInsert], capacity: int | None = None) -> list[int] | None:
    """Store the groups whose ids are new, and return their seqs. None means that they do not fit yet."""
    by_id: dict[str, GroupInsert] = {}
    for entry in entries:
        by_id.setdefault(entry.group.id, entry)
    if capacity is not None or any(media_store.holds_media(entry.group) for entry in entries):
        db.serialize()
    for (known,) in db.fetch(_KNOWN, ids=list(by_id)):
        del by_id[known]
    if not by_id:
        return []
    if capacity is not None:
        if len(by_id) > capacity:
            raise BufferFull(f"{len(by_id)} groups can never fit in a capacity of {capacity}. Put fewer at a time.")
        if count_waiting(db, capacity) + len(by_id) > capacity:
            return None

    [(now, clock)] = db.fetch(_TIME)
    seqs = db.insert_groups([_group_row(entry, now, clock) for entry in by_id.values()])
    stored = sorted((seq, by_id[group_id]) for group_id, seq in seqs.items())
    packed = db.pack([(seq, media_store.put(db, seq, entry.group)) for seq, entry in stored])
    rows = [
        (seq, entry.verdict and entry.verdict.pack(entry.group.experiences), data)
        for (seq, entry), data in zip(stored, packed, strict=True)
    ]
    db.insert_rows(payloads, rows)
    db.insert_rows(records, [row for seq, entry in stored for row in _record_rows(seq, entry)])
    return [seq for seq, _ in stored]


def put_filter_result(db: Database, seq: int, generated: Sequence[Experience], verdict: FilterResult) -> None:
    """Give a stored group its verdict, unless it has got one since it was read."""
    columns = _verdict_columns(verdict, db.execute(sa.select(LAST_ACK_ID)).scalar_one())
    if not db.execute(
        groups.update().where(groups.c.seq == seq, groups.c.state == UNFILTERED).values(columns)
    ).rowcount:
        return
    db.execute(payloads.update().where(payloads.c.group_seq == seq).values(verdict=verdict.pack(generated)))
    names = ("record", "reward", "trainable_tokens", "dropped_by", "info")
    rows = [
        dict(zip(names, (seq * MAX_GROUP_RECORDS + position, *_judged_columns(*judged)), strict=True))
        for position, judged in enumerate(zip(verdict.records, verdict.dropped_by, strict=True))
    ]
    db.execute(records.update().where(records.c.id == sa.bindparam("record")), rows)


def count_groups(db: Database, limit: int, *conditions: sa.ColumnElement[bool]) -> int:
    """How many groups meet the conditions. Counting stops at `limit`, so a backlog costs nothing."""
    found = sa.select(groups.c.state).where(*conditions).limit(limit).subquery()
    return int(db.execute(sa.select(sa.func.count()).select_from(found)).scalar_one())


def count_waiting(db: Database, limit: int) -> int:
    """How many groups wait for their first use, leased ones included. These are what fills the capacity."""
    return count_groups(db, limit, groups.c.state.in_((UNFILTERED, READY)), groups.c.use_count == 0)


def check_size(group_id: str, experiences: Sequence[Experience]) -> None:
    """Refuse a group that is too large to store. Shared prefixes, prompts and inputs count once, as they are stored."""
    token_count = sum(len(vars(record)["tokens"]) for record in experiences)
    if token_count > MAX_GROUP_TOKENS:
        raise StorageError(
            f"The records of group {group_id} hold {token_count:,} tokens with their contexts, and the limit is "
            f"{MAX_GROUP_TOKENS:,}. Nothing was stored. Use smaller groups or fewer turns."
        )
    named = (item for record in experiences for item in record.inputs.items())
    size = sum({digest(array) if is_media_input(name) else id(array): array.nbytes for name, array in named}.values())
    size += sum(map(_text_bytes, {record.prompt for record in experiences}))
    size += sum(_text_bytes(record.response) + _text_bytes(repr(record.info)) for record in experiences)
    if token_count and size + _MAX_BYTES_PER_TOKEN * token_count > MAX_GROUP_BYTES:  # Most groups need no exact count.
        size += packed_array_bytes(experiences)
    if size > MAX_GROUP_BYTES:
        raise StorageError(
            f"Group {group_id} holds {size / 2**20:,.0f} MiB, and the limit is {MAX_GROUP_BYTES // 2**20} MiB. "
            "Nothing was stored. Use smaller groups, records or inputs; `max_pixels` bounds a picture."
        )


def _text_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


def _group_row(entry: GroupInsert, now: float, clock: int) -> dict[str, Any]:
    check_size(entry.group.id, entry.group.experiences)
    versions = [each.policy_version for each in entry.group.experiences if each.policy_version is not None]
    row = {
        "id": entry.group.id,
        "state": EVAL if entry.evaluation else UNFILTERED,
        "priority": entry.group.priority,
        "use_count": 0,
        "born": clock,
        "last_used": clock if entry.evaluation else 0,
        "policy_version": min(versions, default=None),
        "dropped_by": None,
        "screened_by": None,
        "tally": None,
        "task_number": entry.task_number,
        "attempt": entry.attempt,
        "created_at": now,
    }
    return row | _verdict_columns(entry.verdict, clock) if entry.verdict else row


def _verdict_columns(verdict: FilterResult, clock: int) -> dict[str, Any]:
    return {
        "state": DROPPED if verdict.group_dropped_by else READY,
        "priority": verdict.priority,
        "last_used": clock + 1 if verdict.group_dropped_by else 0,
        "dropped_by": verdict.group_dropped_by,
        "screened_by": verdict.signature,
        "tally": json.dumps(verdict.tally),
    }


def _judged_columns(record: Experience, dropped_by: str | None, trains: bool = True) -> tuple[Any, ...]:
    trainable = int(np.count_nonzero(record.action_mask)) if trains and not dropped_by else 0
    return record.reward, trainable, dropped_by, sanitized_json(record.info)


def _record_rows(seq: int, entry: GroupInsert) -> Iterator[tuple[Any, ...]]:
    holders: dict[str, int] = {}
    verdict = entry.verdict
    for position, record in enumerate(entry.group.experiences):
        record_id = seq * MAX_GROUP_RECORDS + position
        holder = holders.setdefault(record.prompt, record_id)
        sampled = int(np.count_nonzero(record.action_mask))
        judged = (verdict.records[position], verdict.dropped_by[position]) if verdict else (record, None)
        yield (
            record_id,
            seq,
            sanitize_optional_text(record.task_id),
            sanitize_optional_text(record.episode_id),
            record.turn,
            record.policy_version,
            len(record.tokens) - sampled,
            sampled,
            record.finish_reason,
            sanitize_optional_text(record.stop_reason),
            record.truncate_status,
            record.reward,
            *_judged_columns(*judged, trains=not entry.evaluation),
            *((None, sanitize_text(record.prompt)) if holder == record_id else (holder, None)),
            sanitize_text(record.response),
        )
