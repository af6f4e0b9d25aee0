"""Read the outcome of each held-out task in one stored evaluation. Episodes count as they do in `eval/reward`."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import sqlalchemy as sa

from rollbook.buffer.schema import EVAL, groups, in_list, measurements, records, task_failures, task_rows
from rollbook.buffer.storages.database import Database
from rollbook.experience import MAX_GROUP_RECORDS
from rollbook.utils.rounding import at_least


@dataclass(frozen=True)
class EpisodeResult:
    group_id: str
    reward: float  # An episode without a reward has the evaluation's lowest reward here.
    solved: bool
    ending: str  # `stop`, `truncated`, `no reward`, or the error
    last_record_id: int | None = None


@dataclass
class TaskResult:
    prompt: str | None = None  # The first prompt as the model received it.
    row: tuple[str | None, str | None] | None = None  # The dataset's prompt and answer, which format 1 did not store.
    episodes: list[EpisodeResult] = field(default_factory=list)

    @property
    def reward(self) -> float:
        return fmean(episode.reward for episode in self.episodes)

    @property
    def solved(self) -> bool:
        return 2 * sum(episode.solved for episode in self.episodes) > len(self.episodes)


def evaluated_steps(db: Database) -> list[int]:
    """Return the steps whose evaluation still has its records, oldest first."""
    query = sa.select(groups.c.policy_version).where(groups.c.state == EVAL, groups.c.policy_version.is_not(None))
    return sorted(db.execute(query.distinct()).scalars())


def read_evaluation(db: Database, step: int, pass_reward: float) -> dict[str, TaskResult]:
    """Return the results of the evaluation at `step`, by task id."""
    lowest_rewards = dict(
        db.execute(sa.select(*measurements.c["name", "value"]).where(measurements.c.step == step)).all()
    )
    in_evaluation = sa.and_(groups.c.state == EVAL, groups.c.policy_version == step)
    if "eval/lowest_reward" not in lowest_rewards:  # Format 1 did not log it.
        lowest = sa.select(sa.func.min(records.c.reward)).join(groups, records.c.group_seq == groups.c.seq)
        lowest_rewards["eval/lowest_reward"] = min(0.0, db.execute(lowest.where(in_evaluation)).scalar() or 0.0)
    overall_lowest: float = lowest_rewards["eval/lowest_reward"]

    def lowest_reward(task_id: str) -> float:
        source = task_id.rpartition(":")[0]
        return lowest_rewards.get(f"eval/{source}/lowest_reward", overall_lowest)

    tasks: dict[str, TaskResult] = defaultdict(TaskResult)
    failure_query = sa.select(*task_failures.c["episode_id", "group_id", "task_id", "error"])
    failures = db.execute(failure_query.where(task_failures.c.group_id == task_failures.c.task_id + f"@{step}")).all()
    for failure in failures:
        result = EpisodeResult(failure.group_id, lowest_reward(failure.task_id), False, failure.error)
        tasks[failure.task_id].episodes.append(result)

    first_prompt = sa.case((records.c.id == groups.c.seq * MAX_GROUP_RECORDS, records.c.prompt))
    query = (
        sa.select(*records.c["id", "episode_id", "reward", "finish_reason", "truncate_status"])
        .add_columns(groups.c.id.label("group_id"), first_prompt.label("prompt"))
        .add_columns(sa.func.coalesce(records.c.task_id, groups.c.id).label("task_id"))
        .join_from(groups, records, records.c.group_seq == groups.c.seq)
        .where(in_evaluation)
    )
    episodes = defaultdict(list)
    for record in sorted(db.execute(query), key=lambda record: record.id):
        episodes[record.group_id, record.episode_id or record.id].append(record)
        if record.prompt is not None:
            tasks[record.task_id].prompt = record.prompt
    failed_ids = {failure.episode_id for failure in failures}
    for turns in episodes.values():
        if (last := turns[-1]).episode_id in failed_ids:
            continue
        rewards = [turn.reward for turn in turns if turn.reward is not None]
        ending = "truncated" if last.truncate_status else last.finish_reason if rewards else "no reward"
        reward = rewards[-1] if rewards else lowest_reward(last.task_id)
        solved = ending == "stop" and at_least(reward, pass_reward)
        tasks[last.task_id].episodes.append(EpisodeResult(last.group_id, reward, solved, ending, last.id))

    task_ids = sa.select(records.c.task_id).join_from(groups, records, records.c.group_seq == groups.c.seq)
    rows = sa.select(*task_rows.c["id", "prompt", "answer"]).where(task_rows.c.split == "eval")
    for task_id, prompt, answer in db.execute(rows.where(task_rows.c.id.in_(task_ids.where(in_evaluation)))):
        tasks[task_id].row = (prompt, answer)
    return dict(tasks)


def read_responses(db: Database, record_ids: list[int]) -> dict[int, str]:
    return dict(
        db.execute(sa.select(*records.c["id", "response"]).where(in_list(records.c.id)), {"seqs": record_ids}).all()
    )
