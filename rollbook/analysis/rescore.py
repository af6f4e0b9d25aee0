"""`rollbook apply`: runs another reward or other operators on stored groups, and counts what would change."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from rollbook.buffer import read, write
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.storages.base import Storage
from rollbook.errors import RollbookError, describe_failure
from rollbook.experience import DatasetTask, Experience, Group, Task, episode_positions
from rollbook.operators.pipeline import Pipeline, failure_reason
from rollbook.trainer.algorithms.base import Algorithm
from rollbook.utils.rounding import same_reward

MAX_EXAMPLES = 3  # of each kind of change
ZERO_ADVANTAGE = 1e-9  # A smaller advantage is rounding error, and has no sign.
DROPPED, RESTORED, MASKED, UNMASKED, RESCORED = "dropped", "no longer dropped", "masked", "unmasked", "rescored"
FLIPPED, ZEROED = "advantages change sign", "advantages change to or from zero"

# Takes a task and its episodes, and returns the episodes with new rewards.
ScoreEpisodes = Callable[[Task, list[list[Experience]]], Awaitable[list[list[Experience]]]]


@dataclass(frozen=True)
class GroupRescorer:
    """Scores and filters stored groups again, as an explorer with other settings would have."""

    pipeline: Pipeline
    score: ScoreEpisodes | None = None  # None keeps the stored rewards.
    tasks: Mapping[str, Task] | None = None  # By id. With None, a reward sees only a task's id and its stored prompt.

    async def rescore(self, page: Sequence[StoredGroup]) -> list[StoredGroup]:
        """Return the groups with new rewards and filter results. Their rows of the `groups` table are unchanged."""
        groups = await asyncio.gather(*map(self._with_new_rewards, page))
        rescored = []
        for stored, group in zip(page, groups, strict=True):
            stays_failed = stored.row["dropped_by"] == "failed" and not self.score
            skips_operators = stored.evaluation or stored.expert or stays_failed
            result = stored.filter_result if skips_operators else await self.pipeline.apply(group)
            rescored.append(replace(stored, group=group, filter_result=result))
        return rescored

    async def _with_new_rewards(self, stored: StoredGroup) -> Group:
        """Score a group's finished episodes. As in a run, a reward never sees a truncated or failed one."""
        group = stored.group
        assert group
        if not self.score or stored.expert:
            return group
        records = list(group.experiences)
        episodes_by_task = defaultdict(list)
        for positions in episode_positions(records):
            if not failure_reason([records[position] for position in positions]):
                first = records[positions[0]]
                episodes_by_task[first.task_id, None if self.tasks else first.prompt].append(positions)
        for episodes in episodes_by_task.values():
            task = self._task_of(group, records[episodes[0][0]])
            try:
                scored = await self.score(task, [[records[position] for position in episode] for episode in episodes])
            except Exception as error:
                raise RollbookError(f"The reward failed on group {group.id}: {describe_failure(error)}") from error
            for position, record in zip(chain(*episodes), chain(*scored), strict=True):
                records[position] = record
        return replace(group, experiences=records)

    def _task_of(self, group: Group, record: Experience) -> Task:
        if self.tasks is None:  # The dataset selects the reward, and a record stores its name only in the task's id.
            task_id = record.task_id or ""
            return DatasetTask(id=task_id, source=task_id.partition(":")[0], prompt=record.prompt)
        if record.task_id is None or record.task_id not in self.tasks:
            raise RollbookError(
                f"Group {group.id} belongs to the task {record.task_id}, which no dataset of the run has."
            )
        return self.tasks[record.task_id]


@dataclass
class RescoreReport:
    """What rescoring changes among the training records."""

    counts: dict[str, int]  # records, by kind of change
    groups: int = 0
    records: int = 0
    trainable_before: int = 0  # groups
    trainable_after: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # newly dropped records, by `dropped_by`
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by kind of change

    def add(self, old: StoredGroup, new: StoredGroup, algorithm: Algorithm | None) -> None:
        before, after = trainable_records(old), trainable_records(new)
        self.groups += 1
        self.records += len(old.generated)
        self.trainable_before += bool(before)
        self.trainable_after += bool(after)
        reasons = new.filter_result.dropped_by if new.filter_result else ()
        self.reasons.update(str(reasons[position]) for position in before.keys() - after.keys())
        for change, position, detail in _changes(old.row["id"], before, after, algorithm):
            self.counts[change] += 1
            if self.counts[change] <= MAX_EXAMPLES:
                record = old.generated[position]
                name = record.episode_id or f"{old.row['id']}/{position}"
                self.examples[change].append(f"{name}{detail}: {record.response[:60]!r}")


async def rescore_buffer(
    source: Storage, rescorer: GroupRescorer, algorithm: Algorithm, target: Storage | None
) -> RescoreReport:
    """Rescore every stored group except the expert examples. A `target` buffer gets the results as unused groups."""
    has_advantages = not (algorithm.needs_values or hasattr(algorithm, "teacher"))  # Those would need a model.
    changes = [DROPPED, RESTORED, MASKED, UNMASKED, RESCORED, *([FLIPPED, ZEROED] if has_advantages else [])]
    report = RescoreReport(dict.fromkeys(changes, 0))
    for page in read.pages(source):
        before = [stored for stored in page if stored.group and not stored.expert]
        if not target:
            before = [stored for stored in before if not stored.evaluation]
        after = await rescorer.rescore(before)
        for old, new in zip(before, after, strict=True):
            if not old.evaluation:
                report.add(old, new, algorithm if has_advantages else None)
        if target:
            inserts = [write.GroupInsert(new.group, new.filter_result, new.evaluation) for new in after if new.group]
            target.write(write.put, inserts, durable=False)
    return report


def trainable_records(stored: StoredGroup) -> dict[int, Experience]:
    """Return the records of a group that operators did not drop, as the trainer reads them, by position."""
    reasons = stored.filter_result.dropped_by if stored.filter_result else [None] * len(stored.generated)
    return {position: record for position, record in enumerate(stored.filtered) if not reasons[position]}


def _changes(
    group_id: str, before: dict[int, Experience], after: dict[int, Experience], algorithm: Algorithm | None
) -> Iterator[tuple[str, int, str]]:
    """Yield each change to a group as its kind, the record's position and a detail for the report."""
    yield from ((DROPPED, position, "") for position in before if position not in after)
    yield from ((RESTORED, position, "") for position in after if position not in before)
    old_advantages = _mean_advantages(group_id, before, algorithm)
    new_advantages = _mean_advantages(group_id, after, algorithm)
    for position in sorted(before.keys() & after.keys()):
        old, new = before[position], after[position]
        if (old.action_mask > new.action_mask).any():
            yield MASKED, position, ""
        if (old.action_mask < new.action_mask).any():
            yield UNMASKED, position, ""
        if not same_reward(old.reward, new.reward):
            yield RESCORED, position, f", {_format_reward(old.reward)} to {_format_reward(new.reward)}"
        old_advantage, new_advantage = old_advantages[position], new_advantages[position]
        if np.sign(old_advantage) != np.sign(new_advantage):
            change = FLIPPED if old_advantage and new_advantage else ZEROED
            yield change, position, f", {old_advantage:+.3f} to {new_advantage:+.3f}"


def _mean_advantages(group_id: str, records: dict[int, Experience], algorithm: Algorithm | None) -> dict[int, float]:
    """Return one advantage per record, by position. Per-token advantages are averaged, as in `training_log`."""
    if algorithm is None or not records:
        return dict.fromkeys(records, 0.0)
    advantages = algorithm.advantages(Group(id=group_id, experiences=list(records.values())))
    means = (float(np.mean(advantage)) if np.size(advantage) else 0.0 for advantage in advantages)
    return {
        position: mean if abs(mean) > ZERO_ADVANTAGE else 0.0 for position, mean in zip(records, means, strict=True)
    }


def _format_reward(reward: float | None) -> str:
    return "no reward" if reward is None else f"{reward:.4g}"
