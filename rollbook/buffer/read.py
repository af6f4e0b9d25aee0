"""Read stored groups whatever their state, each as generated and as operators left it. Nothing is leased.

Transactions that turn stored rows back into groups.
"""

import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sqlalchemy as sa

from rollbook.buffer import filter_result, media_store
from rollbook.buffer.filter_result import FilterResult
from rollbook.buffer.schema import EVAL, LAST_GROUP_PK, PRUNED, groups, in_list, payloads, records
from rollbook.buffer.serialization import CorruptPayload
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.experience import MAX_GROUP_RECORDS, Experience, Group, construct_unchecked, is_expert_group

_PAYLOADS = (
    sa.select(groups.c.seq, groups.c.id, groups.c.priority, payloads.c.verdict, payloads.c.data)
    .outerjoin(payloads, payloads.c.group_seq == groups.c.seq)
    .where(in_list(groups.c.seq))
)
_TEXTS = sa.select(records.c.group_seq, records.c.id, records.c.prompt_of, records.c.prompt, records.c.response).where(
    in_list(records.c.group_seq)
)


@dataclass
class LoadedBatch:
    """Groups as they were read, in the order asked for, with their places in the tables."""

    groups: list[Group] = field(default_factory=list)
    seqs: list[int] = field(default_factory=list)
    record_ids: list[int] = field(default_factory=list)  # of all groups' records, in order
    damaged: dict[int, str] = field(default_factory=dict)  # seq: what is wrong with a group that was left out


def load_groups(db: Database, seqs: list[int], as_generated: bool = False) -> LoadedBatch:
    """Read groups, with their verdicts applied unless `as_generated` is set."""
    rows = {row[0]: row for row in db.fetch(_PAYLOADS, seqs=seqs)}
    texts = _texts(db, seqs)
    loaded = LoadedBatch()
    media: dict[str, np.ndarray] = {}
    for seq in seqs:
        _, group_id, priority, packed_verdict, data = rows[seq]
        try:
            if data is None:
                raise CorruptPayload("its payload is missing")
            generated = media_store.restore(db, db.unpack(data, texts[seq]), media)
            plain = as_generated or packed_verdict is None
            kept = dict(enumerate(generated)) if plain else filter_result.apply_filter_result(packed_verdict, generated)
        except CorruptPayload as error:
            loaded.damaged[seq] = f"group {group_id} is corrupt: {error}"
            continue
        values = {"id": group_id, "experiences": tuple(kept.values()), "priority": priority}
        loaded.groups.append(construct_unchecked(Group, values))
        loaded.seqs.append(seq)
        loaded.record_ids += [seq * MAX_GROUP_RECORDS + position for position in kept]
    return loaded


def _texts(db: Database, seqs: list[int]) -> dict[int, list[tuple[str, str]]]:
    prompts: dict[int, str] = {}
    texts = defaultdict(list)
    for seq, record_id, holder, prompt, response in sorted(db.fetch(_TEXTS, seqs=seqs)):
        prompts[record_id] = prompts.get(holder, prompt)
        texts[seq].append((prompts[record_id], response))
    return texts


log = logging.getLogger(__name__)

PAGE = 16  # groups in memory at once

_ROWS = (
    sa.select(groups, payloads.c.verdict)
    .outerjoin(payloads, payloads.c.group_seq == groups.c.seq)
    .where(in_list(groups.c.seq))
    .order_by(groups.c.seq)
)
_DROPPED = sa.select(records.c.group_seq, records.c.id, records.c.dropped_by, records.c.reward, records.c.info).where(
    in_list(records.c.group_seq), records.c.dropped_by.is_not(None)
)


@dataclass(frozen=True)
class StoredGroup:
    row: dict[str, Any]  # of `groups`
    group: Group | None = None  # as generated; None if it is pruned or corrupt
    verdict: FilterResult | None = None
    damage: str | None = None

    @property
    def seq(self) -> int:
        return int(self.row["seq"])

    @property
    def evaluation(self) -> bool:
        return bool(self.row["state"] == EVAL)

    @property
    def expert(self) -> bool:
        """An example that was imitated beside the rollouts. No reward or operator sees those."""
        return is_expert_group(self.row["id"])

    @property
    def generated(self) -> Sequence[Experience]:
        return self.group.experiences if self.group else ()

    @property
    def judged(self) -> Sequence[Experience]:
        """Every record as operators left it, dropped or not."""
        return self.verdict.records if self.verdict else self.generated

    @property
    def dropped_by(self) -> list[str | None]:
        """For each record, as the `experiences` view has it."""
        own = self.verdict.dropped_by if self.verdict else [None] * len(self.generated)
        return [reason or self.row["dropped_by"] for reason in own]


def read_stored(db: Database, seqs: list[int]) -> list[StoredGroup]:
    rows = [dict(row) for row in db.execute(_ROWS, {"seqs": seqs}).mappings()]
    loaded = load_groups(db, [row["seq"] for row in rows if row["state"] != PRUNED], as_generated=True)
    generated = dict(zip(loaded.seqs, loaded.groups, strict=True))
    dropped: dict[int, dict[int, Any]] = defaultdict(dict)
    for seq, record_id, *columns in db.execute(_DROPPED, {"seqs": seqs}):
        dropped[seq][record_id % MAX_GROUP_RECORDS] = columns
    found = []
    for row in rows:
        packed, group = row.pop("verdict"), generated.get(row["seq"])
        try:
            own = _verdict(row, group, packed, dropped[row["seq"]]) if group and packed else None
            found.append(StoredGroup(row, group, own, loaded.damaged.get(row["seq"])))
        except CorruptPayload as error:
            found.append(StoredGroup(row, damage=f"group {row['id']} is corrupt: {error}"))
    return found


def pages(storage: Storage, seqs: Iterable[int] | None = None) -> Iterator[list[StoredGroup]]:
    """The groups with these seqs, or all that are stored by now, a few at a time. A corrupt one is reported."""
    remaining = iter(range(1, storage.read(last_group_pk) + 1) if seqs is None else seqs)
    while wanted := list(itertools.islice(remaining, PAGE)):
        page = storage.read(read_stored, wanted)
        for stored in page:
            if stored.damage:
                log.warning("The %s. It is left out.", stored.damage)
        yield page


def matching_records(storage: Storage, condition: str) -> Iterator[tuple[int, set[int]]]:
    """In order, each group's seq and the positions of its records that meet a condition on `experiences`."""
    storage.check_condition(condition)
    with storage.query(f"SELECT id FROM experiences WHERE ({condition}\n) ORDER BY id") as (_, rows):
        places = (divmod(record_id, MAX_GROUP_RECORDS) for (record_id,) in rows)
        for seq, own in itertools.groupby(places, key=lambda place: place[0]):
            yield seq, {position for _, position in own}


def last_group_pk(db: Database) -> int:
    return db.execute(LAST_GROUP_PK).scalar() or 0


def _verdict(row: dict[str, Any], group: Group, packed: bytes, dropped: dict[int, Any]) -> FilterResult:
    """A packed verdict says nothing more of a dropped record, so its reason, reward and info come from `records`."""
    judged = dict(enumerate(group.experiences)) | filter_result.apply_filter_result(packed, group.experiences)
    reasons: list[str | None] = [None] * len(judged)
    for position, (reason, reward, info) in dropped.items():
        reasons[position] = reason
        judged[position] = judged[position].replace(reward=reward, info=json.loads(info))
    whole = row["dropped_by"] if all(reasons) else None
    tally = json.loads(row["tally"] or "{}")
    return FilterResult(list(judged.values()), reasons, whole, row["priority"], tally, row["screened_by"])
