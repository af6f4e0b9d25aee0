"""What the viewer's lists say about each group. Rewards and counts are over episodes, however many turns those have."""

import re
from collections import defaultdict

import sqlalchemy as sa

from rollbook.analysis.drop_reasons import explain_drop
from rollbook.analysis.status import state_name
from rollbook.buffer.schema import Row, acks, groups, in_list, records, uses
from rollbook.buffer.storages.database import Database
from rollbook.experience import MAX_GROUP_RECORDS

EXCERPT_CHARACTERS = 200
EPISODE = sa.func.coalesce(records.c.episode_id, sa.cast(records.c.id, sa.Text))
STEP = sa.func.coalesce(acks.c.step, acks.c.outside_step)


def statistics(db: Database, group_pks: list[int]) -> list[Row]:
    """Return each group's state, rewards, steps and advantages, in the order of `group_pks`."""
    last_scored_first = (records.c.reward.is_(None), records.c.turn.desc(), records.c.id.desc())
    rank = sa.func.row_number().over(partition_by=(records.c.group_seq, EPISODE), order_by=last_scored_first)
    turns = (
        sa.select(*records.c["group_seq", "reward", "truncate_status", "dropped_by"])
        .add_columns(EPISODE.label("episode"), rank.label("place"))
        .where(in_list(records.c.group_seq))
        .subquery()
    )
    episode_reward = sa.case((turns.c.place == 1, turns.c.reward))

    def episodes_with(column: sa.ColumnElement[str]) -> sa.ColumnElement[int]:
        return sa.func.count(sa.distinct(sa.case((column.is_not(None), turns.c.episode))))

    aggregates = (
        sa.select(
            turns.c.group_seq,
            sa.func.count(sa.distinct(turns.c.episode)).label("episodes"),
            episodes_with(turns.c.truncate_status).label("truncated"),
            episodes_with(turns.c.dropped_by).label("dropped"),
            sa.func.count(episode_reward).label("scored"),
            sa.func.avg(episode_reward).label("reward"),
            sa.func.min(episode_reward).label("min_reward"),
            sa.func.max(episode_reward).label("max_reward"),
        )
        .group_by(turns.c.group_seq)
        .subquery()
    )
    query = sa.select(*groups.c["id", "state", "use_count", "dropped_by", "policy_version", "born", "last_used"])
    query = query.add_columns(aggregates).join_from(aggregates, groups, groups.c.seq == aggregates.c.group_seq)
    rows = {row["group_seq"]: dict(row) for row in db.execute(query, {"seqs": group_pks}).mappings()}
    uses_by_group = _read_uses(db, [row for row in rows.values() if row["use_count"]])
    for group_pk, row in rows.items():
        group_uses = uses_by_group.get(group_pk, [])
        row["state"] = state_name(row["state"], row["use_count"])
        row["drop_explanation"] = explain_drop(row["dropped_by"])
        row["steps"] = sorted(step for step, _ in group_uses if step is not None)
        row["step"] = max(row["steps"], default=None)
        row["advantage"] = max((advantage for _, advantage in group_uses if advantage is not None), default=None)
    return [rows[group_pk] for group_pk in group_pks if group_pk in rows]


def summaries(db: Database, group_pks: list[int], search_text: str = "") -> list[Row]:
    """Add to `statistics` the task and an excerpt, which is from the first text that holds `search_text`."""
    pattern = re.compile(re.escape(search_text), re.IGNORECASE)
    query = sa.select(*records.c["task_id", "prompt", "response"]).order_by(records.c.id)
    query = query.limit(None if search_text else 1)
    rows = statistics(db, group_pks)
    for row in rows:
        group_records = db.execute(query.where(records_of(row["group_seq"]))).all()
        if not group_records:  # Retention has just pruned the group.
            continue
        matches = (pattern.search(text or "") for record in group_records for text in (record.prompt, record.response))
        match = next(filter(None, matches), None)
        row["task_id"] = group_records[0].task_id
        row["excerpt"] = _excerpt(match.string, match.start()) if match else _excerpt(group_records[0].prompt or "", 0)
    return rows


def records_of(group_pk: int) -> sa.ColumnElement[bool]:
    return records.c.id.between(group_pk * MAX_GROUP_RECORDS, (group_pk + 1) * MAX_GROUP_RECORDS - 1)


def _excerpt(text: str, position: int) -> str:
    start = max(0, position - 20)
    end = start + EXCERPT_CHARACTERS
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")


def _read_uses(db: Database, used_groups: list[Row]) -> dict[int, list[tuple[int | None, float | None]]]:
    """Return the step and the largest absolute advantage of each use, by group.

    The log has no index by record, so this reads only the acks in which the groups can have been used.
    """
    ack_ids = {group["last_used"] for group in used_groups}
    if reused := [group for group in used_groups if group["use_count"] > 1]:
        ack_ids.update(range(min(group["born"] for group in reused), max(group["last_used"] for group in reused)))
    group_pk = sa.literal_column(f"uses.record_id / {MAX_GROUP_RECORDS}", sa.BigInteger)
    query = (
        sa.select(group_pk, sa.func.max(STEP), sa.func.max(sa.func.abs(uses.c.advantage)))
        .join_from(uses, acks, acks.c.id == uses.c.ack)
        .where(in_list(uses.c.ack, "acks"), in_list(group_pk))
        .group_by(group_pk, uses.c.ack)
    )
    parameters = {"acks": sorted(ack_ids), "seqs": [group["group_seq"] for group in used_groups]}
    uses_by_group = defaultdict(list)
    for used_pk, step, advantage in db.execute(query, parameters):
        uses_by_group[used_pk].append((step, advantage))
    return uses_by_group
