"""The served episodes that wait for a reward."""

import sqlalchemy as sa

from rollbook.buffer.schema import Row
from rollbook.buffer.storages.database import Database

LISTED_EPISODES = 50

_episodes = sa.table(
    "served_episodes", *map(sa.column, ("id", "task_id", "group_name", "status", "reward", "created_at"))
)
_calls = sa.table("pending_calls", *map(sa.column, ("episode_id", "turn", "prompt", "response")))
_IS_WAITING = sa.and_(_episodes.c.status.in_(("open", "ended")), _episodes.c.reward.is_(None))


def count_waiting(db: Database) -> int:
    return db.execute(sa.select(sa.func.count()).select_from(_episodes).where(_IS_WAITING)).scalar_one()


def waiting_episodes(db: Database) -> Row:
    """Return how many episodes wait, and those that have waited longest, each with its last call."""
    query = sa.select(_episodes).where(_IS_WAITING).order_by(_episodes.c.created_at, _episodes.c.id)
    last_call = sa.select(_calls).order_by(_calls.c.turn.desc()).limit(1)
    episodes = []
    for episode in db.execute(query.limit(LISTED_EPISODES)).mappings().all():
        call = db.execute(last_call.where(_calls.c.episode_id == episode["id"])).mappings().first()
        episodes.append({**episode, "created_at": str(episode["created_at"]), "last_call": call and dict(call)})
    return {"waiting": count_waiting(db), "episodes": episodes}
