"""Transactions that store groups and the results of the operators."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from rollbook.buffer import media_store, schema
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.schema import LAST_ACK_ID, NOW, Row, groups, in_list, payloads, records
from rollbook.buffer.serialization import packed_array_bytes
from rollbook.buffer.storages.database import Database
from rollbook.errors import BufferFull, StorageError
from rollbook.experience import MAX_GROUP_RECORDS, Experience, Group, WrittenGroup, token_count
from rollbook.media import digest, is_media_input
from rollbook.utils.text import sanitize_optional_text, sanitize_text, sanitized_json

MAX_GROUP_BYTES = 256 * 2**20
MAX_GROUP_TOKENS = 2**31 - 1  # A payload stores positions in 32 bits, and they count every record's context.
_MAX_BYTES_PER_TOKEN = 24  # An id, an edge of the mask, a logprob, a version, and a step reward with its position.

# This has one row even if no id exists, so that one round trip reads both.
_CLOCK_AND_EXISTING_IDS = sa.select(NOW, LAST_ACK_ID, groups.c.id).select_from(
    sa.select(sa.literal_column("1")).subquery().outerjoin(groups, in_list(groups.c.id, "ids"))
)


@dataclass(frozen=True)
class GroupInsert:
    """A group to store, with the result of the operators and where it came from, as far as those are known."""

    group: Group
    filter_result: FilterResult | None = None
    evaluation: bool = False
    task_number: int | None = None
    attempt: int | None = None
    source: str | None = None  # The name of the dataset that its task came from.
    explorer: str | None = None  # The `Worker.name` of the explorer that generated it.
    parent_id: str | None = None  # If an operator added the group, the id of the group that it was filtering.
    added_by: str | None = None  # The name of that operator.

    @property
    def dropped_by(self) -> str | None:
        return self.filter_result.group_dropped_by if self.filter_result else None


def put(db: Database, inserts: Sequence[GroupInsert], capacity: int | None = None) -> list[int] | None:
    """Store the groups whose ids are new, and return their primary keys. Return None if they do not fit yet."""
    new: dict[str, GroupInsert] = {}
    for insert in inserts:
        new.setdefault(insert.group.id, insert)
    if capacity is not None or any(media_store.holds_media(insert.group) for insert in inserts):
        db.lock_exclusively()
    rows = db.fetch(_CLOCK_AND_EXISTING_IDS, ids=list(new))
    now, last_ack_id, _ = rows[0]
    for _, _, existing_id in rows:
        new.pop(existing_id, None)
    if not new:
        return []
    if capacity is not None:
        if len(new) > capacity:
            raise BufferFull(f"{len(new)} groups can never fit in a capacity of {capacity}. Put fewer at a time.")
        if count_waiting(db, capacity) + len(new) > capacity:
            return None

    pk_by_id = db.insert_groups([_group_row(insert, now, last_ack_id) for insert in new.values()])
    inserted = sorted((group_pk, new[group_id]) for group_id, group_pk in pk_by_id.items())
    packed = db.pack([(group_pk, media_store.put(db, group_pk, insert.group)) for group_pk, insert in inserted])
    payload_rows = [
        (group_pk, insert.filter_result and insert.filter_result.pack(insert.group.experiences), payload)
        for (group_pk, insert), payload in zip(inserted, packed, strict=True)
    ]
    db.insert_rows(payloads, payload_rows)
    db.insert_rows(records, [row for group_pk, insert in inserted for row in _record_rows(group_pk, insert)])
    return [group_pk for group_pk, _ in inserted]


def put_filter_result(db: Database, group_pk: int, generated: Sequence[Experience], result: FilterResult) -> bool:
    """Store the result of the operators for a stored group.

    Return False if the group has received another result, or a late reward, since it was read.
    """
    db.execute(sa.select(groups.c.seq).where(groups.c.seq == group_pk).with_for_update())
    rewarded = sa.select(sa.func.count(records.c.raw_reward)).where(records.c.group_seq == group_pk)
    if db.execute(rewarded).scalar_one() > sum(record.reward is not None for record in generated):
        return False
    last_ack_id = db.execute(sa.select(LAST_ACK_ID)).scalar_one()
    if_unfiltered = groups.update().where(groups.c.seq == group_pk, groups.c.state == schema.UNFILTERED)
    if not db.execute(if_unfiltered.values(_filtered_group_columns(result, last_ack_id))).rowcount:
        return False
    db.execute(payloads.update().where(payloads.c.group_seq == group_pk).values(verdict=result.pack(generated)))
    rows = [
        {
            "record_id": group_pk * MAX_GROUP_RECORDS + position,
            "reward": record.reward,
            "trainable_tokens": 0 if dropped_by else _count_sampled(record),
            "dropped_by": dropped_by,
            "info": sanitized_json(record.info),
        }
        for position, (record, dropped_by) in enumerate(zip(result.records, result.dropped_by, strict=True))
    ]
    db.execute(records.update().where(records.c.id == sa.bindparam("record_id")), rows)
    return True


def count_groups(db: Database, limit: int, *conditions: sa.ColumnElement[bool]) -> int:
    """Count the groups that meet the conditions. Counting stops at `limit`, so a large backlog does not slow it."""
    matching = sa.select(groups.c.state).where(*conditions).limit(limit).subquery()
    return db.execute(sa.select(sa.func.count()).select_from(matching)).scalar_one()


def count_waiting(db: Database, limit: int) -> int:
    """Count the groups that wait for their first use, leased or not. Only these count toward the capacity."""
    return count_groups(db, limit, groups.c.state.in_((schema.UNFILTERED, schema.READY)), groups.c.use_count == 0)


def check_size(group_id: str, experiences: Sequence[Experience]) -> None:
    """Raise StorageError if a group is too large to store. Shared prefixes, prompts and inputs count only once."""
    total_tokens = sum(map(token_count, experiences))
    if total_tokens > MAX_GROUP_TOKENS:
        raise StorageError(
            f"The records of group {group_id} hold {total_tokens:,} tokens with their contexts, and the limit is "
            f"{MAX_GROUP_TOKENS:,}. Nothing was stored. Use smaller groups or fewer turns."
        )
    inputs = (item for record in experiences for item in record.inputs.items())
    input_sizes = {digest(array) if is_media_input(name) else id(array): array.nbytes for name, array in inputs}
    size = sum(input_sizes.values())
    size += sum(map(_text_bytes, {record.prompt for record in experiences}))
    size += sum(_text_bytes(record.response) + _text_bytes(repr(record.info)) for record in experiences)
    if total_tokens and size + _MAX_BYTES_PER_TOKEN * total_tokens > MAX_GROUP_BYTES:  # Most need no exact count.
        size += packed_array_bytes(experiences)
    if size > MAX_GROUP_BYTES:
        raise StorageError(
            f"Group {group_id} holds {size / 2**20:,.0f} MiB, and the limit is {MAX_GROUP_BYTES // 2**20} MiB. "
            "Nothing was stored. Use smaller groups, records or inputs. `max_pixels` limits the size of an image."
        )


def _text_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


def _count_sampled(record: Experience) -> int:
    return int(np.count_nonzero(record.action_mask))


def _group_row(insert: GroupInsert, now: float, last_ack_id: int) -> Row:
    group = insert.group
    check_size(group.id, group.experiences)
    versions = [record.policy_version for record in group.experiences if record.policy_version is not None]
    row = {
        "id": group.id,
        "state": schema.EVAL if insert.evaluation else schema.UNFILTERED,
        "priority": group.priority,
        "use_count": 0,
        "born": last_ack_id,
        "last_used": last_ack_id if insert.evaluation else 0,
        "policy_version": min(versions, default=None),
        "task_number": insert.task_number,
        "attempt": insert.attempt,
        "created_at": now,
        "source": insert.source,
        "explorer": insert.explorer,
        "parent_id": insert.parent_id,
        "added_by": insert.added_by,
        "written": 1 if isinstance(group, WrittenGroup) else None,
    }
    if insert.filter_result:
        row |= _filtered_group_columns(insert.filter_result, last_ack_id)
    if insert.parent_id is not None and row["state"] == schema.READY:
        row["state"] = schema.ADDED
    return row


def _filtered_group_columns(result: FilterResult, last_ack_id: int) -> Row:
    return {
        "state": schema.DROPPED if result.group_dropped_by else schema.READY,
        "priority": result.priority,
        "last_used": last_ack_id + 1 if result.group_dropped_by else 0,
        "dropped_by": result.group_dropped_by,
        "screened_by": result.signature,
        "tally": json.dumps(result.metric_sums),
    }


def _record_rows(group_pk: int, insert: GroupInsert) -> Iterator[tuple[object, ...]]:
    """Yield a group's rows of the `records` table. Only the first record with a given prompt stores its text."""
    first_with_prompt: dict[str, int] = {}
    result = insert.filter_result
    for position, record in enumerate(insert.group.experiences):
        record_id = group_pk * MAX_GROUP_RECORDS + position
        prompt_of = first_with_prompt.setdefault(record.prompt, record_id)
        filtered = result.records[position] if result else record
        dropped_by = result.dropped_by[position] if result else None
        response_tokens = _count_sampled(record)
        unmasked_tokens = response_tokens if filtered is record else _count_sampled(filtered)
        yield (
            record_id,
            group_pk,
            sanitize_optional_text(record.task_id),
            sanitize_optional_text(record.episode_id),
            record.turn,
            record.policy_version,
            token_count(record) - response_tokens,
            response_tokens,
            record.finish_reason,
            sanitize_optional_text(record.stop_reason),
            record.truncate_status,
            record.reward,
            filtered.reward,
            0 if dropped_by or insert.evaluation else unmasked_tokens,
            dropped_by,
            sanitized_json(filtered.info),
            None if prompt_of == record_id else prompt_of,
            sanitize_text(record.prompt) if prompt_of == record_id else None,
            sanitize_text(record.response),
        )
