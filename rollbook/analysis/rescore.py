"""`rollbook apply`: what other operators or another reward would make of a run's rollouts.

Judge and screen stored groups again, as an explorer with other settings would have. Nothing is generated.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from rollbook import errors
from rollbook.buffer import read, write
from rollbook.buffer.read import StoredGroup
from rollbook.buffer.storages.base import Storage
from rollbook.errors import RollbookError
from rollbook.experience import Experience, Group, Task, episode_positions
from rollbook.operators.pipeline import Pipeline, failure_reason
from rollbook.utils.rounding import same_reward

Judge = Callable[[Task, list[list[Experience]]], Awaitable[list[list[Experience]]]]  # episodes in, and out with rewards


class GroupRescorer:
    def __init__(self, pipeline: Pipeline, judge: Judge | None = None, tasks: Mapping[str, Task] | None = None) -> None:
        """Without `judge`, rewards stay. Without `tasks`, a judge sees only a task's id and stored prompt."""
        self.pipeline, self._judge, self._tasks = pipeline, judge, tasks

    async def revise(self, page: Sequence[StoredGroup]) -> list[StoredGroup]:
        """The same groups, with new rewards and verdicts. Their rows stay as they were."""
        groups = await asyncio.gather(*map(self._rescore, page))
        revised = []
        for stored, group in zip(page, groups, strict=True):
            settled = stored.evaluation or stored.expert or (stored.row["dropped_by"] == "failed" and not self._judge)
            verdict = stored.verdict if settled else await self.pipeline.apply(group)
            revised.append(replace(stored, group=group, verdict=verdict))
        return revised

    async def _rescore(self, stored: StoredGroup) -> Group:
        """A reward never sees an episode that did not finish."""
        group = stored.group
        assert group
        if not self._judge or stored.expert:
            return group
        records = list(group.experiences)
        by_task = defaultdict(list)
        for positions in episode_positions(records):
            if not failure_reason([records[position] for position in positions]):
                first = records[positions[0]]
                by_task[first.task_id, None if self._tasks else first.prompt].append(positions)
        for members in by_task.values():
            task = self._task(group, records[members[0][0]])
            try:
                judged = await self._judge(task, [[records[position] for position in own] for own in members])
            except Exception as error:
                cause = errors.describe_failure(error)
                raise RollbookError(f"The reward failed on group {group.id}: {cause}") from error
            for position, record in zip(chain(*members), chain(*judged), strict=True):
                records[position] = record
        return replace(group, experiences=records)

    def _task(self, group: Group, first: Experience) -> Task:
        if self._tasks is None:
            return Task(id=first.task_id or "", prompt=first.prompt)
        if first.task_id is None or first.task_id not in self._tasks:
            raise RollbookError(
                f"Group {group.id} is of the task {first.task_id}, which is in none of the run's sets of tasks."
            )
        return self._tasks[first.task_id]


def trainable_records(stored: StoredGroup) -> dict[int, Experience]:
    """What a trainer reads of a group, by position."""
    reasons = stored.verdict.dropped_by if stored.verdict else [None] * len(stored.generated)
    return {position: record for position, record in enumerate(stored.judged) if not reasons[position]}


EXAMPLES = 3
ZERO = 1e-9
DROPPED, RESTORED, MASKED, UNMASKED, RESCORED = "dropped", "no longer dropped", "masked", "unmasked", "rescored"
FLIPPED, ZEROED = "advantages change sign", "advantages become zero or cease to be"


@dataclass
class RescoreReport:
    """Counts of training records, by what changes for them."""

    groups: int = 0
    records: int = 0
    trainable_before: int = 0  # groups
    trainable_after: int = 0
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys((DROPPED, RESTORED, MASKED, UNMASKED, RESCORED, FLIPPED, ZEROED), 0)
    )
    reasons: Counter[str] = field(default_factory=Counter)  # of those dropped
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


async def rescore_buffer(
    source: Storage, reviser: GroupRescorer, algorithm: Any, target: Storage | None
) -> RescoreReport:
    """Revise every stored group. `target`, if there is one, gets each with its new verdict, as yet unused."""
    outcome = RescoreReport()
    if algorithm.needs_values or hasattr(algorithm, "teacher"):  # its advantages come from a model, and none is run
        algorithm = None
        del outcome.counts[FLIPPED], outcome.counts[ZEROED]
    for page in read.pages(source):
        before = [stored for stored in page if stored.group and not stored.expert]
        if not target:
            before = [stored for stored in before if not stored.evaluation]
        after = await reviser.revise(before)
        for old, new in zip(before, after, strict=True):
            if not old.evaluation:
                _count(outcome, old, new, algorithm)
        if target:
            entries = [write.GroupInsert(new.group, new.verdict, new.evaluation) for new in after if new.group]
            target.write(write.put, entries, durable=False)
    return outcome


def _count(outcome: RescoreReport, old: StoredGroup, new: StoredGroup, algorithm: Any) -> None:
    before, after = trainable_records(old), trainable_records(new)
    outcome.groups += 1
    outcome.records += len(old.generated)
    outcome.trainable_before += bool(before)
    outcome.trainable_after += bool(after)
    reasons = new.verdict.dropped_by if new.verdict else ()
    outcome.reasons.update(str(reasons[position]) for position in before.keys() - after.keys())
    for change, position, detail in _changes(old.row["id"], before, after, algorithm):
        outcome.counts[change] += 1
        if outcome.counts[change] <= EXAMPLES:
            record = old.generated[position]
            name = record.episode_id or f"{old.row['id']}/{position}"
            outcome.examples[change].append(f"{name}{detail}: {record.response[:60]!r}")


def _changes(
    group_id: str, before: dict[int, Experience], after: dict[int, Experience], algorithm: Any
) -> Iterator[tuple[str, int, str]]:
    yield from ((DROPPED, position, "") for position in before if position not in after)
    yield from ((RESTORED, position, "") for position in after if position not in before)
    earlier, later = (_advantages(group_id, records, algorithm) for records in (before, after))
    for position in sorted(before.keys() & after.keys()):
        old, new = before[position], after[position]
        if (old.action_mask > new.action_mask).any():
            yield MASKED, position, ""
        if (old.action_mask < new.action_mask).any():
            yield UNMASKED, position, ""
        if not same_reward(old.reward, new.reward):
            yield RESCORED, position, f", {_number(old.reward)} to {_number(new.reward)}"
        was, now = earlier[position], later[position]
        if np.sign(was) != np.sign(now):
            yield FLIPPED if was and now else ZEROED, position, f", {was:+.3f} to {now:+.3f}"


def _advantages(group_id: str, records: dict[int, Experience], algorithm: Any) -> dict[int, float]:
    """As `training_log` has them: per-token advantages by their mean."""
    if algorithm is None:
        return dict.fromkeys(records, 0.0)
    own = algorithm.advantages(Group(id=group_id, experiences=list(records.values()))) if records else ()
    means = (float(np.mean(advantage)) if np.size(advantage) else 0.0 for advantage in own)
    return {position: mean if abs(mean) > ZERO else 0.0 for position, mean in zip(records, means, strict=True)}


def _number(reward: float | None) -> str:
    return "not judged" if reward is None else f"{reward:.4g}"
