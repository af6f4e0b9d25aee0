"""Read stored groups whatever their state, each as generated and as operators left it. Nothing is leased."""

import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from rollbook.buffer import reading, verdict
from rollbook.buffer.expressions import LAST_SEQ, among
from rollbook.buffer.packing import Damaged
from rollbook.buffer.schema import EVAL, PRUNED, groups, payloads, records
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.buffer.verdict import Verdict
from rollbook.experience import EXPERT, MAX_GROUP_RECORDS, Experience, Group

log = logging.getLogger(__name__)

PAGE = 16  # groups in memory at once

_ROWS = (
    sa.select(groups, payloads.c.verdict)
    .outerjoin(payloads, payloads.c.group_seq == groups.c.seq)
    .where(among(groups.c.seq))
    .order_by(groups.c.seq)
)
_DROPPED = sa.select(records.c.group_seq, records.c.id, records.c.dropped_by, records.c.reward, records.c.info).where(
    among(records.c.group_seq), records.c.dropped_by.is_not(None)
)


@dataclass(frozen=True)
class Stored:
    row: dict[str, Any]  # of `groups`
    group: Group | None = None  # as generated; None if it is pruned or corrupt
    verdict: Verdict | None = None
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
        return bool(self.row["id"].startswith(f"{EXPERT}:"))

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


def read(db: Database, seqs: list[int]) -> list[Stored]:
    rows = [dict(row) for row in db.execute(_ROWS, {"seqs": seqs}).mappings()]
    loaded = reading.load(db, [row["seq"] for row in rows if row["state"] != PRUNED], as_generated=True)
    generated = dict(zip(loaded.seqs, loaded.groups, strict=True))
    dropped: dict[int, dict[int, Any]] = defaultdict(dict)
    for seq, record_id, *columns in db.execute(_DROPPED, {"seqs": seqs}):
        dropped[seq][record_id % MAX_GROUP_RECORDS] = columns
    found = []
    for row in rows:
        packed, group = row.pop("verdict"), generated.get(row["seq"])
        try:
            own = _verdict(row, group, packed, dropped[row["seq"]]) if group and packed else None
            found.append(Stored(row, group, own, loaded.damaged.get(row["seq"])))
        except Damaged as error:
            found.append(Stored(row, damage=f"group {row['id']} is corrupt: {error}"))
    return found


def pages(storage: Storage, seqs: Iterable[int] | None = None) -> Iterator[list[Stored]]:
    """The groups with these seqs, or all that are stored by now, a few at a time. A corrupt one is reported."""
    remaining = iter(range(1, storage.read(last_seq) + 1) if seqs is None else seqs)
    while wanted := list(itertools.islice(remaining, PAGE)):
        page = storage.read(read, wanted)
        for stored in page:
            if stored.damage:
                log.warning("The %s. It is left out.", stored.damage)
        yield page


def matching(storage: Storage, condition: str) -> Iterator[tuple[int, set[int]]]:
    """In order, each group's seq and the positions of its records that meet a condition on `experiences`."""
    storage.check_condition(condition)
    with storage.query(f"SELECT id FROM experiences WHERE ({condition}\n) ORDER BY id") as (_, rows):
        places = (divmod(record_id, MAX_GROUP_RECORDS) for (record_id,) in rows)
        for seq, own in itertools.groupby(places, key=lambda place: place[0]):
            yield seq, {position for _, position in own}


def last_seq(db: Database) -> int:
    return db.execute(LAST_SEQ).scalar() or 0


def _verdict(row: dict[str, Any], group: Group, packed: bytes, dropped: dict[int, Any]) -> Verdict:
    """A packed verdict says nothing more of a dropped record, so its reason, reward and info come from `records`."""
    judged = dict(enumerate(group.experiences)) | verdict.apply(packed, group.experiences)
    reasons: list[str | None] = [None] * len(judged)
    for position, (reason, reward, info) in dropped.items():
        reasons[position] = reason
        judged[position] = judged[position].replace(reward=reward, info=json.loads(info))
    whole = row["dropped_by"] if all(reasons) else None
    tally = json.loads(row["tally"] or "{}")
    return Verdict(list(judged.values()), reasons, whole, row["priority"], tally, row["screened_by"])
