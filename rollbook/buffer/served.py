"""What the rest of a run needs to know of served episodes. This reads the views, which every stored format has."""

import sqlalchemy as sa

from rollbook.buffer.storages.database import Database

_episodes = sa.table("served_episodes", sa.column("status"), sa.column("reward"))


def has_episodes(db: Database) -> bool:
    return db.execute(sa.select(_episodes).limit(1)).first() is not None


def count_waiting(db: Database) -> dict[str, int]:
    """Count the episodes that wait for their reward, and those that have it and wait for a group."""
    counts = sa.select(sa.func.count(), sa.func.count(_episodes.c.reward))
    waiting, rewarded = db.execute(counts.where(_episodes.c.status.in_(("open", "ended")))).one()
    return {"reward": waiting - rewarded, "group": rewarded}
