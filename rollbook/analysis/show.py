"""One group, episode by episode and turn by turn, with what became of each record."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from rollbook.analysis.status import state_name
from rollbook.buffer import read
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.schema import acks, groups, uses
from rollbook.buffer.serialization import mask_to_edges
from rollbook.buffer.storages.database import Database
from rollbook.data.chat_formats import tool_calls_of
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS, episode_positions, episode_reward
from rollbook.utils.text import sanitize_text

Message = dict[str, str]


@dataclass(frozen=True)
class GroupHistory:
    """A group, and for each of its positions the steps that used it, with its advantage in each."""

    stored: StoredGroup
    uses: dict[int, list[dict[str, Any]]]


def find(db: Database, group_id: str) -> GroupHistory:
    group_id = sanitize_text(group_id)
    seq = db.execute(sa.select(groups.c.seq).where(groups.c.id == group_id)).scalar()
    if seq is None:
        alike = sa.select(groups.c.id).where(groups.c.id.startswith(group_id, autoescape=True)).limit(3)
        newest = sa.select(groups.c.id).order_by(groups.c.seq.desc()).limit(3)
        others = db.execute(alike).scalars().all() or db.execute(newest).scalars().all()
        hint = f"Groups have ids such as {', '.join(others)}." if others else "The buffer is empty."
        raise RollbookError(f"There is no group '{group_id}'. {hint}")
    [stored] = read.read_stored(db, [seq])
    if not stored.group:
        cause = stored.damage or f"group {group_id} was pruned by retention (buffer.keep_steps)"
        raise RollbookError(f"The {cause}.")
    first = seq * MAX_GROUP_RECORDS
    query = (
        sa.select(uses.c.record_id, acks.c.step, uses.c.advantage)
        .join(acks, acks.c.id == uses.c.ack)
        .where(uses.c.record_id.between(first, first + MAX_GROUP_RECORDS - 1))
        .order_by(uses.c.ack)
    )
    last = stored.row["last_used"]  # the log has no index by record, but a group's own row brackets its uses
    earliest = last if stored.row["use_count"] <= 1 else stored.row["born"]
    used = defaultdict(list)
    for record_id, step, advantage in db.execute(query.where(uses.c.ack.between(earliest, last))):
        used[record_id - first].append({"step": step, "advantage": advantage})
    return GroupHistory(stored, dict(used))


def describe(told: GroupHistory) -> dict[str, Any]:
    """Plain data for `show` and the viewer. A turn's `position` is its record's in the group."""
    stored, row = told.stored, told.stored.row
    reasons = stored.dropped_by
    return {
        "id": row["id"],
        "task_id": stored.generated[0].task_id,
        "state": state_name(row["state"], row["use_count"]),
        "dropped_by": row["dropped_by"],
        "steps": sorted({use["step"] for own in told.uses.values() for use in own} - {None}),
        "episodes": [
            {
                "id": stored.generated[positions[0]].episode_id or f"{row['id']}/{positions[0]}",
                "raw_reward": episode_reward(stored.generated[position] for position in positions),
                "reward": episode_reward(stored.judged[position] for position in positions),
                "turns": [_turn(told, position, reasons[position]) for position in positions],
            }
            for positions in episode_positions(stored.generated)
        ],
    }


def _turn(told: GroupHistory, position: int, dropped_by: str | None) -> dict[str, Any]:
    generated, judged = told.stored.generated[position], told.stored.judged[position]
    trains = not told.stored.evaluation and (not dropped_by or position in told.uses)
    flips = [*mask_to_edges(judged.action_mask).tolist(), len(judged.tokens)] if trains else []
    calls = tool_calls_of(judged)
    plain = ("turn", "prompt", "response", "finish_reason", "stop_reason", "truncate_status", "policy_version")
    return {
        **{name: getattr(generated, name) for name in plain},
        "position": position,
        "sampled": int(np.count_nonzero(generated.action_mask)),
        "spans": list(zip(flips[::2], flips[1::2], strict=False)),  # of the tokens that train; the end is left out
        "dropped_by": dropped_by,
        "uses": told.uses.get(position, []),
        "inputs": {name: f"{array.dtype}{list(array.shape)}" for name, array in generated.inputs.items()},
        "tool_calls": calls,
        "info": {key: value for key, value in judged.info.items() if key != "tool_calls" or not calls},
    }
