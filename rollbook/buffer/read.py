"""Turn stored rows back into groups. Nothing here takes a lease.

`load_groups` serves training. `read_stored` and `pages` serve inspection and export: they read a group in any state,
both as it was generated and as the operators left it.
"""

import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import sqlalchemy as sa

from rollbook.buffer import late_rewards, media_store
from rollbook.buffer.filter_result import FilterResult, apply_filter_result
from rollbook.buffer.schema import EVAL, LAST_GROUP_PK, PRUNED, Row, groups, in_list, payloads, records
from rollbook.buffer.serialization import CorruptPayload
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.experience import MAX_GROUP_RECORDS, Experience, Group, WrittenGroup, construct_unchecked

log = logging.getLogger(__name__)

PAGE_SIZE = 16  # The number of groups that `pages` holds in memory at once.

_GROUPS = (
    sa.select().outerjoin_from(groups, payloads, payloads.c.group_seq == groups.c.seq).where(in_list(groups.c.seq))
)
_PAYLOADS = _GROUPS.add_columns(
    groups.c.seq, groups.c.id, groups.c.priority, groups.c.written, payloads.c.verdict, payloads.c.data
)
_GROUP_ROWS = _GROUPS.add_columns(groups, payloads.c.verdict).order_by(groups.c.seq)
_RECORDS = sa.select(records.c.group_seq, records.c.id).where(in_list(records.c.group_seq))
_TEXTS = _RECORDS.add_columns(records.c.prompt_of, records.c.prompt, records.c.response)
_DROPPED_RECORDS = _RECORDS.add_columns(records.c.dropped_by, records.c.reward, records.c.info).where(
    records.c.dropped_by.is_not(None)
)


@dataclass
class LoadedBatch:
    """Groups that were read from the buffer, in the requested order, with their primary keys."""

    groups: list[Group] = field(default_factory=list)
    group_pks: list[int] = field(default_factory=list)
    record_ids: list[int] = field(default_factory=list)  # The primary keys of all the groups' records, in order.
    corrupt: dict[int, str] = field(default_factory=dict)  # A message for each corrupt group, which `groups` omits.


@dataclass(frozen=True)
class StoredGroup:
    """A group in any state, with its row in the `groups` table and the result of the operators."""

    row: Row
    group: Group | None = None  # The group as generated, or None if it is pruned or corrupt.
    filter_result: FilterResult | None = None
    corruption: str | None = None  # A message, if the group is corrupt.

    @property
    def group_pk(self) -> int:
        return self.row["seq"]

    @property
    def evaluation(self) -> bool:
        return self.row["state"] == EVAL

    @property
    def written(self) -> bool:
        """Whether the group is a `WrittenGroup`. No reward or operator runs on those."""
        return bool(self.row["written"])

    @property
    def expert(self) -> bool:
        """Whether the group is an example from `trainer.expert`."""
        return self.written and self.row["added_by"] is None

    @property
    def generated(self) -> Sequence[Experience]:
        return self.group.experiences if self.group else ()

    @property
    def filtered(self) -> Sequence[Experience]:
        """All the group's records, including the dropped ones, with the operators' changes applied."""
        return self.filter_result.records if self.filter_result else self.generated

    @property
    def dropped_by(self) -> list[str | None]:
        """The reason why each record, or else its whole group, was dropped. It is None for a record that was kept."""
        reasons = self.filter_result.dropped_by if self.filter_result else [None] * len(self.generated)
        return [reason or self.row["dropped_by"] for reason in reasons]


def load_groups(db: Database, group_pks: list[int], as_generated: bool = False) -> LoadedBatch:
    """Read groups by primary key. The operators' drops and changes are applied, unless `as_generated` is set."""
    rows = {row[0]: row for row in db.fetch(_PAYLOADS, seqs=group_pks)}
    texts = _read_texts(db, group_pks)
    rewards = late_rewards.of_groups(db, group_pks)
    batch = LoadedBatch()
    media_cache: dict[str, np.ndarray] = {}
    for group_pk in group_pks:
        _, group_id, priority, written, packed_result, payload = rows[group_pk]
        try:
            if payload is None:
                raise CorruptPayload("its payload is missing")
            generated = media_store.restore(db, db.unpack(payload, texts[group_pk]), media_cache)
            generated = late_rewards.apply(rewards[group_pk], group_id, generated)
            is_unfiltered = as_generated or packed_result is None
            kept = dict(enumerate(generated)) if is_unfiltered else apply_filter_result(packed_result, generated)
        except CorruptPayload as error:
            batch.corrupt[group_pk] = f"group {group_id} is corrupt: {error}"
            continue
        values = {"id": group_id, "experiences": tuple(kept.values()), "priority": priority}
        batch.groups.append(construct_unchecked(WrittenGroup if written else Group, values))
        batch.group_pks.append(group_pk)
        batch.record_ids += [group_pk * MAX_GROUP_RECORDS + position for position in kept]
    return batch


def read_stored(db: Database, group_pks: list[int]) -> list[StoredGroup]:
    """Read the groups with these primary keys in storage order, including pruned and corrupt ones."""
    rows = [dict(row) for row in db.execute(_GROUP_ROWS, {"seqs": group_pks}).mappings()]
    batch = load_groups(db, [row["seq"] for row in rows if row["state"] != PRUNED], as_generated=True)
    generated = dict(zip(batch.group_pks, batch.groups, strict=True))
    dropped_records = defaultdict(list)
    for record_row in db.execute(_DROPPED_RECORDS, {"seqs": group_pks}).mappings():
        dropped_records[record_row["group_seq"]].append(record_row)
    stored = []
    for row in rows:
        packed = row.pop("verdict")
        group = generated.get(row["seq"])
        try:
            result = None
            if group and packed is not None:
                result = _unpack_filter_result(row, group, packed, dropped_records[row["seq"]])
            stored.append(StoredGroup(row, group, result, batch.corrupt.get(row["seq"])))
        except CorruptPayload as error:
            stored.append(StoredGroup(row, corruption=f"group {row['id']} is corrupt: {error}"))
    return stored


def pages(storage: Storage, group_pks: Iterable[int] | None = None) -> Iterator[list[StoredGroup]]:
    """Yield these groups, or all that are stored so far, a few at a time. Log a warning for each corrupt group."""
    remaining = iter(range(1, storage.read(last_group_pk) + 1) if group_pks is None else group_pks)
    while page_pks := list(itertools.islice(remaining, PAGE_SIZE)):
        page = storage.read(read_stored, page_pks)
        for stored in page:
            if stored.corruption:
                log.warning("The %s. It is left out.", stored.corruption)
        yield page


def matching_records(storage: Storage, condition: str) -> Iterator[tuple[int, set[int]]]:
    """Find the records that meet an SQL condition. Yield each group's primary key and its matching positions."""
    storage.check_condition(condition)
    with storage.query(f"SELECT id FROM experiences WHERE ({condition}\n) ORDER BY id") as (_, rows):
        locations = (divmod(record_id, MAX_GROUP_RECORDS) for (record_id,) in rows)
        for group_pk, in_group in itertools.groupby(locations, key=lambda location: location[0]):
            yield group_pk, {position for _, position in in_group}


def last_group_pk(db: Database) -> int:
    return db.execute(LAST_GROUP_PK).scalar() or 0


def _read_texts(db: Database, group_pks: list[int]) -> dict[int, list[tuple[str, str]]]:
    """Return the prompt and response of every record, by group."""
    prompts: dict[int, str] = {}
    texts = defaultdict(list)
    for group_pk, record_id, prompt_of, prompt, response in sorted(db.fetch(_TEXTS, seqs=group_pks)):
        prompts[record_id] = prompts.get(prompt_of, prompt)
        texts[group_pk].append((prompts[record_id], response))
    return texts


def _unpack_filter_result(row: Row, group: Group, packed: bytes, dropped: list[sa.RowMapping]) -> FilterResult:
    """Rebuild a `FilterResult`. A dropped record's reason, reward and info are stored only in the `records` table."""
    filtered = dict(enumerate(group.experiences)) | apply_filter_result(packed, group.experiences)
    reasons: list[str | None] = [None] * len(filtered)
    for record_row in dropped:
        position = record_row["id"] % MAX_GROUP_RECORDS
        reasons[position] = record_row["dropped_by"]
        filtered[position] = filtered[position].replace(
            reward=record_row["reward"], info=json.loads(record_row["info"])
        )
    group_dropped_by = row["dropped_by"] if all(reasons) else None
    sums = json.loads(row["tally"] or "{}")
    return FilterResult(list(filtered.values()), reasons, group_dropped_by, row["priority"], sums, row["screened_by"])
