"""The transactions of `rollbook serve`: open an episode, store its calls, reward it, and close it into a group.

An episode is `open` until its reward or a truncated response makes it `ended`. It is `grouped` once its calls have
become the records of a group, which is a dropped one if the episode has expired.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import sqlalchemy as sa

from rollbook.buffer.effects import Entry
from rollbook.buffer.schema import NOW, calls, episodes, in_list
from rollbook.buffer.storages.database import Database
from rollbook.coordinator import batches
from rollbook.serving.backend import Refusal

OPEN, ENDED, GROUPED = "open", "ended", "grouped"
EXPIRY_PAGE = 64  # the most expired episodes that one transaction drops


@dataclass(frozen=True)
class NewEpisode:
    id: str
    key_hash: str | None = None
    task_id: str | None = None
    group_name: str | None = None


@dataclass(frozen=True)
class StoredEpisode:
    seq: int
    id: str
    task_id: str | None
    group_name: str | None
    status: str
    reward: float | None
    expired: int | None
    expires_at: float


@dataclass(frozen=True)
class StoredCall:
    id: str
    turn: int
    parent: str | None
    digest: str
    policy_version: int | None
    prompt: str
    response: str
    data: bytes


@dataclass(frozen=True)
class Closing:
    """Episodes that leave together, in one transaction, with the id of the group that each of them goes to."""

    episodes: Sequence[StoredEpisode]
    group_ids: Sequence[str | None]  # An episode without calls, or with corrupt ones, goes to none.
    entries: Sequence[Entry]
    have_expired: bool


_EPISODES = sa.select(*(episodes.c[field.name] for field in fields(StoredEpisode)))
_CALLS = sa.select(*(calls.c[field.name] for field in fields(StoredCall))).where(calls.c.data.is_not(None))
_HAS_EXPIRED = episodes.c.expires_at <= NOW


# Requests


def find(db: Database, episode_id: str) -> StoredEpisode | None:
    return next(iter(_select(db, _EPISODES.where(episodes.c.id == episode_id))), None)


def find_by_key(db: Database, key_hash: str) -> StoredEpisode | None:
    return next(iter(_select(db, _EPISODES.where(episodes.c.key_hash == key_hash))), None)


def calls_of(db: Database, episode_id: str) -> list[StoredCall]:
    """Return the calls of an episode that has not been grouped, in turn order."""
    return [
        StoredCall(*row) for row in db.execute(_CALLS.where(calls.c.episode_id == episode_id).order_by(calls.c.turn))
    ]


def calls_before(db: Database, episode_id: str, time: float) -> set[str]:
    query = sa.select(calls.c.id).where(calls.c.episode_id == episode_id, calls.c.created_at < time)
    return set(db.execute(query).scalars())


def now(db: Database) -> float:
    return db.execute(sa.select(NOW)).scalar_one()


def open_episode(db: Database, new: NewEpisode, timeout: float) -> None:
    """Open an episode. Until its first call, the same request may be repeated, which replaces its key."""
    db.lock_exclusively()
    if not (episode := find(db, new.id)):
        _insert(db, new, timeout)
        return
    is_same = (episode.task_id, episode.group_name) == (new.task_id, new.group_name)
    if not is_same or episode.status != OPEN or db.execute(_CALLS.where(calls.c.episode_id == new.id).limit(1)).first():
        raise Refusal(f"The episode {new.id} exists already.", 409, "episode_exists", "id")
    _update(db, new.id, key_hash=new.key_hash, expires_at=NOW + timeout)


def put_calls(db: Database, episode_id: str, new_calls: Sequence[StoredCall], truncated: bool, timeout: float) -> None:
    """Store calls, and postpone their episode's expiry. An episode that does not exist yet is opened."""
    db.lock_exclusively()
    if db.retrying and db.execute(sa.select(calls.c.id).where(calls.c.id == new_calls[0].id)).first():
        return
    if not (episode := find(db, episode_id)):
        _insert(db, NewEpisode(episode_id), timeout)
    elif episode.status != OPEN:
        raise has_ended(episode)
    db.execute(calls.insert().values(episode_id=episode_id, created_at=NOW), [asdict(call) for call in new_calls])
    _update(db, episode_id, status=ENDED if truncated else OPEN, expires_at=NOW + timeout)


def delete_call(db: Database, episode_id: str, call_id: str, truncated: bool, timeout: float) -> None:
    """Delete a call whose response reached no client. If its truncation had ended the episode, reopen the episode."""
    db.lock_exclusively()
    if (episode := find(db, episode_id)) and episode.status != GROUPED:
        db.execute(calls.delete().where(calls.c.id == call_id))
        status = OPEN if truncated and episode.reward is None else episode.status
        _update(db, episode_id, status=status, expires_at=NOW + timeout)


def put_reward(db: Database, episode_or_call_id: str, reward: float) -> str:
    """Reward an episode and end it. Return its id."""
    db.lock_exclusively()
    of_call = db.execute(sa.select(calls.c.episode_id).where(calls.c.id == episode_or_call_id)).scalar()
    if not (episode := find(db, of_call or episode_or_call_id)):
        raise Refusal(f"There is no episode or completion {episode_or_call_id}.", 404, "episode_not_found", "id")
    if episode.expired:
        raise Refusal(f"The episode {episode.id} has expired (serve.episode_timeout).", 410, "episode_expired", "id")
    if episode.reward is None:
        _update(db, episode.id, reward=reward, status=GROUPED if episode.status == GROUPED else ENDED)
    elif episode.reward != reward:
        message = f"The episode {episode.id} already has the reward {episode.reward}."
        raise Refusal(message, 409, "reward_conflict", "reward")
    return episode.id


def has_ended(episode: StoredEpisode) -> Refusal:
    """Return the answer to a call of an episode that takes no more."""
    cause = "one of its responses was truncated" if episode.reward is None else "it has its reward"
    cause = "it has expired" if episode.expired else cause
    return Refusal(f"The episode {episode.id} has ended, because {cause}.", code="episode_ended")


# Grouping


def expired_episodes(db: Database) -> list[StoredEpisode]:
    query = _EPISODES.where(episodes.c.status.in_((OPEN, ENDED)), _HAS_EXPIRED, episodes.c.reward.is_(None))
    return _select(db, query.limit(EXPIRY_PAGE))


def due_named_group(db: Database, group_size: int, trains_truncated: bool) -> list[StoredEpisode]:
    """Return the ended episodes of one named group that is full or has expired. The oldest group comes first.

    A truncated episode holds up its group only if it could train. Its reward then shows that a client has received it.
    """
    is_ended = sa.and_(episodes.c.status == ENDED, episodes.c.reward.is_not(None) if trains_truncated else sa.true())
    names = sa.select(episodes.c.group_name).where(is_ended, episodes.c.group_name.is_not(None))
    is_due = sa.or_(sa.func.count() >= group_size, sa.func.min(episodes.c.expires_at) <= NOW)
    due_names = names.group_by(episodes.c.group_name).having(is_due).order_by(sa.func.min(episodes.c.seq))
    members = _EPISODES.where(is_ended, episodes.c.group_name == due_names.limit(1).correlate(None).scalar_subquery())
    return _select(db, members.order_by(episodes.c.seq).limit(group_size))


def full_pool(db: Database, size: int) -> list[StoredEpisode]:
    """Return the oldest `size` rewarded episodes that name no group, or none if there are fewer."""
    query = _EPISODES.where(episodes.c.status == ENDED, episodes.c.group_name.is_(None), episodes.c.reward.is_not(None))
    pool = _select(db, query.order_by(episodes.c.seq).limit(size))
    return pool if len(pool) == size else []


def close(db: Database, closing: Closing, where: str | None) -> bool:
    """Store groups and clear their episodes' calls. Return False, with nothing stored, if an episode has changed."""
    db.lock_exclusively()
    if any(find(db, episode.id) != episode for episode in closing.episodes):
        return False
    batches.store_filtered(db, closing.entries, where)
    for episode, group_id in zip(closing.episodes, closing.group_ids, strict=True):
        _update(db, episode.id, status=GROUPED, group_id=group_id, expired=1 if closing.have_expired else None)
    moved = [episode.id for episode, group_id in zip(closing.episodes, closing.group_ids, strict=True) if group_id]
    clear = calls.update().where(in_list(calls.c.episode_id, "ids"))
    db.execute(clear.values(digest=None, prompt=None, response=None, data=None), {"ids": moved})
    return True


def _select(db: Database, query: sa.Executable) -> list[StoredEpisode]:
    return [StoredEpisode(*row) for row in db.execute(query)]


def _insert(db: Database, new: NewEpisode, timeout: float) -> None:
    db.execute(episodes.insert().values(**asdict(new), status=OPEN, expires_at=NOW + timeout, created_at=NOW))


def _update(db: Database, episode_id: str, **values: object) -> None:
    db.execute(episodes.update().where(episodes.c.id == episode_id).values(values))
