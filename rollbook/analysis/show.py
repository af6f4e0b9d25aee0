"""`rollbook show`: describes one group by episode and turn, with how each record was filtered and trained on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa

from rollbook.analysis.drop_reasons import explain_drop
from rollbook.analysis.status import state_name
from rollbook.buffer import read
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.schema import Row, acks, groups, task_failures, task_rows, uses
from rollbook.buffer.serialization import mask_to_edges
from rollbook.buffer.storages.database import Database
from rollbook.data.chat_formats import stored_tool_calls
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS, episode_positions, episode_reward
from rollbook.utils.text import sanitize_text

LISTED_FAILURES = 20


@dataclass(frozen=True)
class GroupHistory:
    stored: StoredGroup
    uses: dict[int, list[dict[str, Any]]]  # for each record's position, the `step` and `advantage` of each use
    answer: str | None = None  # the task's reference answer
    failures: Sequence[Row] = ()


def read_group_history(db: Database, group_id: str) -> GroupHistory:
    """Read a group and its entries in the training log. The error for an unknown id suggests ids that exist."""
    group_id = sanitize_text(group_id)
    group_pk = db.execute(sa.select(groups.c.seq).where(groups.c.id == group_id)).scalar()
    failures = read_failures(db, task_failures.c.group_id == group_id)
    if group_pk is None and failures:
        return GroupHistory(StoredGroup({"id": group_id}), {}, None, failures)
    if group_pk is None:
        similar = sa.select(groups.c.id).where(groups.c.id.startswith(group_id, autoescape=True)).limit(3)
        newest = sa.select(groups.c.id).order_by(groups.c.seq.desc()).limit(3)
        other_ids = db.execute(similar).scalars().all() or db.execute(newest).scalars().all()
        hint = f"Groups have ids such as {', '.join(other_ids)}." if other_ids else "The buffer is empty."
        raise RollbookError(f"There is no group '{group_id}'. {hint}")
    [stored] = read.read_stored(db, [group_pk])
    if not stored.group and failures and not stored.corruption:
        return GroupHistory(stored, {}, None, failures)
    if not stored.group:
        cause = stored.corruption or f"group {group_id} was pruned by retention (buffer.keep_steps)"
        raise RollbookError(f"The {cause}.")
    first_record_id = group_pk * MAX_GROUP_RECORDS
    # The log has no index by record, so the search is limited to the acks between which the group can have been used.
    last_ack = stored.row["last_used"]
    first_ack = last_ack if stored.row["use_count"] <= 1 else stored.row["born"]
    query = (
        sa.select(uses.c.record_id, sa.func.coalesce(acks.c.step, acks.c.outside_step), uses.c.advantage)
        .join(acks, acks.c.id == uses.c.ack)
        .where(uses.c.record_id.between(first_record_id, first_record_id + MAX_GROUP_RECORDS - 1))
        .where(uses.c.ack.between(first_ack, last_ack))
        .order_by(uses.c.ack)
    )
    uses_by_position = defaultdict(list)
    for record_id, step, advantage in db.execute(query):
        uses_by_position[record_id - first_record_id].append({"step": step, "advantage": advantage})
    answer = sa.select(task_rows.c.answer).where(
        task_rows.c.id == sanitize_text(stored.generated[0].task_id or ""),
        task_rows.c.split == ("eval" if stored.evaluation else "train"),
    )
    return GroupHistory(stored, dict(uses_by_position), db.execute(answer).scalar(), failures)


def read_failures(db: Database, condition: sa.ColumnElement[bool]) -> list[Row]:
    """Return the most frequent distinct failures, each with the number of episodes that it ended."""
    columns = task_failures.c["task_id", "stage", "error", "traceback"]
    episodes = sa.func.count().label("episodes")
    query = sa.select(*columns, episodes).where(condition).group_by(*columns).order_by(episodes.desc())
    return list(map(dict, db.execute(query.limit(LISTED_FAILURES)).mappings()))


def describe_group(history: GroupHistory) -> dict[str, Any]:
    """Return a group as JSON data for `rollbook show` and the viewer."""
    stored, row = history.stored, history.stored.row
    reasons = stored.dropped_by
    return {
        "id": row["id"],
        "task_id": stored.generated[0].task_id if stored.group else history.failures[0]["task_id"],
        "answer": history.answer,
        "state": state_name(row["state"], row["use_count"]) if "state" in row else "failed",
        "dropped_by": row.get("dropped_by"),
        "drop_explanation": explain_drop(row.get("dropped_by")),
        "failures": history.failures,
        "steps": sorted({use["step"] for record_uses in history.uses.values() for use in record_uses} - {None}),
        "episodes": [
            {
                "id": stored.generated[positions[0]].episode_id or f"{row['id']}/{positions[0]}",
                "raw_reward": episode_reward(stored.generated[position] for position in positions),
                "reward": episode_reward(stored.filtered[position] for position in positions),
                "turns": [_describe_turn(history, position, reasons[position]) for position in positions],
            }
            for positions in episode_positions(stored.generated)
        ],
    }


def _describe_turn(history: GroupHistory, position: int, dropped_by: str | None) -> dict[str, Any]:
    generated, filtered = history.stored.generated[position], history.stored.filtered[position]
    is_trainable = not history.stored.evaluation and (not dropped_by or position in history.uses)
    edges = [*mask_to_edges(filtered.action_mask).tolist(), len(filtered.tokens)] if is_trainable else []
    tool_calls = stored_tool_calls(filtered)
    fields = ("turn", "prompt", "response", "finish_reason", "stop_reason", "truncate_status", "policy_version")
    return {
        **{name: getattr(generated, name) for name in fields},
        "position": position,  # of the turn's record in the group
        "sampled": int(np.count_nonzero(generated.action_mask)),
        "spans": list(zip(edges[::2], edges[1::2], strict=False)),  # the [start, end) ranges of the trained tokens
        "dropped_by": dropped_by,
        "drop_explanation": explain_drop(dropped_by),
        "uses": history.uses.get(position, []),
        "inputs": {name: f"{array.dtype}{list(array.shape)}" for name, array in generated.inputs.items()},
        "tool_calls": tool_calls,
        "info": {key: value for key, value in filtered.info.items() if key != "tool_calls" or not tool_calls},
    }
