"""Transactions that turn stored rows back into groups."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import sqlalchemy as sa

from rollbook.buffer import media_store, verdict
from rollbook.buffer.expressions import among
from rollbook.buffer.packing import Damaged
from rollbook.buffer.schema import groups, payloads, records
from rollbook.buffer.storages.database import Database
from rollbook.experience import MAX_GROUP_RECORDS, Group, trusted

_PAYLOADS = (
    sa.select(groups.c.seq, groups.c.id, groups.c.priority, payloads.c.verdict, payloads.c.data)
    .outerjoin(payloads, payloads.c.group_seq == groups.c.seq)
    .where(among(groups.c.seq))
)
_TEXTS = sa.select(records.c.group_seq, records.c.id, records.c.prompt_of, records.c.prompt, records.c.response).where(
    among(records.c.group_seq)
)


@dataclass
class Loaded:
    """Groups as they were read, in the order asked for, with their places in the tables."""

    groups: list[Group] = field(default_factory=list)
    seqs: list[int] = field(default_factory=list)
    record_ids: list[int] = field(default_factory=list)  # of all groups' records, in order
    damaged: dict[int, str] = field(default_factory=dict)  # seq: what is wrong with a group that was left out


def load(db: Database, seqs: list[int], as_generated: bool = False) -> Loaded:
    """Read groups, with their verdicts applied unless `as_generated` is set."""
    rows = {row[0]: row for row in db.fetch(_PAYLOADS, seqs=seqs)}
    texts = _texts(db, seqs)
    loaded = Loaded()
    media: dict[str, np.ndarray] = {}
    for seq in seqs:
        _, group_id, priority, packed_verdict, data = rows[seq]
        try:
            if data is None:
                raise Damaged("its payload is missing")
            generated = media_store.restore(db, db.unpack(data, texts[seq]), media)
            plain = as_generated or packed_verdict is None
            kept = dict(enumerate(generated)) if plain else verdict.apply(packed_verdict, generated)
        except Damaged as error:
            loaded.damaged[seq] = f"group {group_id} is corrupt: {error}"
            continue
        values = {"id": group_id, "experiences": tuple(kept.values()), "priority": priority}
        loaded.groups.append(trusted(Group, values))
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
