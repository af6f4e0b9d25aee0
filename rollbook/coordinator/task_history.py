"""The transactions behind the `tasks` and `task_history` views: which task each number drew, and what it earned."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import sqlalchemy as sa

from rollbook.buffer.schema import in_list, task_draws, task_rows
from rollbook.buffer.storages.database import Database
from rollbook.experience import EXPERT, Task, source_of
from rollbook.utils.text import sanitize_text

COHORT_VISITS = 32  # A draw reads only this many of a cohort's latest visits, so its cost does not grow with the run.
MEDIA = "[media]"  # stands in for an image or a video that a row holds as bytes

Rewards = list[float | None]  # the raw reward of each episode of a visit

_DATA_URL = re.compile(r"data:(?:(?:image|video|audio)/[^,\s]*|[^,\s]*;base64),")
_PUT_TASK = sa.text("""
    INSERT INTO task_rows (id, source, split, prompt, answer, data)
    VALUES (:id, :source, :split, :prompt, :answer, :data)
    ON CONFLICT (id) DO UPDATE SET source = excluded.source, split = excluded.split, prompt = excluded.prompt,
        answer = excluded.answer, data = excluded.data
    WHERE NOT (task_rows.source = excluded.source AND task_rows.split = excluded.split
        AND task_rows.data = excluded.data AND coalesce(task_rows.prompt, '') = coalesce(excluded.prompt, '')
        AND coalesce(task_rows.answer, '') = coalesce(excluded.answer, ''))
""")
_PUT_VISIT = sa.text("""
    INSERT INTO task_draws (number, task_id, cohort, policy_version, rewards, mean_reward)
    VALUES (:number, :task_id, :cohort, :policy_version, :rewards, :mean_reward)
    ON CONFLICT (number) DO UPDATE SET task_id = excluded.task_id, cohort = excluded.cohort,
        policy_version = excluded.policy_version, rewards = excluded.rewards, mean_reward = excluded.mean_reward
    WHERE task_draws.rewards IS NULL OR task_draws.policy_version <= :newest_replaced
""")
_DRAWS = sa.select(task_draws).where(in_list(task_draws.c.number, "numbers"))
_EARLIER_VISITS = sa.select(task_draws.c.task_id, task_draws.c.rewards).where(
    task_draws.c.rewards.is_not(None), task_draws.c.policy_version < sa.bindparam("version")
)
_TASK_VISITS = _EARLIER_VISITS.where(in_list(task_draws.c.task_id, "ids")).order_by(
    task_draws.c.task_id, task_draws.c.number
)
_COHORT_VISITS = (
    _EARLIER_VISITS.where(task_draws.c.cohort == sa.bindparam("cohort"))
    .order_by(task_draws.c.number.desc())
    .limit(COHORT_VISITS)
)


@dataclass(frozen=True)
class TaskRow:
    """A task as the `tasks` view shows it."""

    id: str
    source: str
    split: Literal["train", "eval"]
    prompt: str | None
    answer: str | None
    data: str

    @classmethod
    def of(cls, task: Task, split: Literal["train", "eval"]) -> Self:
        prompt, answer, data = (_column_text(value) for value in (task.prompt, task.answer, dict(task.row)))
        return cls(task.id, source_of(task) or split, split, prompt, answer, data or "{}")


@dataclass(frozen=True)
class Visit:
    """One task number's task. It has rewards once its rollouts have ended."""

    number: int
    task: TaskRow
    policy_version: int
    cohort: str | None = None
    rewards: Rewards | None = None
    mean_reward: float | None = None


def put_tasks(db: Database, tasks: Sequence[TaskRow]) -> None:
    """Store the tasks that are new, or whose rows were corrected before the first step or for a replay."""
    db.lock_exclusively()
    db.execute_many(_PUT_TASK, [vars(task) for task in tasks])


def forget_tasks(db: Database) -> None:
    """Delete the explorers' tasks and draws. A run that has stored no group may start again with other datasets."""
    db.execute(task_draws.delete())
    db.execute(task_rows.delete().where(task_rows.c.source != EXPERT))


def drawn_tasks(db: Database, numbers: Sequence[int]) -> dict[int, str]:
    """Return the id of the task that each number drew, for those that have been drawn."""
    return {row.number: row.task_id for row in db.execute(_DRAWS, {"numbers": list(numbers)})}


def put_draws(db: Database, draws: Sequence[Visit]) -> dict[int, str]:
    """Store draws, and return each number's task id. If a number has been drawn already, that first draw stands."""
    db.lock_exclusively()
    earlier = drawn_tasks(db, [draw.number for draw in draws])
    _put(db, [draw for draw in draws if draw.number not in earlier])
    return {draw.number: draw.task.id for draw in draws} | earlier


def put_visit(db: Database, visit: Visit, is_rerun: bool = False) -> None:
    """Store a visit's rewards. They replace those of older weights, and a rerun's replace those of the same too."""
    _put(db, [visit], replaces_same_version=is_rerun)


def task_visits(db: Database, task_ids: Collection[str], version: int) -> Mapping[str, list[Rewards]]:
    """Return the rewards of each task's visits by weights older than `version`, in number order.

    Visits by `version` itself are left out, because which of them have ended depends on timing.
    """
    visits = defaultdict(list)
    for task_id, rewards in db.execute(_TASK_VISITS, {"ids": list(task_ids), "version": version}):
        visits[task_id].append(json.loads(rewards))
    return visits


def cohort_visits(db: Database, cohorts: Collection[str], version: int) -> dict[str, list[tuple[str, Rewards]]]:
    """Return the task id and the rewards of each cohort's latest visits before `version`, in number order."""
    visits = {}
    for cohort in cohorts:
        newest_first = db.execute(_COHORT_VISITS, {"cohort": cohort, "version": version}).all()
        visits[cohort] = [(task_id, json.loads(rewards)) for task_id, rewards in reversed(newest_first)]
    return visits


def _put(db: Database, visits: Sequence[Visit], replaces_same_version: bool = False) -> None:
    put_tasks(db, [visit.task for visit in visits])
    rows = [
        {
            "number": visit.number,
            "task_id": visit.task.id,
            "cohort": visit.cohort,
            "policy_version": visit.policy_version,
            "rewards": None if visit.rewards is None else json.dumps(visit.rewards),
            "mean_reward": visit.mean_reward,
            "newest_replaced": visit.policy_version if replaces_same_version else visit.policy_version - 1,
        }
        for visit in visits
    ]
    db.execute_many(_PUT_VISIT, rows)


def _column_text(value: object) -> str | None:
    """Return text as it is, and any other value as JSON."""
    value = _storable(value)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _storable(value: object) -> object:
    """Replace media, and whatever SQL's JSON functions reject: NaN, infinity, NUL and lone surrogates."""
    if isinstance(value, dict):
        return {sanitize_text(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, str):
        return MEDIA if _DATA_URL.match(value) else sanitize_text(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
