"""Rewards for episodes that were stored without one. A payload never changes, so they are applied when it is read."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from rollbook.buffer import effects, liveness
from rollbook.buffer.schema import (
    DROPPED,
    EXCLUDED_BY_WHERE,
    NOW,
    READY,
    UNFILTERED,
    UNLEASED,
    groups,
    in_list,
    late_rewards,
    payloads,
    records,
)
from rollbook.buffer.storages.database import Database
from rollbook.errors import RollbookError
from rollbook.experience import MAX_GROUP_RECORDS, Experience

_OF_GROUPS = sa.select(late_rewards.c.group_seq, late_rewards.c.episode_id, late_rewards.c.reward).where(
    in_list(late_rewards.c.group_seq)
)


class _Episode(NamedTuple):
    group_pk: int
    is_its_record: sa.ColumnElement[bool]  # a condition on the `records` table


def put(db: Database, episode_id: str, reward: float) -> bool:
    """Store an episode's reward. Return False if a trainer has already taken its group without it."""
    db.lock_exclusively()
    group_pk, is_its_record = _find(db, episode_id)
    # Locking the group's row makes this wait for a filter result that is being stored, and the reverse.
    group_row = sa.select(groups, UNLEASED.label("is_free")).where(groups.c.seq == group_pk)
    group = db.execute(group_row.with_for_update()).one()
    with_reward = sa.select(records.c.raw_reward).where(is_its_record, records.c.raw_reward.is_not(None))
    if (earlier := db.execute(with_reward.order_by(records.c.turn.desc())).scalar()) is not None:
        if earlier != reward:
            raise RollbookError(f"The episode {episode_id} already has the reward {earlier}, which cannot change.")
        return True
    if db.execute(sa.select(late_rewards).where(late_rewards.c.episode_id == episode_id)).first():
        raise _ambiguous(episode_id)
    db.execute(late_rewards.insert().values(episode_id=episode_id, group_seq=group_pk, reward=reward, created_at=NOW))
    db.execute(records.update().where(is_its_record).values(raw_reward=reward))
    db.execute(records.update().where(is_its_record, records.c.dropped_by.is_(None)).values(reward=reward))
    if group.screened_by is None:  # The operators have yet to see the group.
        return True
    if group.use_count or not group.is_free:
        return False
    is_reopened = group.state == DROPPED and group.task_number is None and _may_reopen(db, group_pk)
    if is_reopened or group.state in (READY, EXCLUDED_BY_WHERE):
        _filter_again(db, group_pk)
    return True


def of_groups(db: Database, group_pks: list[int]) -> Mapping[int, Mapping[str, float]]:
    """Return each group's late rewards by episode id."""
    rewards: dict[int, dict[str, float]] = defaultdict(dict)
    for group_pk, episode_id, reward in db.fetch(_OF_GROUPS, seqs=group_pks):
        rewards[group_pk][episode_id] = reward
    return rewards


def apply(rewards: Mapping[str, float], group_id: str, generated: list[Experience]) -> list[Experience]:
    """Return a group's records with its late rewards."""
    if not rewards:
        return generated
    rewarded = []
    for position, record in enumerate(generated):
        reward = rewards.get(f"{group_id}/{position}" if record.episode_id is None else record.episode_id)
        rewarded.append(record if reward is None else record.replace(reward=reward))
    return rewarded


def _find(db: Database, episode_id: str) -> _Episode:
    """Find an episode by the id that the `experiences` view shows. Only the last search has no index."""
    if unnamed := _find_unnamed(db, episode_id):
        return unnamed
    has_id = records.c.episode_id == episode_id
    for query in (
        sa.select(records.c.group_seq).where(has_id, records.c.raw_reward.is_(None)),
        sa.select(late_rewards.c.group_seq).where(late_rewards.c.episode_id == episode_id),
        sa.select(records.c.group_seq).where(has_id),
    ):
        group_pks = db.execute(query.distinct().limit(2)).scalars().all()
        if len(group_pks) > 1:
            raise _ambiguous(episode_id)
        if group_pks:
            return _Episode(group_pks[0], sa.and_(records.c.group_seq == group_pks[0], has_id))
    raise RollbookError(f"The buffer has no episode {episode_id!r:.80}. The experiences view lists each episode_id.")


def _find_unnamed(db: Database, episode_id: str) -> _Episode | None:
    """Find a record without an `episode_id`, which is known as `group_id/position`."""
    group_id, _, position = episode_id.rpartition("/")
    if not position.isdecimal() or len(position) >= len(str(MAX_GROUP_RECORDS)) or str(int(position)) != position:
        return None
    at_position = records.c.id == groups.c.seq * MAX_GROUP_RECORDS + int(position)
    query = sa.select(groups.c.seq, records.c.id).join(records, at_position)
    row = db.execute(query.where(groups.c.id == group_id, records.c.episode_id.is_(None))).first()
    return _Episode(row.seq, records.c.id == row.id) if row else None


def _ambiguous(episode_id: str) -> RollbookError:
    return RollbookError(f"Several groups have an episode {episode_id!r:.80}. A late reward needs a unique episode_id.")


def _may_reopen(db: Database, group_pk: int) -> bool:
    """Return whether to reopen a dropped group. A running trainer would take it at once, without the other rewards."""
    if not any(worker.role == "trainer" for worker in liveness.live_workers(db.connection)):
        return True
    in_group = records.c.group_seq == group_pk
    episode = sa.func.coalesce(records.c.episode_id, sa.cast(records.c.id, sa.Text))
    has_finished = sa.func.count().filter(records.c.finish_reason != "stop") == 0
    waiting = sa.select(episode).where(in_group).group_by(episode)
    return not db.execute(waiting.having(sa.func.count(records.c.raw_reward) == 0, has_finished)).first()


def _filter_again(db: Database, group_pk: int) -> None:
    """Discard what the operators made of a group, so that the trainer runs them on it with the new reward."""
    is_group = groups.c.seq == group_pk
    effects.undo(db, sa.select(groups.c.id).where(is_group))
    as_stored = {"state": UNFILTERED, "last_used": 0, "dropped_by": None, "screened_by": None, "tally": None}
    db.execute(groups.update().where(is_group).values(as_stored))
    db.execute(payloads.update().where(payloads.c.group_seq == group_pk).values(verdict=None))
    as_generated = {"reward": records.c.raw_reward, "trainable_tokens": records.c.response_tokens, "dropped_by": None}
    db.execute(records.update().where(records.c.group_seq == group_pk).values(as_generated))
